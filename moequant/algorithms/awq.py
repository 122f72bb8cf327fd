"""AWQ (Lin et al. 2023): scale input channels so that the rounding error falls where it costs least."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SCALE_LIMIT = 16.0
_SAMPLED_ROWS = 256


def relative_rows(weight: Tensor, most: int = _SAMPLED_ROWS) -> Tensor:
    """Squares of evenly spaced rows of weight [E, N, K], each row's summing to one, as each has its own scales."""
    squares = weight[:, :: -(-weight.shape[1] // most)].float().square()
    return squares.div_(squares.sum(-1, keepdim=True).clamp_(min=1e-30))


def search_channel_scales(
    squares: Tensor,
    importance: Tensor,
    group_size: int,
    exponents: Sequence[tuple[float, float]],
    ties: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Scales [E, K] to multiply the columns by, and the index [E] of the exponents that gave them.

    squares [E, N, K] come from `relative_rows`. importance [E, K] is the cost of a unit of squared error in each
    channel: with GPTQ's pivots, scales are judged by the error that is left after compensation. A group's error
    grows with the square of its peak, so the loss is Σ peak² × Σ importance / scale², and nothing need be rounded.
    Channels with the same number in ties [K] get the same scale. The exponents (0, 0) mean no scaling.
    """
    activation, size = (_tied(_log_rms(each), ties) for each in (importance, squares.mean(1)))
    candidates = torch.stack([a * activation - b * size for a, b in exponents]).exp_()  # [C, E, K]
    candidates.clamp_(1 / _SCALE_LIMIT, _SCALE_LIMIT)
    losses = []
    for gains in candidates.square():
        peaks = (squares * gains[:, None]).unflatten(-1, (-1, group_size)).amax(-1).sum(1)  # [E, K / g]
        losses.append((peaks * (importance / gains).unflatten(-1, (-1, group_size)).sum(-1)).sum(-1))
    best = torch.stack(losses).min(0).indices
    return candidates[best, torch.arange(len(best), device=best.device)], best


def similar_columns(squares: Tensor) -> Tensor:
    """An order [E, K] that puts columns of like size in the same group, so that few set a step too coarse."""
    return squares.mean(1).argsort(dim=1, stable=True)


def _log_rms(mean_squares: Tensor) -> Tensor:
    logs = (mean_squares + 1e-6 * mean_squares.mean(1, keepdim=True) + 1e-30).log() / 2
    return logs - logs.mean(1, keepdim=True)


def _tied(values: Tensor, ties: Tensor | None) -> Tensor:
    if ties is None:
        return values
    members = ties.argsort(stable=True).view(int(ties.max()) + 1, -1)  # every tie has the same number of channels
    return values[:, members].mean(-1)[:, ties]
