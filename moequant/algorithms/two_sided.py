"""Two-sided rounding: rows make up for the errors of earlier rows, as columns do in GPTQ.

If the model's loss has the Fisher G in a matrix's outputs and Hessian H in its inputs, an error Δ costs tr(G Δ H Δᵀ)
(YAQA, Tseng et al. 2025). Rows are rounded in a few steps, each aimed at its weight plus a blend of the errors so far.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moequant.algorithms.ldl import factor
from moequant.schemes.scheme import Params, Scheme

_STEPS = 16  # captures 15/16 of what row-by-row feedback would


class TwoSidedRounding:
    def __init__(self, fisher: Tensor, damping: float) -> None:
        """The output Fisher [B, n, n] holds the diagonal blocks of G, for a matrix of B × n rows. Experts share it."""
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

    def round(
        self, weight: Tensor, scheme: Scheme, round_rows: Callable[[Tensor], tuple[Tensor, Params]]
    ) -> tuple[Tensor, Params]:
        """Levels and params for weight [E, N, K], where `round_rows` gives those of any subset of rows."""
        errors = weight[:, self._rows]  # [E, B, n, K]; starts as the weight and ends as Δ
        parts = []
        for step, blend in zip(self._steps, self._blends, strict=True):
            targets = errors[:, :, step] + blend @ errors[:, :, : step.start]
            parts.append(round_rows(targets.flatten(1, 2)))
            errors[:, :, step] -= scheme.dequantize(*parts[-1]).view(targets.shape)
        restore = torch.cat([self._rows[:, step].flatten() for step in self._steps]).argsort()
        levels, params = zip(*parts, strict=True)
        joined = {name: torch.cat([each[name] for each in params], 1)[:, restore] for name in params[0]}
        return torch.cat(levels, 1)[:, restore], joined
