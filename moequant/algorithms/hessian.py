"""Summing outer products, which is most of calibration's arithmetic."""

import torch
from torch import Tensor

_STRIPE = 256


class HessianAccumulator:
    """For each of E experts, the weighted mean of x xᵀ over its rows x."""

    def __init__(self, experts: int, size: int, device: torch.device, precise: bool = False) -> None:
        """16-bit rows are multiplied as they are, several times faster than in fp32.

        A CPU rounds each such matmul to 16 bits, which perturbs the result about as much as a damping of 0.1.
        With `precise`, a second matmul recovers what the first one lost.
        """
        self._upper = torch.zeros(experts, size, size, device=device)  # the lower blocks are never computed
        self._weight = torch.zeros(experts, device=device)
        self._precise, self._stripe = precise, max(_STRIPE, size // 8)

    @property
    def sums(self) -> tuple[Tensor, Tensor]:
        """Adding another accumulator's to these, in place, is the same as adding its rows."""
        return self._upper, self._weight

    def add(self, expert: int, rows: Tensor, weights: Tensor | None = None) -> None:
        """rows [n, K], weights [n]."""
        if rows.dtype == torch.float16:
            rows = rows.bfloat16()  # weighting could overflow
        if weights is not None:
            rows = rows * weights.sqrt().to(rows.dtype)[:, None]
        self._weight[expert] += len(rows) if weights is None else weights.sum()
        stripe = self._stripe
        for start in range(0, rows.shape[1], stripe):
            left, right = rows[:, start : start + stripe].T, rows[:, start:]
            total = self._upper[expert, start : start + stripe, start:]
            if rows.dtype == torch.float32:
                total.addmm_(left, right)
            elif rows.is_cuda:
                total += torch.mm(left, right, out_dtype=torch.float32)
            else:
                product = left @ right
                total += product
                if self._precise:
                    total += product.addmm_(left, right, beta=-1)

    def mean(self, experts: slice = slice(None)) -> Tensor:
        """[E, K, K]; zero for an expert that had no rows."""
        mean = self._upper[experts] / self._weight[experts, None, None].clamp(min=1e-30)
        for start in range(self._stripe, mean.shape[1], self._stripe):
            stripe = slice(start - self._stripe, start)
            mean[:, start:, stripe] = mean[:, stripe, start:].mT
        return mean


def outer_sum(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """[N, K]: the sum of l rᵀ over the rows of left [n, N] and right [n, K], with weights [n]."""
    dtype = torch.bfloat16 if right.dtype == torch.float16 else right.dtype  # the sum could overflow
    return (left.to(dtype) * weights.to(dtype)[:, None]).T @ right.to(dtype)
