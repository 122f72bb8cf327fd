"""Summing outer products, which is most of calibration's arithmetic."""

import torch
from torch import Tensor

_STRIPE = 256


def add_gram_(total: Tensor, rows: Tensor) -> None:
    """total [K, K] += rowsᵀ rows, in the upper block triangle alone. `mirrored` completes the sum.

    16-bit rows are multiplied as they are, several times faster than in fp32. A processor rounds each product to 16
    bits, so keep the rows to a few thousand: the roundings of separate calls average out.
    """
    wide = {"out_dtype": torch.float32} if rows.is_cuda and rows.dtype != torch.float32 else {}
    stripe = max(_STRIPE, rows.shape[1] // 8)
    for start in range(0, rows.shape[1], stripe):
        total[start : start + stripe, start:] += torch.mm(rows[:, start : start + stripe].T, rows[:, start:], **wide)  # type: ignore[call-overload]


def mirrored(upper: Tensor) -> Tensor:
    """The symmetric matrices [..., K, K] with this upper triangle."""
    return upper.triu_().add_(upper.triu(1).mT)
