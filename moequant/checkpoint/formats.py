"""File formats: how a packed matrix becomes named tensors and back, and how a config announces them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.checkpoint.auto_formats import Awq, Gptq
from moequant.checkpoint.schemes import Scheme, Targets
from moequant.errors import MoequantError
from moequant.packing import PackedWeight

# Engines disagree on the names of the block and the projections, so this takes every spelling. It must take nothing
# else: transformers' Llama-4 experts have their activation as a module beside the projections.
_EXPERTS = r"experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$"
_ANY_LAYER = r"\d+"


class CompressedTensors:
    """Symmetric `pack-quantized`: the only format that stock vLLM and stock transformers both load."""

    name = "compressed-tensors"
    marker = "weight_packed"
    suffixes = ("weight_packed", "weight_scale", "weight_shape")
    half_scales = False  # they are stored in the model's dtype
    caveat: str | None = None  # where it does not load rightly

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        return dict(zip(self.suffixes, (weight.words, weight.scales, torch.tensor(weight.shape)), strict=True))

    def decode(self, part: Callable[[str], Tensor], columns: int) -> PackedWeight:
        words = part("weight_packed")
        return PackedWeight(words, part("weight_scale"), words.shape[-1] * 32 // columns)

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
        """Refuse what `decode` would misread."""
        transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
        if any(not step["location"].startswith("weight_") for each in transforms for step in each["apply"]):
            raise MoequantError("it needs run-time transforms, which moequant does not run")
        if not config.get("config_groups") or config.get("quantization_status") != "compressed":
            raise MoequantError("its config does not declare compressed weights")
        for group in config["config_groups"].values():
            if {config.get("format"), group.get("format")} - {"pack-quantized", "mixed-precision", None}:
                raise MoequantError("moequant reads the pack-quantized layout only")
            weights = group.get("weights") or {}
            plain = weights.get("type") == "int" and weights.get("symmetric") and weights.get("num_bits") in (4, 8)
            if not plain or group.get("input_activations") or weights.get("actorder") in ("group", "dynamic", True):
                raise MoequantError("moequant reads symmetric 4- or 8-bit weights with 16-bit activations only")

    def declared(self, config: dict[str, Any], module: str, by_class: bool = True) -> Scheme | None:
        """The scheme that an engine will assume for a module, by vLLM's order of matching."""

        def named(patterns: Sequence[str]) -> bool:
            return module in patterns or any(p.startswith("re:") and re.match(p[3:], module) for p in patterns)

        groups = list(config["config_groups"].values())
        matches = [g for g in groups if named(g["targets"])]
        matches += [g for g in groups if by_class and "Linear" in g["targets"]]
        if not matches or named(config.get("ignore") or ()):
            return None
        return Scheme(matches[0]["weights"]["num_bits"], matches[0]["weights"].get("group_size") or -1)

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


def _layer_patterns(by_layer: Mapping[int, Scheme | None]) -> Iterator[tuple[Scheme, str]]:
    """Each scheme, and a regular expression for the numbers of its layers."""
    for scheme in filter(None, dict.fromkeys(by_layer.values())):
        layers = [str(index) for index, each in by_layer.items() if each == scheme]
        yield scheme, _ANY_LAYER if len(layers) == len(by_layer) else f"({'|'.join(layers)})"


Format = CompressedTensors | Awq | Gptq
FORMAT = CompressedTensors()  # the default
FORMATS: dict[str, Format] = {FORMAT.name: FORMAT, Awq.name: Awq(), Gptq.name: Gptq()}
