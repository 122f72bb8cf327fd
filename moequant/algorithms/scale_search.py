"""Choosing each group's scale and offset, and rounding to the nearest level."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from moequant.schemes.integer import IntegerLevels
from moequant.schemes.scheme import Levels, Params, Scheme
from moequant.system.first_use import is_trusted

_CACHED_ELEMENTS = 1 << 16  # the search makes many passes; on a CPU they should stay in its L2 cache


def absmax_scales(weight: Tensor, scheme: Scheme) -> Params:
    """The textbook rule for weight [E, N, K]: positive scales that span each group's peak, or its range."""
    groups, levels = weight.unflatten(-1, (-1, scheme.group_size)), scheme.levels
    if scheme.has_offset:
        return scheme.store(*_spanning(groups, scheme, 1.0))
    return scheme.store(groups.abs().amax(-1) / ((levels.high - levels.low) / 2), None)


def search_group_scales(
    weight: Tensor, importance: Tensor | None, scheme: Scheme, clip_ratios: Sequence[float]
) -> Params:
    """The params with the least rounding error in weight [E, N, K], weighted by importance [E, K].

    A clip ratio of 1 puts a group's peak on the last level, and a greater one clips it to make the steps finer.
    """
    groups = weight.unflatten(-1, (-1, scheme.group_size))  # [E, N, G, g]
    if len(clip_ratios) == 1:
        return scheme.store(*_spanning(groups, scheme, clip_ratios[0]))
    candidates = scheme.store(*_spanning(groups, scheme, _uploaded(tuple(clip_ratios), weight.device)))
    scales, offsets = scheme.affine(candidates)  # [C, E, N, G]
    roots = None if importance is None else importance.sqrt().unflatten(-1, (1, -1, scheme.group_size))
    has_kernel = isinstance(scheme.levels, IntegerLevels) and offsets is None
    if has_kernel and is_trusted("scale search", _kernel_agrees, weight.device, scheme, roots is not None):
        from moequant.kernels.gpu import rounding as gpu_rounding

        errors = gpu_rounding.rounding_errors(groups, scales, roots, scheme.levels)
    else:
        errors = _rounding_errors(groups, scales, offsets, roots, scheme.levels)
    best = errors.mul_(scales.abs()).min(0, keepdim=True).indices
    return scheme.store(scales.gather(0, best)[0], None if offsets is None else offsets.gather(0, best)[0])


def round_to_nearest(weight: Tensor, params: Params, scheme: Scheme) -> Tensor:
    """Levels [E, N, K], as floats."""
    groups, (scale, offset) = weight.unflatten(-1, (-1, scheme.group_size)), scheme.affine(params)
    steps = (groups if offset is None else groups - offset[..., None]) / scale[..., None]
    return scheme.levels.round(steps, out=steps).flatten(-2)


def fake_quantize(weight: Tensor, scheme: Scheme, clip_ratios: Sequence[float]) -> Tensor:
    """weight [E, N, K] in fp32, rounded to the nearest without data and dequantized again."""
    params = search_group_scales(weight, None, scheme, clip_ratios)
    return scheme.dequantize(round_to_nearest(weight, params, scheme), params)


def _spanning(groups: Tensor, scheme: Scheme, clip_ratio: Tensor | float) -> tuple[Tensor, Tensor | None]:
    """The scale and offset with which the levels span each group, but for clipping."""
    smallest, largest, low, high = groups.amin(-1), groups.amax(-1), scheme.levels.low, scheme.levels.high
    if scheme.has_offset:
        scale = (largest - smallest) / (clip_ratio * (high - low))
        return scale, (largest + smallest - scale * (high + low)) / 2
    # Integers have one more level below zero than above, so the sign of the scale sends the peak to that side.
    return torch.where(largest > -smallest, largest, smallest) / (clip_ratio * low), None


@cache
def _uploaded(clip_ratios: tuple[float, ...], device: torch.device) -> Tensor:
    """[C, 1, 1, 1]. Kept, since an upload waits for all that a GPU has been given."""
    return torch.tensor(clip_ratios, device=device).view(-1, 1, 1, 1)


def _rounding_errors(
    groups: Tensor, scales: Tensor, offsets: Tensor | None, roots: Tensor | None, levels: Levels
) -> Tensor:
    """In steps, for groups [E, N, G, g], scales and offsets [C, E, N, G], and importance's roots [E, 1, G, g]."""
    errors = torch.empty_like(scales)
    for part in _cached_parts(groups.flatten(-2)):
        block, inverses = groups[part], scales[:, *part, :, None].reciprocal()
        steps, nearest = torch.empty_like(block), torch.empty_like(block)
        for candidate, (inverse, error) in enumerate(zip(inverses, errors[:, *part], strict=True)):
            torch.mul(block if offsets is None else block - offsets[candidate, *part, :, None], inverse, out=steps)
            steps -= levels.round(steps, out=nearest)
            torch.linalg.vector_norm(steps if roots is None else steps.mul_(roots[part[0]]), dim=-1, out=error)
    return errors


def _kernel_agrees(device: torch.device, scheme: Scheme, weighted: bool) -> bool:
    from moequant.kernels.gpu import rounding as gpu_rounding

    shape = 2, 23, 3, scheme.group_size
    groups = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    scales, roots = (
        _spanning(groups, scheme, _uploaded((0.9, 1.3), device))[0],
        groups[:, :1].abs() if weighted else None,
    )
    actual = gpu_rounding.rounding_errors(groups, scales, roots, scheme.levels)
    return torch.allclose(actual, _rounding_errors(groups, scales, None, roots, scheme.levels), rtol=1e-3)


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
