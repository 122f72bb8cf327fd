"""The layouts of AutoAWQ (GEMM) and AutoGPTQ. Both store a weight [N, K] transposed, with fp16 scales [K / g, N].

Both have zero points, [K / g, N / 8] int32, so a symmetric weight is one whose zero points all lie mid-grid.

    awq   qweight [K, N / 8]   bit 31  n7 n5 n3 n1 n6 n4 n2 n0  bit 0     zero points as they are
    gptq  qweight [K / 8, N]   bit 31  k7 k6 k5 k4 k3 k2 k1 k0  bit 0     zero points less one
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.targets import Scheme, Targets
from moequant.schemes.packing import PackedWeight, checked_weight

_AWQ_ROWS = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # which of eight rows each nibble holds, from the lowest
# With gptqmodel installed, transformers would give the model random experts and raise nothing. It rejects this as the
# value of the key that it is stored under, and shows it. No engine reads that key.
NOT_FOR_TRANSFORMERS = "transformers cannot read these experts; use vLLM, SGLang or moequant.load"


class AutoFormat:
    """What the two have in common."""

    name: str
    marker = "qweight"
    half_scales = True
    caveat: str | None = (
        "Stock transformers refuses it, since it cannot read this format's experts. Use vLLM, SGLang or "
        "moequant.load, or quantize without --format."
    )
    row_multiple = 32  # AutoGPTQ's layers take no other, and nor do vLLM's kernels for a CPU
    _zero_offset: int

    def _zeros(self, scales: Tensor, bits: int) -> Tensor:
        rows, groups = scales.shape
        codes = torch.full((groups, rows), self._zero_offset, dtype=torch.int8)
        return PackedWeight.from_codes(codes, scales, bits).words

    def _group_tensors(self, weight: PackedWeight) -> dict[str, Tensor]:
        return {"qzeros": self._zeros(weight.scales, weight.bits), "scales": weight.scales.mT.half()}

    def _symmetric(self, weight: PackedWeight, part: Callable[[str], Tensor]) -> PackedWeight:
        if len(weight.scales) % 8 or not torch.equal(part("qzeros"), self._zeros(weight.scales, weight.bits)):
            raise MoequantError("it has zero points of its own, and moequant reads symmetric weights only")
        return weight

    @staticmethod
    def _matrix(part: Callable[[str], Tensor], suffix: str) -> Tensor:
        if (tensor := part(suffix)).ndim != 2:
            raise MoequantError(f"its {suffix} is no matrix")
        return tensor


class Awq(AutoFormat):
    name = "awq"
    suffixes = ("qweight", "qzeros", "scales")
    _zero_offset = 0

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        codes = weight.codes().unflatten(0, (-1, 8))[:, _AWQ_ROWS].flatten(0, 1)
        return {"qweight": PackedWeight.from_codes(codes.mT, weight.scales, 4).words, **self._group_tensors(weight)}

    def decode(self, part: Callable[[str], Tensor], columns: int) -> PackedWeight:
        words, scales = self._matrix(part, "qweight"), self._matrix(part, "scales").mT
        if words.dtype != torch.int32 or len(words) != columns:
            raise MoequantError(f"its qweight is not int32 with {columns} rows")
        codes = PackedWeight(words, scales, 4).codes().mT.unflatten(0, (-1, 8))[:, _AWQ_ROWS.argsort()].flatten(0, 1)
        weight = PackedWeight.from_codes(codes, scales, 4)
        return self._symmetric(checked_weight(weight.words, weight.scales, columns), part)

    def config(self, targets: Targets) -> dict[str, Any]:
        # Engines match these as substrings. "mlp.gate" would take a dense layer's "mlp.gate_proj" with it, so each
        # router is named with its layer, and "layers.6" would take "layers.60".
        routers = [f"layers.{index}.{router}" for index in targets.experts for router in targets.routers]
        passthrough = [f"{part}." if part.startswith("layers.") else part for part in targets.passthrough_parts]
        return {
            "quant_method": self.name,
            "bits": 4,
            "group_size": targets.only_scheme.group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": ["lm_head", *targets.plain_modules, *passthrough, *routers],
            "backend": NOT_FOR_TRANSFORMERS,
        }

    def check(self, config: dict[str, Any]) -> None:
        if config.get("bits") != 4 or str(config.get("version", "gemm")).lower() != "gemm":
            raise MoequantError("moequant reads its 4-bit GEMM layout only")

    def declared(self, config: dict[str, Any], module: str, by_class: bool = True) -> Scheme | None:
        """Its config names no target: every Linear is one, unless it is excepted."""
        if not by_class or any(part in module for part in config.get("modules_to_not_convert") or ()):
            return None
        return Scheme(config["bits"], config.get("group_size") or -1)


class Gptq(AutoFormat):
    name = "gptq"
    suffixes = ("qweight", "qzeros", "scales", "g_idx")
    _zero_offset = -1

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // weight.group_size
        return {"qweight": weight.words.mT, "g_idx": groups, **self._group_tensors(weight)}

    def decode(self, part: Callable[[str], Tensor], columns: int) -> PackedWeight:
        words, scales = (self._matrix(part, suffix).mT.contiguous() for suffix in ("qweight", "scales"))
        weight = self._symmetric(checked_weight(words, scales, columns), part)
        if not torch.equal(part("g_idx").long(), torch.arange(columns) // weight.group_size):
            raise MoequantError("its groups are not runs of consecutive columns (act-order)")
        return weight

    def config(self, targets: Targets) -> dict[str, Any]:
        """vLLM goes by the list of modules, and SGLang by the `dynamic` rules."""
        modules = filter(None, (list(targets.dense), targets.expert_modules))
        excluded = (*targets.router_patterns, *targets.plain_patterns, *targets.passthrough_patterns)
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": targets.only_scheme.bits,
            "group_size": targets.only_scheme.group_size,
            "sym": True,
            "desc_act": False,
            "lm_head": False,
            "modules_in_block_to_quantize": [list(each) for each in modules],
            "dynamic": {f"-:{pattern}": {} for pattern in excluded},
            "dataset": NOT_FOR_TRANSFORMERS,
        }

    def check(self, config: dict[str, Any]) -> None:
        plain = config.get("bits") in (4, 8) and config.get("sym", True)
        if not plain or config.get("checkpoint_format", "gptq") != "gptq":
            raise MoequantError("moequant reads symmetric 4- or 8-bit weights in its first layout only")

    def declared(self, config: dict[str, Any], module: str, by_class: bool = True) -> Scheme | None:
        """With no list of modules, every Linear is a target. The first `dynamic` rule that matches then has its say."""
        listed = config.get("modules_in_block_to_quantize")
        if not (any(module.endswith(tuple(names)) for names in listed) if listed else by_class):
            return None
        for rule, overrides in (config.get("dynamic") or {}).items():
            if re.match(rule.removeprefix("-:").removeprefix("+:"), module):
                if rule.startswith("-:"):
                    return None
                config = config | overrides
                break
        return Scheme(config["bits"], config.get("group_size") or -1)
