"""`layer_reference.project` for a token or a few.

A program holds whole rows of the weight in its registers, and asks for them before it waits for its input. So the
weight is on its way while the small kernels before it, which leave the memory idle, still run.
"""

import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs

_PROGRAM_BYTES = 1 << 15
_WARPS = 8


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (rows, width), gpu = weight.shape, tiles.describe(x.device)
    tokens, padded = x.numel() // width, triton.next_power_of_2(width)
    out = weight.new_empty(*x.shape[:-1], rows)
    block = max(
        1, min(_PROGRAM_BYTES // (padded * weight.itemsize), triton.next_power_of_2(rows // gpu.multiprocessors))
    )
    _project[(tokens * triton.cdiv(rows, block),)](
        x.contiguous(), weight, bias, out, tokens, rows, width, block, padded,
        num_warps=max(1, min(_WARPS, block * padded // 256)), **overlap_options(gpu),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "rows"])
def _project(  # type: ignore[no-untyped-def]
    x, weight, bias, out, tokens, rows,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, row = tl.program_id(0) % tokens, tl.program_id(0) // tokens * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, PADDED)[None, :]
    held = tl.load(weight + row.to(tl.int64)[:, None] * WIDTH + column, (row < rows)[:, None] & (column < WIDTH), 0.0)
    wait_for_inputs(OVERLAP)
    sums = tl.sum(held.to(tl.float32) * tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32), 1)
    if bias is not None:
        sums += tl.load(bias + row, row < rows, 0.0).to(tl.float32)
    tl.store(out + token * rows + row, sums, row < rows)
