"""Decoding FP8 weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moequant.checkpoint.quantization_config import config_groups, needs_more_than_weights
from moequant.errors import MoequantError

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # DeepSeek's spelling and everyone else's; both multiply
ACTIVATION_SCALES = ("input_scale", "activation_scale")  # of no use once the weights are decoded


def is_fp8_config(quantization: dict) -> bool:
    """Whether all that it quantizes is stored as FP8, in a way that `decode_fp8` undoes."""
    if not (groups := config_groups(quantization)):
        return quantization.get("quant_method") in ("fp8", "fbgemm_fp8")
    if needs_more_than_weights(quantization) or quantization.get("format") == "dense":
        return False
    return all(
        (each.get("type"), each.get("num_bits")) == ("float", 8) and (each.get("group_size") or -1) < 0
        for each in (group.get("weights") or {} for group in groups)
    )


def decode_fp8(name: str, values: Tensor, scales: Tensor, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """values [..., N, K] times scales that are per tensor, per row, or per block with a ragged edge."""
    *experts, rows, columns = values.shape
    scales = scales.float()
    if block and scales.shape == (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])):
        scales = scales.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)[..., :columns]
    elif scales.numel() in (math.prod(experts), math.prod(experts) * rows):
        scales = scales.reshape(*experts, -1, 1)
    else:
        raise MoequantError(f"the scales of {name}, {list(scales.shape)}, do not fit its shape {list(values.shape)}")
    return values.float().mul_(scales).to(dtype)
