"""The layouts of AutoAWQ (GEMM) and AutoGPTQ. Both store a weight [N, K] transposed, with fp16 scales [K / g, N].

Both have zero points, [K / g, N / 8] int32, so a symmetric weight is one whose zero points all lie mid-range.

    awq   qweight [K, N / 8]   bit 31  n7 n5 n3 n1 n6 n4 n2 n0  bit 0     zero points as they are
    gptq  qweight [K / 8, N]   bit 31  k7 k6 k5 k4 k3 k2 k1 k0  bit 0     zero points less one
"""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.base import BySuffix, Config, Format
from moequant.formats.targets import Part, Targets
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight, checked_weight, pack_codes, unpack_codes
from moequant.schemes.scheme import Scheme

_AWQ_ROWS = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # which of eight rows each nibble holds, from the lowest
_ROW_MULTIPLE = 32  # AutoGPTQ's layers take no other, and nor do vLLM's CPU kernels
# With gptqmodel installed, transformers would give the model random experts and raise nothing. It rejects this as the
# value of the key that it is stored under, and shows it. No engine reads that key.
NOT_FOR_TRANSFORMERS = "transformers cannot read these experts; use vLLM, SGLang or moequant.load"


class AutoFormat(Format):
    """What the two have in common."""

    marker = "qweight"
    half_scales = True
    mixes_schemes = False
    caveat = (
        "Stock transformers refuses it, since it cannot read this format's experts. Use vLLM, SGLang or "
        "moequant.load, or quantize without --format."
    )
    _zero_offset: int

    def refusal(self, part: Part, scheme: Scheme | None) -> str | None:
        is_int4 = isinstance(scheme, IntegerScheme) and scheme.bits == 4
        if part.is_experts:
            return None if is_int4 else "holds 4-bit experts only; use the default format"
        if scheme and not is_int4:
            return "has one width for all matrices; use --dense-bits 4 or 16, or the default format"
        if scheme and part.shape[0] % _ROW_MULTIPLE:
            return (
                f"needs a multiple of {_ROW_MULTIPLE} rows, and {part.module} has {part.shape[0]}; use --dense-bits 16 "
                "or the default format"
            )
        return None

    def nbytes(self, shape: Sequence[int], scheme: Scheme, itemsize: int) -> int:
        groups = math.prod(shape) // (scheme.group_size if scheme.group_size > 0 else shape[-1])
        return scheme.nbytes(shape, torch.float16.itemsize) + groups * scheme.levels.bits // 8  # and zero points

    def _zeros(self, scales: Tensor, bits: int) -> Tensor:
        rows, groups = scales.shape
        return pack_codes(torch.full((groups, rows), (1 << bits - 1) + self._zero_offset, dtype=torch.uint8), bits)

    def _group_tensors(self, weight: PackedWeight) -> dict[str, Tensor]:
        return {"qzeros": self._zeros(weight.scales, weight.bits), "scales": weight.scales.mT.half()}

    def _symmetric(self, weight: PackedWeight, stored: BySuffix) -> PackedWeight:
        if len(weight.scales) % 8 or not torch.equal(stored("qzeros"), self._zeros(weight.scales, weight.bits)):
            raise MoequantError("it has zero points of its own, and moequant reads symmetric weights only")
        return weight

    @staticmethod
    def _matrix(stored: BySuffix, suffix: str) -> Tensor:
        if (tensor := stored(suffix)).ndim != 2:
            raise MoequantError(f"its {suffix} is no matrix")
        return tensor


class AwqFormat(AutoFormat):
    name = "awq"
    suffixes = ("qweight", "qzeros", "scales")
    _zero_offset = 0

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        codes = unpack_codes(weight.words, 4).unflatten(0, (-1, 8))[:, _AWQ_ROWS].flatten(0, 1)
        return {"qweight": pack_codes(codes.mT.contiguous(), 4), **self._group_tensors(weight)}

    def decode(self, stored: BySuffix, columns: int) -> PackedWeight:
        words, scales = self._matrix(stored, "qweight"), self._matrix(stored, "scales").mT
        if words.dtype != torch.int32 or len(words) != columns:
            raise MoequantError(f"its qweight is not int32 with {columns} rows")
        codes = unpack_codes(words, 4).mT.unflatten(0, (-1, 8))[:, _AWQ_ROWS.argsort()].flatten(0, 1)
        return self._symmetric(checked_weight(pack_codes(codes, 4), scales.contiguous(), columns), stored)

    def config(self, targets: Targets) -> Config:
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

    def check(self, config: Config) -> None:
        if config.get("bits") != 4 or str(config.get("version", "gemm")).lower() != "gemm":
            raise MoequantError("moequant reads its 4-bit GEMM layout only")

    def declared(self, config: Config, module: str, by_class: bool = True) -> Scheme | None:
        """Its config names no target: every Linear is one, unless it is excepted."""
        if not by_class or any(part in module for part in config.get("modules_to_not_convert") or ()):
            return None
        return IntegerScheme(config["bits"], config.get("group_size") or -1)


class GptqFormat(AutoFormat):
    name = "gptq"
    suffixes = ("qweight", "qzeros", "scales", "g_idx")
    _zero_offset = -1

    def overhead(self, columns: int) -> int:
        return columns * torch.int32.itemsize  # g_idx

    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // weight.scheme.group_size
        return {"qweight": weight.words.mT, "g_idx": groups, **self._group_tensors(weight)}

    def decode(self, stored: BySuffix, columns: int) -> PackedWeight:
        words, scales = (self._matrix(stored, suffix).mT.contiguous() for suffix in ("qweight", "scales"))
        weight = self._symmetric(checked_weight(words, scales, columns), stored)
        if not torch.equal(stored("g_idx").long(), torch.arange(columns) // weight.scheme.group_size):
            raise MoequantError("its groups are not runs of consecutive columns (act-order)")
        return weight

    def config(self, targets: Targets) -> Config:
        """vLLM goes by the list of modules, and SGLang by the `dynamic` rules."""
        modules = filter(None, (list(targets.dense), targets.expert_modules))
        excluded = (*targets.router_patterns, *targets.plain_patterns, *targets.passthrough_patterns)
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": targets.only_scheme.levels.bits,
            "group_size": targets.only_scheme.group_size,
            "sym": True,
            "desc_act": False,
            "lm_head": False,
            "modules_in_block_to_quantize": [list(each) for each in modules],
            "dynamic": {f"-:{pattern}": {} for pattern in excluded},
            "dataset": NOT_FOR_TRANSFORMERS,
        }

    def check(self, config: Config) -> None:
        plain = config.get("bits") in (4, 8) and config.get("sym", True)
        if not plain or config.get("checkpoint_format", "gptq") != "gptq":
            raise MoequantError("moequant reads symmetric 4- or 8-bit weights in its first layout only")

    def declared(self, config: Config, module: str, by_class: bool = True) -> Scheme | None:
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
        return IntegerScheme(config["bits"], config.get("group_size") or -1)
