"""File formats: how a packed matrix becomes named tensors and back, and how a config announces them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.auto_formats import Awq, Gptq
from moequant.formats.other_tools import has_scattered_groups
from moequant.formats.quantization_config import config_groups, needs_more_than_weights, quantized_at_run_time
from moequant.formats.targets import Scheme, Targets, layers_pattern
from moequant.schemes.packing import PackedWeight, checked_weight

# Engines disagree on the names of the block and the projections, so this takes every spelling. It must take no other
# part of the block: transformers' Llama-4 experts have their activation as a module beside the projections.
_EXPERTS = r"experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$"
# transformers stacks the experts, and compressed-tensors would then warn that their target matches no module. So that
# target takes in the final norm too, which `ignore` takes out again.
_FINAL_NORM = r".*model\.norm$"
# Several of SGLang's models look a fused matrix up by its own name alone.
FUSED_AS = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
# transformers rejects a group that has a key of its own, and shows it. vLLM and SGLang pass over one.
MIXED_EXPERTS_NOTICE = {"experts_differ_by_layer": "use vLLM, SGLang or moequant.load"}
_PACKED_LAYOUTS = {"pack-quantized", "mixed-precision"}  # with the latter, each group names its own
_DEQUANTIZED_LAYOUTS = {
    *("int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
}


class CompressedTensors:
    """Symmetric `pack-quantized`: the only format that stock vLLM and stock transformers both load."""

    name = "compressed-tensors"
    marker = "weight_packed"
    suffixes = ("weight_packed", "weight_scale", "weight_shape")
    # What other tools may store beside them.
    other_suffixes = (
        *("weight", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
        *(f"{side}_{name}" for side in ("input", "output") for name in ("scale", "zero_point", "global_scale")),
    )
    half_scales = False  # they are stored in the model's dtype
    caveat: str | None = None  # where it does not load rightly

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        return dict(zip(self.suffixes, (weight.words, weight.scales, torch.tensor(weight.shape)), strict=True))

    def decode(self, part: Callable[[str], Tensor], columns: int) -> PackedWeight:
        words, scales, shape = map(part, self.suffixes)
        weight = checked_weight(words, scales, columns)
        if shape.tolist() != list(weight.shape):
            raise MoequantError(f"its weight_shape is not that of its codes, {list(weight.shape)}")
        return weight

    def config(self, targets: Targets) -> dict[str, Any]:
        """transformers reads one scheme for all experts, from the first group that has "experts" in a target. With
        `dequantize=True` it reads one for all dense matrices, from the first that has not."""
        experts: dict[Scheme, list[str]] = defaultdict(list)
        dense: dict[Scheme, list[str]] = defaultdict(list)
        is_mixed = len(set(targets.experts.values())) > 1
        for scheme, layers in _layer_patterns(targets.experts):
            pattern = (rf"{layers}.*\." if is_mixed else r".*\.") + _EXPERTS
            (dense if targets.experts_are_linears else experts)[scheme].append(f"{pattern}|{_FINAL_NORM}")
        for module, by_layer in targets.dense.items():
            parent, _, name = module.rpartition(".")
            name = f"({name}|{FUSED_AS[name]})" if name in FUSED_AS and not targets.bars_sglang else name
            for scheme, layers in _layer_patterns(by_layer):
                dense[scheme].append(rf"{layers}{re.escape(parent)}\.{name}$")
        if targets.head:
            dense[targets.head].append(r"(.*\.)?lm_head$")
        groups = [self._group(patterns, scheme) for scheme, patterns in experts.items()]
        for scheme in sorted(dense, key=_loud_order):
            groups.append(self._group([each.replace("experts", "expert[s]") for each in dense[scheme]], scheme))
        groups[0] |= MIXED_EXPERTS_NOTICE if is_mixed else {}
        # SGLang refuses a matrix that is neither a target nor ignored.
        ignored = [_FINAL_NORM, *targets.router_patterns, *(() if targets.bars_sglang else targets.plain_patterns)]
        width = len(str(len(groups) - 1))  # so that the order survives a tool that sorts keys
        return {
            "quant_method": self.name,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number:0{width}}": group for number, group in enumerate(groups)},
            "ignore": [
                *([] if targets.head else ["lm_head"]),
                *(f"re:{pattern}" for pattern in (*ignored, *targets.passthrough_patterns)),
            ],
        }

    def check(self, config: dict[str, Any]) -> None:
        """Refuse what neither `decode` nor `dequantize` would read rightly."""
        if obstacle := needs_more_than_weights(config):
            raise MoequantError(obstacle)
        if not any(group.get("weights") for group in config_groups(config)):
            raise MoequantError("its config does not declare compressed weights")
        for layout in sorted(_layouts(config) - _PACKED_LAYOUTS - _DEQUANTIZED_LAYOUTS):
            raise MoequantError(f"moequant reads layouts such as pack-quantized, and not {layout}")
        for weights in filter(None, (group.get("weights") for group in config_groups(config))):
            kind, bits = weights.get("type", "int"), weights["num_bits"]
            if bits not in {"int": range(1, 9), "float": (4, 8)}.get(kind, ()):
                raise MoequantError(f"moequant does not read {bits}-bit {kind} weights")

    def packing_obstacle(self, config: dict[str, Any]) -> str | None:
        """Why no kernel here runs it, so that its matrices are read dequantized."""
        if "activations" in quantized_at_run_time(config):
            return "it quantizes its activations"
        for weights in filter(None, (group.get("weights") for group in config_groups(config))):
            if weights.get("type", "int") != "int" or weights["num_bits"] not in (4, 8):
                return f"its weights are {weights['num_bits']}-bit {weights.get('type', 'int')}"
            if not weights.get("symmetric", True):
                return "its weights are asymmetric"
            if has_scattered_groups(weights):
                return "its groups are not runs of consecutive columns (act-order)"
            if weights.get("strategy") not in ("group", "channel", None):
                return f"it has a scale for each {weights['strategy']}"
        if _layouts(config) - _PACKED_LAYOUTS or config.get("quantization_status") != "compressed":
            return "its config does not declare compressed, pack-quantized weights"
        return None

    def declared(self, config: dict[str, Any], module: str, by_class: bool = True) -> Scheme | None:
        weights = self.settings(config, module, by_class)
        return Scheme(weights["num_bits"], weights.get("group_size") or -1) if weights else None

    def settings(self, config: dict[str, Any], module: str, by_class: bool = True) -> dict[str, Any] | None:
        """The `weights` of the group that an engine will assume for a module, by vLLM's order of matching."""
        groups, kind = config_groups(config), "Embedding" if module.endswith("embed_tokens") else "Linear"
        matches = [g for g in groups if is_named(module, g["targets"])]
        matches += [g for g in groups if by_class and kind in g["targets"]]
        return None if not matches or is_named(module, config.get("ignore") or ()) else matches[0].get("weights")

    @staticmethod
    def _group(patterns: list[str], scheme: Scheme) -> dict[str, Any]:
        weights = {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": True,
            "strategy": "group",
            "group_size": scheme.group_size,
            "dynamic": False,
            "actorder": None,
        }
        targets = [f"re:{pattern}" for pattern in patterns]
        return {"targets": targets, "format": "pack-quantized", "input_activations": None, "weights": weights}


def is_named(module: str, patterns: Sequence[str]) -> bool:
    """By one of a list of targets, or by the list of what is ignored."""
    return module in patterns or any(p.startswith("re:") and re.match(p[3:], module) for p in patterns)


def _loud_order(scheme: Scheme) -> tuple[int, int]:
    """Sorts first the scheme in which the others cannot be read: 4-bit codes read as 8 give too few columns, and
    smaller groups find too few scales. The other way round, transformers decodes garbage and raises nothing."""
    return -scheme.bits, scheme.group_size


def is_misread_in_silence(matrices: Collection[tuple[Scheme, int]]) -> bool:
    """Whether transformers, given dense matrices of these schemes and widths, decodes garbage despite that order.

    Read as 8-bit, a 4-bit matrix that is two groups wide makes one group, which its two scales stretch to full width.
    """
    first = min((scheme for scheme, _ in matrices), key=_loud_order, default=Scheme(4, 0))
    narrower = {(scheme.group_size, width) for scheme, width in matrices if scheme.bits < first.bits}
    return narrower == {(first.group_size, 2 * first.group_size)}


def _layouts(config: dict[str, Any]) -> set[str]:
    """Those that the config names, for all its weights or for a group of them."""
    groups = [group for group in config_groups(config) if group.get("weights")]
    return {each["format"] for each in (config, *groups) if each.get("format")}


def _layer_patterns(by_layer: Mapping[int, Scheme | None]) -> Iterator[tuple[Scheme, str]]:
    """Each scheme, and a regular expression for the start of a name in its layers."""
    for scheme in filter(None, dict.fromkeys(by_layer.values())):
        yield scheme, layers_pattern([index for index, each in by_layer.items() if each == scheme], len(by_layer))


Format = CompressedTensors | Awq | Gptq
FORMAT = CompressedTensors()  # the default
FORMATS: dict[str, Format] = {FORMAT.name: FORMAT, Awq.name: Awq(), Gptq.name: Gptq()}
