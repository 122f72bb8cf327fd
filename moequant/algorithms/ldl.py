"""Factoring a Hessian for error-compensated rounding."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_RETRIES = 6
_LARGEST_BATCHED = 2048


@dataclass(frozen=True)
class LdlFactor:
    """H = U diag(d) Uᵀ with U unit upper triangular, after putting the channels in `order`.

    The loss of an error Δ is then Σ_k d_k (Δ U)_k², whose k-th term involves no channel after k.
    """

    order: Tensor  # [E, K]; the channel to round first comes first
    feedback: Tensor  # [E, K, K]: U
    pivots: Tensor  # [E, K]: d
    extra_damping: Tensor  # [E]; above zero where the Hessian would not factor as given

    @property
    def importance(self) -> Tensor:
        """[E, K] in the original order: what an error in each channel costs once the later ones have made up for it."""
        return torch.empty_like(self.pivots).scatter_(1, self.order, self.pivots)

    def scaled(self, scales: Tensor) -> "LdlFactor":
        """The factor for inputs divided by scales [E, K], or [1, K] for all experts."""
        ordered = scales.expand_as(self.pivots).gather(1, self.order)
        feedback = (self.feedback * ordered[:, None, :]).div_(ordered[:, :, None])
        return replace(self, feedback=feedback, pivots=self.pivots / ordered.square())

    def moved(self, channels: Tensor) -> "LdlFactor":
        """The factor for inputs whose k-th channel is the former channels[:, k]."""
        return replace(self, order=channels.argsort(1).gather(1, self.order))


def permuted(matrices: Tensor, order: Tensor) -> Tensor:
    """Rows and columns of matrices [E, K, K] in order [E, K]."""
    return take_rows(matrices, order).gather(2, order[:, None, :].expand_as(matrices))


def take_rows(matrices: Tensor, order: Tensor) -> Tensor:
    """Rows of matrices [E, K, N] in order [E, K]. Whole rows are copied, which is far faster than a gather."""
    offsets = torch.arange(len(order), device=order.device)[:, None] * order.shape[1]
    return matrices.flatten(0, 1).index_select(0, (order + offsets).flatten()).view(matrices.shape)


def factor(hessian: Tensor, order: Tensor, damping: Tensor | float = 0.0) -> LdlFactor:
    """Factor hessian [E, K, K], with `damping` [E] times its mean diagonal added to the diagonal.

    One Cholesky decomposition of the reversed matrix gives U; no inverse is needed.
    """
    reverse = permuted(hessian, order.flip(1))
    diagonal = reverse.diagonal(dim1=1, dim2=2)
    diagonal += (damping * diagonal.mean(1))[:, None]
    diagonal[diagonal.amax(1) == 0] = 1  # nothing was seen, so every channel counts the same
    lower, failures = _cholesky(reverse.mT)  # symmetric, and LAPACK reads columns
    extra = torch.zeros(len(hessian), device=hessian.device)
    for attempt in range(_RETRIES + 1):
        # A pivot that is lost in the rounding of its channel's energy may come out positive, but it is noise.
        sound = lower.diagonal(dim1=1, dim2=2).square() >= 1e-5 * diagonal  # false for NaN too
        failed = (~sound.all(1) | (failures != 0)).nonzero()[:, 0]
        if not len(failed):
            break
        if attempt == _RETRIES:
            raise FloatingPointError("a Hessian is not finite")
        extra[failed] = 0.01 * 4**attempt
        damped = reverse[failed]
        energy = damped.diagonal(dim1=1, dim2=2)
        energy += extra[failed, None] * (energy + energy.median(1, keepdim=True).values) + 1e-30
        lower[failed], failures[failed] = _cholesky(damped)
    roots = lower.diagonal(dim1=1, dim2=2).clone()
    return LdlFactor(order, lower.div_(roots[:, None, :]).flip(1, 2), roots.square().flip(1), extra)


def _cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """cuSOLVER's batched routine is made for small matrices. A large one fills a GPU by itself."""
    if matrices.is_cpu or matrices.shape[1] <= _LARGEST_BATCHED:
        return tuple(torch.linalg.cholesky_ex(matrices))
    lower, failures = zip(*map(torch.linalg.cholesky_ex, matrices), strict=True)
    return torch.stack([each.mT for each in lower]).mT, torch.stack(failures)
