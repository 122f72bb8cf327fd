"""Changing a matrix so that its outputs take up an error, by a regression that is wary of its sample."""

import torch
from torch import Tensor

_LEAST_DAMPING = 0.1  # above the noise of a Hessian made of 16-bit matmuls
_GAIN_TOKENS = 64  # with this many, half of the fitted gain is believed
_GAIN_LIMIT = 0.5


def ridge_change(weight: Tensor, hessian: Tensor, cross: Tensor, tokens: Tensor | float, shrinkage: float) -> Tensor:
    """What to add to weight [N, K] so that its outputs on inputs x grow by about r.

    hessian [K, K] is the mean of x xᵀ over the tokens, and cross [N, K] that of r xᵀ. A gain on the whole matrix is
    fitted first and nearly in full, since one number cannot overfit. The N × K others can, so they are damped by
    `shrinkage` × K / tokens.
    """
    along = weight @ hessian
    gain = (weight * cross).sum() / (weight * along).sum().clamp(min=1e-30)
    gain = (gain * tokens / (tokens + _GAIN_TOKENS)).clamp(-_GAIN_LIMIT, _GAIN_LIMIT)
    energy = hessian.diagonal()
    share = shrinkage * len(hessian) / torch.as_tensor(tokens, dtype=torch.float64)
    damping = (_LEAST_DAMPING + share) * (energy + energy.mean()) / 2 + 1e-30
    # The damping leaves nothing singular, and `solve` would wait for a GPU to say so.
    return gain * weight + torch.linalg.solve_ex(hessian + damping.diag(), cross - gain * along, left=False).result
