"""`layer_reference.add_norm` in one launch, with a program for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs
from moequant.kernels.layer_reference import Norm


def add_norm(hidden: Tensor, update: Tensor | None, multiplier: float, norm: Norm) -> tuple[Tensor, Tensor]:
    hidden, width = hidden.contiguous(), hidden.shape[-1]
    total, normed = hidden if update is None else torch.empty_like(hidden), torch.empty_like(hidden)
    padded = triton.next_power_of_2(width)
    _add_norm[(hidden.numel() // width,)](
        hidden, None if update is None else update.contiguous(), norm.weight, total, normed, multiplier, norm.eps,
        norm.offset, width, padded, num_warps=max(1, min(16, padded // 256)), **exact_options(hidden.device),
    )  # fmt: skip
    return total, normed


def exact_options(device: torch.device) -> dict[str, bool]:
    """Launch arguments for a kernel that rounds as torch's operators do, and so fuses no multiplication into a sum."""
    return overlap_options(tiles.describe(device)) | {"enable_fp_fusion": False}


@triton.jit
def _add_norm(  # type: ignore[no-untyped-def]
    hidden, update, weight, total, normed, multiplier, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, PADDED)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    dtype = hidden.dtype.element_ty
    gain = tl.load(weight + column, inside, 0.0)
    wait_for_inputs(OVERLAP)
    x, gain = tl.load(hidden + place, inside, 0.0).to(tl.float32), gain.to(tl.float32)
    if update is not None:
        x = rounded(x + rounded(tl.load(update + place, inside, 0.0).to(tl.float32) * multiplier, dtype), dtype)
        tl.store(total + place, x, inside)
    tl.store(normed + place, weighted(x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps), gain, OFFSET, dtype), inside)


@triton.jit
def weighted(unit, gain, OFFSET: tl.constexpr, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """The last step of `Norm`, from values of unit mean square."""
    return rounded(unit * (1.0 + gain) if OFFSET else rounded(unit, dtype) * gain, dtype)


@triton.jit
def rounded(x, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where torch would have stored a result. The same roundings keep the same tokens for longer."""
    return x.to(dtype).to(tl.float32)
