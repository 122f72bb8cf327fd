"""The inner loops of `gptq.py` and `scale_search.py` in Triton, for integer levels. Each replaces its namesake there.

Neither kernel is specialized on the sizes of a call, so the machine code that is checked on first use is all that runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.schemes.scheme import Levels

LEAF = 128  # columns that one launch rounds
# Rows are independent, so a program is one warp and never waits for another. Its LEAF x _ROWS targets stay in
# registers. Few rows make many programs, which two-sided rounding needs to fill the card.
_ROWS = 8
_SEARCHED_WEIGHTS = 2048  # by one program of four warps
_NO_FRACTION = tl.constexpr(1.5 * 2**23)  # fp32 numbers near this one are whole


def round_leaf(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, levels: Levels) -> None:
    """targets and errors [E, c, N] are like slices of contiguous arrays; steps is [E, c, N] and feedback [E, c, c]."""
    experts, columns, rows = targets.shape
    with torch.cuda.device_of(targets):
        _round_leaf[(triton.cdiv(rows, _ROWS), experts)](
            targets, errors, steps.contiguous(), feedback.contiguous(), targets.stride(0), columns, rows,
            float(levels.low), float(levels.high), LEAF, _ROWS, num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip


def rounding_errors(groups: Tensor, candidates: Tensor, roots: Tensor | None, levels: Levels) -> Tensor:
    """groups is [E, N, G, g], candidates and the result [C, E, N, G], and roots [E, 1, G, g]."""
    experts, rows, row_groups, size = groups.shape
    errors, at_once = candidates.new_empty(candidates.shape), _SEARCHED_WEIGHTS // size
    roots = None if roots is None else _aligned(roots.expand(experts, 1, row_groups, size))
    with torch.cuda.device_of(groups):
        _rounding_errors[(triton.cdiv(rows * row_groups, at_once), experts)](
            _aligned(groups), candidates.contiguous(), roots, errors,
            len(candidates), rows * row_groups, row_groups, float(levels.low), float(levels.high), size, at_once,
            num_warps=4, enable_fp_fusion=True,
        )  # fmt: skip
    return errors


def _aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and starting where a 16-byte load can."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


@triton.jit
def _nearest_code(steps, low, high):  # type: ignore[no-untyped-def]
    """The addition rounds half to even, as torch.round does."""
    return (tl.minimum(tl.maximum(steps, low), high) + _NO_FRACTION) - _NO_FRACTION


@triton.jit(do_not_specialize=["targets", "errors", "steps", "feedback", "expert_stride", "columns", "rows"])
def _round_leaf(  # type: ignore[no-untyped-def]
    targets, errors, steps, feedback, expert_stride, columns, rows, low, high, LEAF: tl.constexpr, ROWS: tl.constexpr
):
    expert = tl.program_id(1).to(tl.int64)
    column, row = tl.arange(0, LEAF)[:, None], tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    targets += expert * expert_stride + row
    errors += expert * expert_stride + row
    steps += expert * columns * rows + row
    feedback += expert * columns * columns + column
    is_column, is_row = column < columns, row < rows

    tile = tl.load(targets + column * rows, is_column & is_row, 0.0)  # [LEAF, ROWS]
    weight, step, spread = tl.load(errors, is_row, 0.0), tl.load(steps, is_row, 1.0), tl.load(feedback, is_column, 0.0)
    for k in range(columns):
        # Each column waits for the one before, so what the next one needs from memory is asked for now.
        following = tl.minimum(k + 1, columns - 1)
        next_weight = tl.load(errors + following * rows, is_row, 0.0)
        next_step = tl.load(steps + following * rows, is_row, 1.0)
        next_spread = tl.load(feedback + following * columns, is_column, 0.0)

        target = tl.sum(tl.where(column == k, tile, 0.0), 0, keep_dims=True)  # registers cannot be indexed
        code = _nearest_code(tl.div_rn(target, step), low, high)
        error = weight - code * step
        tl.store(targets + k * rows, code, is_row)
        tl.store(errors + k * rows, error, is_row)
        tile += spread * error  # finished columns too, but they are not read again
        weight, step, spread = next_weight, next_step, next_spread


@triton.jit(do_not_specialize=["candidates", "errors", "count", "expert_groups", "row_groups"])
def _rounding_errors(  # type: ignore[no-untyped-def]
    groups, candidates, roots, errors, count, expert_groups, row_groups, low, high,
    SIZE: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """The weights are read once, and stay in registers while every candidate is tried."""
    expert = tl.program_id(1).to(tl.int64)
    group, member = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, SIZE)[None, :]
    is_group, place = group < expert_groups, expert * expert_groups + group
    weights = tl.load(groups + place * SIZE + member, is_group, 0.0)  # [AT_ONCE, SIZE]
    root = 1.0 if roots is None else tl.load(roots + (expert * row_groups + group % row_groups) * SIZE + member)
    for _ in range(count):
        steps = weights * tl.div_rn(1.0, tl.load(candidates + place, is_group, 1.0))
        misses = (steps - _nearest_code(steps, low, high)) * root
        tl.store(errors + place, tl.sqrt(tl.sum(misses * misses, 1, keep_dims=True)), is_group)
        place += tl.num_programs(1) * expert_groups
