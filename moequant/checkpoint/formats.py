"""File formats: how a packed matrix becomes named tensors and back, and how a config announces them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.checkpoint.auto_formats import Awq, Gptq
from moequant.checkpoint.expansion import has_scattered_groups
from moequant.checkpoint.quantization_config import config_groups, needs_more_than_weights, quantized_at_run_time
from moequant.checkpoint.schemes import Scheme, Targets
from moequant.errors import MoequantError
from moequant.packing import PackedWeight, checked_weight

# Engines disagree on the names of the block and the projections, so this takes every spelling. It must take nothing
# else: transformers' Llama-4 experts have their activation as a module beside the projections.
_EXPERTS = r"experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$"
_ANY_LAYER = r"\d+"
_PACKED_LAYOUTS = {"pack-quantized", "mixed-precision"}  # with the latter, each group names its own
_EXPANDED_LAYOUTS = {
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
        # The experts come first, and share no group: transformers gives them the first one that names them.
        groups = [
            self._group(
                [rf"re:.*\.{_EXPERTS}" if layers == _ANY_LAYER else rf"re:.*\.layers\.{layers}\.\w+\.{_EXPERTS}"],
                scheme,
            )
            for scheme, layers in _layer_patterns(targets.experts)
        ]
        patterns = defaultdict(list)
        for module, by_layer in targets.dense.items():
            for scheme, layers in _layer_patterns(by_layer):
                patterns[scheme].append(rf"re:.*\.layers\.{layers}\.{re.escape(module)}$")
        if targets.head:
            patterns[targets.head].append(r"re:(.*\.)?lm_head$")
        groups += [self._group(each, scheme) for scheme, each in patterns.items()]
        return {
            "quant_method": self.name,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [
                *([] if targets.head else ["lm_head"]),
                *(rf"re:.*\.{re.escape(router)}$" for router in targets.routers),
                *(f"re:{pattern}" for pattern in targets.carried_patterns),
            ],
        }

    def check(self, config: dict[str, Any]) -> None:
        """Refuse what neither `decode` nor `expand` would read rightly."""
        if obstacle := needs_more_than_weights(config):
            raise MoequantError(obstacle)
        if not any(group.get("weights") for group in config_groups(config)):
            raise MoequantError("its config does not declare compressed weights")
        for layout in sorted(_layouts(config) - _PACKED_LAYOUTS - _EXPANDED_LAYOUTS):
            raise MoequantError(f"moequant reads layouts such as pack-quantized, and not {layout}")
        for weights in filter(None, (group.get("weights") for group in config_groups(config))):
            kind, bits = weights.get("type", "int"), weights["num_bits"]
            if bits not in {"int": range(1, 9), "float": (4, 8)}.get(kind, ()):
                raise MoequantError(f"moequant does not read {bits}-bit {kind} weights")

    def packing_obstacle(self, config: dict[str, Any]) -> str | None:
        """Why no kernel here runs it, so that its matrices are read expanded."""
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

        def named(patterns: Sequence[str]) -> bool:
            return module in patterns or any(p.startswith("re:") and re.match(p[3:], module) for p in patterns)

        groups, kind = config_groups(config), "Embedding" if module.endswith("embed_tokens") else "Linear"
        matches = [g for g in groups if named(g["targets"])]
        matches += [g for g in groups if by_class and kind in g["targets"]]
        return None if not matches or named(config.get("ignore") or ()) else matches[0].get("weights")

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
        return {"targets": patterns, "format": "pack-quantized", "input_activations": None, "weights": weights}


def _layouts(config: dict[str, Any]) -> set[str]:
    """Those that the config names, for all its weights or for a group of them."""
    groups = [group for group in config_groups(config) if group.get("weights")]
    return {each["format"] for each in (config, *groups) if each.get("format")}


def _layer_patterns(by_layer: Mapping[int, Scheme | None]) -> Iterator[tuple[Scheme, str]]:
    """Each scheme, and a regular expression for the numbers of its layers."""
    for scheme in filter(None, dict.fromkeys(by_layer.values())):
        layers = [str(index) for index, each in by_layer.items() if each == scheme]
        yield scheme, _ANY_LAYER if len(layers) == len(by_layer) else f"({'|'.join(layers)})"


Format = CompressedTensors | Awq | Gptq
FORMAT = CompressedTensors()  # the default
FORMATS: dict[str, Format] = {FORMAT.name: FORMAT, Awq.name: Awq(), Gptq.name: Gptq()}
