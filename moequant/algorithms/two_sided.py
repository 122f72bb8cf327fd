"""Two-sided rounding: rows make up for the errors of earlier rows, as columns do in GPTQ.

If the model's loss has curvature G in a matrix's outputs and H in its inputs, an error Δ costs tr(G Δ H Δᵀ)
(Tseng et al. 2025). Rows are rounded in a few steps, each aimed at its weight plus a blend of the errors so far.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moequant.algorithms.ldl import factor
from moequant.algorithms.scale_search import expand

_STEPS = 16  # captures 15/16 of what row-by-row feedback would


class TwoSidedRounding:
    def __init__(self, fisher: Tensor, damping: float) -> None:
        """curvature [B, n, n] holds the diagonal blocks of G, for a matrix of B × n rows. Experts share it."""
        blocks, size, _ = fisher.shape
        order = fisher.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
        feedback = factor(fisher, order, damping).feedback
        self._rows = order + size * torch.arange(blocks, device=order.device)[:, None]  # [B, n]
        width = -(-size // _STEPS)
        self._steps = [slice(start, start + width) for start in range(0, size, width)]
        # The rows of one step cannot help each other, so the part of the feedback among them is divided out.
        self._blends = [
            torch.linalg.solve_triangular(
                feedback[:, step, step].mT, feedback[:, : step.start, step].mT, upper=False, unitriangular=True
            )
            for step in self._steps
        ]

    def round(self, weight: Tensor, round_rows: Callable[[Tensor], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Codes and scales for weight [E, N, K], where `round_rows` gives those of any subset of rows."""
        errors = weight[:, self._rows]  # [E, B, n, K]; starts as the weight and ends as Δ
        parts = []
        for step, blend in zip(self._steps, self._blends, strict=True):
            targets = errors[:, :, step] + blend @ errors[:, :, : step.start]
            codes, scales = round_rows(targets.flatten(1, 2))
            errors[:, :, step] -= expand(codes, scales).view(targets.shape)
            parts.append((codes, scales))
        restore = torch.cat([self._rows[:, step].flatten() for step in self._steps]).argsort()
        codes, scales = (torch.cat(each, dim=1)[:, restore] for each in zip(*parts, strict=True))
        return codes, scales
