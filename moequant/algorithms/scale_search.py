"""Choosing each group's scale."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from moequant.schemes.integer import Grid
from moequant.system.first_use import is_trusted

_CACHED_ELEMENTS = 1 << 16  # the search makes many passes; on a CPU they should stay in its L2 cache


def absmax_scales(weight: Tensor, grid: Grid) -> Tensor:
    """The textbook rule: positive scales that span each group's largest magnitude. [E, N, K] to [E, N, K / g]."""
    return grid.storable(weight.unflatten(-1, (-1, grid.group_size)).abs().amax(-1) / (grid.high + 0.5))


def signed_peaks(groups: Tensor) -> Tensor:
    """The element of largest magnitude along the last axis."""
    smallest, largest = groups.amin(-1), groups.amax(-1)
    return torch.where(largest > -smallest, largest, smallest)


def search_group_scales(weight: Tensor, importance: Tensor | None, grid: Grid, clip_ratios: Sequence[float]) -> Tensor:
    """The scales [E, N, K / g] with the least rounding error in weight [E, N, K], weighted by importance [E, K].

    The grid has one more level below zero than above, so each group's peak is sent to that side by the sign of its
    scale. A reach of 1 puts the peak on the last level, and a greater one clips it to make the steps finer.
    """
    groups = weight.unflatten(-1, (-1, grid.group_size))  # [E, N, G, g]
    levels = _levels(tuple(clip_ratios), grid.low, weight.device)
    candidates = grid.storable(signed_peaks(groups) / levels)  # [C, E, N, G]
    roots = None if importance is None else importance.sqrt().unflatten(-1, (1, -1, grid.group_size))
    if is_trusted("scale search", _kernel_agrees, weight.device, grid, roots is not None):
        from moequant.kernels.gpu import rounding as gpu_rounding

        errors = gpu_rounding.rounding_errors(groups, candidates, roots, grid)
    else:
        errors = _rounding_errors(groups, candidates, roots, grid)
    return candidates.gather(0, errors.mul_(candidates.abs()).min(0, keepdim=True).indices)[0]


def round_to_nearest(weight: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    """Codes [E, N, K], as floats."""
    return grid.round_(weight.unflatten(-1, (-1, grid.group_size)) / scales[..., None]).flatten(-2)


def expand(codes: Tensor, scales: Tensor) -> Tensor:
    """The weight that codes [E, N, K] and scales [E, N, K / g] stand for."""
    return (codes.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


@cache
def _levels(clip_ratios: tuple[float, ...], low: int, device: torch.device) -> Tensor:
    """[C, 1, 1, 1]. Kept, since an upload waits for all that a GPU has been given."""
    return torch.tensor(clip_ratios, device=device).view(-1, 1, 1, 1) * low


def _rounding_errors(groups: Tensor, candidates: Tensor, roots: Tensor | None, grid: Grid) -> Tensor:
    """[C, E, N, G], in steps, for groups [E, N, G, g], scales [C, E, N, G] and importance's roots [E, 1, G, g]."""
    errors = torch.empty_like(candidates)
    for part in _cached_parts(groups.flatten(-2)):
        block, inverses = groups[part], candidates[:, *part, :, None].reciprocal()
        steps, codes = torch.empty_like(block), torch.empty_like(block)
        for inverse, error in zip(inverses, errors[:, *part], strict=True):
            torch.mul(block, inverse, out=steps)
            steps -= torch.round(steps, out=codes).clamp_(grid.low, grid.high)
            torch.linalg.vector_norm(steps if roots is None else steps.mul_(roots[part[0]]), dim=-1, out=error)
    return errors


def _kernel_agrees(device: torch.device, grid: Grid, weighted: bool) -> bool:
    from moequant.kernels.gpu import rounding as gpu_rounding

    shape = 2, 23, 3, grid.group_size
    groups = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    candidates = torch.stack([signed_peaks(groups) / (clip_ratio * grid.low) for clip_ratio in (0.9, 1.3)])
    probe = groups, candidates, groups[:, :1].abs() if weighted else None, grid
    return torch.allclose(gpu_rounding.rounding_errors(*probe), _rounding_errors(*probe), rtol=1e-3)


def _cached_parts(weight: Tensor) -> list[tuple[slice, slice]]:
    experts, rows, columns = weight.shape
    if weight.device.type != "cpu":
        return [(slice(None), slice(None))]
    elements = _CACHED_ELEMENTS * torch.get_num_threads()
    expert_step, row_step = max(1, elements // (rows * columns)), max(1, elements // columns)
    return [
        (slice(expert, expert + expert_step), slice(row, row + row_step))
        for expert in range(0, experts, expert_step)
        for row in range(0, rows, row_step)
    ]
