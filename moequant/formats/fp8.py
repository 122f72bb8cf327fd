"""Decoding FP8 weights. A layout that is not positively recognised is refused: misread, it would pass every check."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.other_tools import scale_factors
from moequant.formats.quantization_config import block_shapes, config_groups, needs_more_than_weights
from moequant.schemes.scheme import scale_blocks_

# After a weight's name: DeepSeek's spelling, that of most others, and ModelOpt's for stacked experts. All multiply.
SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
OTHER_SCALE_NAMES = ("scale", "qscale_weight")  # after a module's name: DeepSeek-V4's, and Mistral's
ZERO_POINT_SUFFIX = "_zero_point"
# After a module's name: what would enter a weight's value or its input in a way that `dequantize_fp8` does not follow.
FOREIGN_PARTS = ("weight_scale_2", "weight_global_scale", "weight_g_idx", "pre_quant_scale")
# For rounding activations and the KV cache. They say nothing of the weights, and a fold or a rotation outdates them.
RUN_TIME_SCALE = re.compile(
    r"[._](input|output|activation)_(scale(_ub)?|zero_point)$|attn\.(\w+\.)?(q|k|v|kv|prob)_(scale|zero_point)$"
    r"|\.qscale_act$"
)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_LARGEST_WEIGHT = 32
_DEFAULT_BLOCK, _MX_BLOCK = (128, 128), (1, 32)


def is_fp8_config(quantization: dict[str, Any]) -> bool:
    """Whether all that it quantizes is stored as FP8, in a way that `dequantize_fp8` undoes."""
    if algorithm := _modelopt_algorithm(quantization):
        return algorithm in _MODELOPT_ALGORITHMS
    if not (groups := config_groups(quantization)):
        is_fp8 = quantization.get("quant_method") in ("fp8", "mxfp8", "fbgemm_fp8")
        return is_fp8 and quantization.get("expert_dtype") != "fp4"
    if needs_more_than_weights(quantization) or quantization.get("format") == "dense":
        return False
    return all(
        (each.get("type"), each.get("num_bits")) == ("float", 8) and (each.get("group_size") or -1) < 0
        for each in (group.get("weights") or {} for group in groups)
    )


def quantization_name(quantization: dict[str, Any]) -> str | None:
    """What to call a config's quantization."""
    if not quantization:
        return None
    if is_fp8_config(quantization):
        return "fp8"
    if algorithm := _modelopt_algorithm(quantization):
        return f"modelopt {algorithm}"
    method = quantization.get("quant_method") or "no quant_method given"
    return f"{method} with FP4 experts" if quantization.get("expert_dtype") == "fp4" else method


def holds_fp8_codes(weight: Tensor) -> bool:
    """Whether a wider tensor has only values of FP8, as a plain cast leaves it: its scale is then yet to be applied."""
    return torch.equal(weight.to(torch.float8_e4m3fn).to(weight.dtype), weight)


def looks_unscaled(weight: Tensor) -> bool:
    """Whether FP8 holds the weight itself. A scale stretches a matrix to the format's range, which ends at 448."""
    return weight.ndim < 2 or not weight.numel() or bool(weight.float().abs().max() < _LARGEST_WEIGHT)


def dequantize_fp8(values: Tensor, scales: Tensor, quantization: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """values [..., N, K] times scales that are per tensor, expert, row or column, or per block with a ragged edge."""
    if values.ndim < 2:
        raise MoequantError("only matrices are decoded from FP8")
    *experts, rows, columns = values.shape
    factors = scale_factors(scales)
    if factors.ndim == 4 and not experts and factors.shape[1::2] == (1, 1):  # ModelOpt keeps the blocks' own axes
        factors = factors[:, 0, :, 0]
    elif factors.numel() == 1:
        factors = factors.reshape(1, 1).expand(*experts, 1, 1)
    elif factors.shape in ((*experts,), (*experts, 1), (*experts, rows)):
        factors = factors.reshape(*experts, -1, 1)
    is_by_block = factors.ndim == values.ndim and factors.shape[:-2] == (*experts,) and factors.numel()
    if not is_by_block or not (block := _block(factors.shape[-2:], (rows, columns), block_shapes(quantization))):
        raise MoequantError(f"its scales, {list(scales.shape)}, do not fit its shape {list(values.shape)}")
    return scale_blocks_(values.to(torch.float32, copy=True), factors, None, block).to(dtype)


def _block(counts: Sequence[int], shape: Sequence[int], declared: Sequence[Sequence[int]]) -> Sequence[int] | None:
    """The rows and columns that share a scale, if there is a block that cuts a matrix into those counts."""
    rows, columns = shape
    # As in transformers, counts that divide evenly imply a block, but here not against a config that gives another.
    implied = [] if declared else [_DEFAULT_BLOCK]
    if not declared and rows % counts[0] == columns % counts[1] == 0:
        implied.append((rows // counts[0], columns // counts[1]))
    for block in (*declared, *implied, _MX_BLOCK, shape, (1, columns), (rows, 1)):
        if [math.ceil(size / side) for size, side in zip(shape, block, strict=True)] == list(counts):
            return block
    return None


def _modelopt_algorithm(quantization: dict[str, Any]) -> str | None:
    """Older exports name no method, and nest their settings."""
    if not str(quantization.get("quant_method") or "modelopt").startswith("modelopt"):
        return None
    nested = quantization.get("quantization")
    algorithm = (nested if isinstance(nested, dict) else quantization).get("quant_algo")
    return algorithm.upper() if isinstance(algorithm, str) else None
