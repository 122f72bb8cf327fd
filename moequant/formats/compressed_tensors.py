"""The compressed-tensors format."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.base import BySuffix, Config, Format
from moequant.formats.other_tools import dequantize, has_scattered_groups
from moequant.formats.quantization_config import config_groups, needs_more_than_weights, quantized_at_run_time
from moequant.formats.targets import Targets, layers_pattern
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight, checked_weight
from moequant.schemes.scheme import Scheme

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


class CompressedTensors(Format):
    """Symmetric `pack-quantized`: the only format that stock vLLM and stock transformers both load."""

    name = "compressed-tensors"
    marker = "weight_packed"
    suffixes = ("weight_packed", "weight_scale", "weight_shape")
    other_suffixes = (
        *("weight", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
        *(f"{side}_{name}" for side in ("input", "output") for name in ("scale", "zero_point", "global_scale")),
    )

    def overhead(self, columns: int) -> int:
        return 2 * torch.int64.itemsize  # weight_shape

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        return dict(zip(self.suffixes, (weight.words, weight.scales, torch.tensor(weight.shape)), strict=True))

    def decode(self, stored: BySuffix, columns: int) -> PackedWeight:
        words, scales, shape = map(stored, self.suffixes)
        weight = checked_weight(words, scales, columns)
        if shape.tolist() != list(weight.shape):
            raise MoequantError(f"its weight_shape is not that of its codes, {list(weight.shape)}")
        return weight

    def read(
        self, config: Config, module: str, stored: BySuffix, has: Callable[[str], bool], columns: int
    ) -> PackedWeight | Tensor:
        settings = self.settings(config, module) or {}
        # Engines differ on whether they heed zero points or an order that only the tensors announce.
        if has("weight_zero_point") and settings.get("symmetric", True) and stored("weight_zero_point").float().any():
            raise MoequantError("it has zero points, which its config does not declare")
        is_reordered = has("weight_g_idx") and (stored("weight_g_idx").flatten().diff() < 0).any()
        if is_reordered and not has_scattered_groups(settings):
            raise MoequantError("its columns are reordered (g_idx), which its config does not declare")
        if not self.packing_obstacle(config):
            return super().read(config, module, stored, has, columns)
        if not settings:
            raise MoequantError("it is stored quantized, and its config does not say how")
        return dequantize(stored, settings, has(self.marker), columns)

    def config(self, targets: Targets) -> Config:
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

    def check(self, config: Config) -> None:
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

    def packing_obstacle(self, config: Config) -> str | None:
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

    def declared(self, config: Config, module: str, by_class: bool = True) -> Scheme | None:
        weights = self.settings(config, module, by_class)
        return IntegerScheme(weights["num_bits"], weights.get("group_size") or -1) if weights else None

    def settings(self, config: Config, module: str, by_class: bool = True) -> dict[str, Any] | None:
        """The `weights` of the group that an engine will assume for a module, by vLLM's order of matching."""
        groups, kind = config_groups(config), "Embedding" if module.endswith("embed_tokens") else "Linear"
        matches = [g for g in groups if is_named(module, g["targets"])]
        matches += [g for g in groups if by_class and kind in g["targets"]]
        return None if not matches or is_named(module, config.get("ignore") or ()) else matches[0].get("weights")

    @staticmethod
    def _group(patterns: list[str], scheme: Scheme) -> dict[str, Any]:
        weights = {
            "num_bits": scheme.levels.bits,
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
    return -scheme.levels.bits, scheme.group_size


def is_misread_in_silence(matrices: Collection[tuple[Scheme, int]]) -> bool:
    """Whether transformers, given dense matrices of these schemes and widths, decodes garbage despite that order.

    Read as 8-bit, a 4-bit matrix that is two groups wide makes one group, which its two scales stretch to full width.
    """
    first = min((scheme for scheme, _ in matrices), key=_loud_order, default=IntegerScheme(4, 0))
    narrower = {(scheme.group_size, width) for scheme, width in matrices if scheme.levels.bits < first.levels.bits}
    return narrower == {(first.group_size, 2 * first.group_size)}


def _layouts(config: Config) -> set[str]:
    """Those that the config names, for all its weights or for a group of them."""
    groups = [group for group in config_groups(config) if group.get("weights")]
    return {each["format"] for each in (config, *groups) if each.get("format")}


def _layer_patterns(by_layer: Mapping[int, Scheme | None]) -> Iterator[tuple[Scheme, str]]:
    """Each scheme, and a regular expression for the start of a name in its layers."""
    for scheme in filter(None, dict.fromkeys(by_layer.values())):
        yield scheme, layers_pattern([index for index, each in by_layer.items() if each == scheme], len(by_layer))


FORMAT = CompressedTensors()  # the default
