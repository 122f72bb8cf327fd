"""What a `quantization_config` tells an engine that is not true of symmetric integer weights.

The reader needs only a few of its keys. Engines heed many more, and each matches names in its own way.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from moequant.formats.auto_formats import AwqFormat, GptqFormat
from moequant.formats.base import Format
from moequant.formats.compressed_tensors import FORMAT, FUSED_AS, MIXED_EXPERTS_NOTICE, is_named
from moequant.formats.quantization_config import config_groups

# The values that each key may have, where None stands for absent too. Any value will do for a key with none listed.
_Allowed = Mapping[str, tuple[Any, ...]]
_UNSET: tuple[Any, ...] = (None, {})
_OFF = (None, False)
_TOP_LEVEL: _Allowed = {
    "format": ("pack-quantized", "mixed-precision"),
    **dict.fromkeys(("quant_method", "quantization_status", "config_groups", "ignore"), ()),
    **dict.fromkeys(("version", "global_compression_ratio"), ()),
    **dict.fromkeys(("dequantize", "use_optimized_inference"), _OFF),
}
_GROUP: _Allowed = {
    "format": (None, "pack-quantized"),
    "targets": (),
    "weights": (),
    **dict.fromkeys(MIXED_EXPERTS_NOTICE, ()),
}
_WEIGHTS: _Allowed = {
    "actorder": (None, False, "weight", "static"),
    "dynamic": _OFF,
    **dict.fromkeys(("num_bits", "type", "symmetric", "strategy", "group_size", "observer", "observer_kwargs"), ()),
}
_BY_FORMAT: Mapping[str, _Allowed] = {
    AwqFormat.name: {"zero_point": (True,), "format": (None, "gemm"), "lm_head": _OFF},
    GptqFormat.name: {
        "sym": (True,),
        "desc_act": (False,),
        "format": (None, "gptq"),
        "pack_dtype": (None, "int32"),
        **dict.fromkeys(("lm_head", "is_marlin_format"), _OFF),
    },
}
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")


def misstatements(
    format: Format, config: dict[str, Any], packed: Collection[str], plain: Collection[str]
) -> Iterator[str]:
    """Each as the rest of a sentence about the config. `packed` and `plain` are modules, by their names on disk."""
    if format is FORMAT:
        yield from _odd_groups(config)
        yield from _stray_targets(config, packed)
    else:
        yield from _odd_values(config, _BY_FORMAT[format.name], may_have_others=True)
        for rule, overrides in (config.get("dynamic") or {}).items():
            yield from _odd_values(overrides, {"bits": (), "group_size": ()}, where=f" for {rule}")
        plain = [module for module in plain if not module.endswith("lm_head")]  # which has a key of its own
    for module in plain:
        if format.declared(config, module):
            yield f"takes in {module}, which is not quantized"


def _odd_values(
    settings: Mapping[str, Any], allowed: _Allowed, may_have_others: bool = False, where: str = ""
) -> Iterator[str]:
    for key in allowed if may_have_others else {**settings, **allowed}:
        values = allowed.get(key, _UNSET)
        if values and settings.get(key) not in values:
            yield f"sets {key} to {settings.get(key)!r}{where}, which is not true of its weights"


def _odd_groups(config: dict[str, Any]) -> Iterator[str]:
    yield from _odd_values(config, _TOP_LEVEL)
    for name, group in config["config_groups"].items():
        if not (weights := group.get("weights")) or not group["targets"]:
            yield f"has no weights or no targets in {name}"
            continue
        strategy = "group" if (weights.get("group_size") or -1) > 0 else "channel"
        yield from _odd_values(group, _GROUP, where=f" in {name}")
        yield from _odd_values(weights, {**_WEIGHTS, "strategy": (None, strategy)}, where=f" in {name}")


def _stray_targets(config: dict[str, Any], packed: Collection[str]) -> Iterator[str]:
    """Whichever name an engine has for a packed matrix, and whichever group it tries first, it must find one scheme."""
    groups, ignored = config_groups(config), config.get("ignore") or ()
    for target in (target for group in groups for target in group["targets"]):
        if target != "Linear" and not any(is_named(module, [target]) for module in packed):
            yield f"has the target {target}, which matches no quantized matrix"
    # Engines take a layer's scheme from its first expert. The reader checks each of the others.
    for module in itertools.filterfalse(_LATER_EXPERT.search, packed):
        names = _other_names(module)
        endings = tuple(f".{each}" for each in ignored)  # SGLang takes the end of a name too
        if any(is_named(name, ignored) or name.endswith(endings) for name in (*names, "Linear")):
            yield f"ignores {module}, which is quantized"
        own = FORMAT.settings(config, module)
        if any(group["weights"] != own and is_named(name, group["targets"]) for group in groups for name in names):
            yield f"gives {module} two schemes"


def suits_transformers_experts(config: dict[str, Any], packed: Collection[str]) -> bool:
    """It reads all stacked experts in the scheme of one group, which it picks by the look of the targets."""
    groups = config_groups(config)
    chosen = [group for group in groups if any(t.startswith("re:") and "experts" in t for t in group["targets"])]
    chosen += [group for group in groups if "Linear" in group["targets"]]
    schemes = (FORMAT.settings(config, module) for module in filter(_EXPERT.search, packed))
    return not groups or [*chosen, *groups][0]["weights"] in schemes


def _other_names(module: str) -> set[str]:
    """Its own, and that of the module that an engine joins it into."""
    parent, _, name = module.rpartition(".")
    return {module, _EXPERT.sub("", module), f"{parent}.{FUSED_AS.get(name, name)}"}
