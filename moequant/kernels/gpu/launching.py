"""Programmatic dependent launch: from sm_90 on, a kernel starts up while the one before it drains.

A kernel launched so must call `wait_for_inputs` before it writes anything, or reads what an earlier launch wrote.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moequant.kernels.gpu.tiles import Gpu


def overlap_options(gpu: Gpu, wanted: bool = True) -> dict[str, bool]:
    overlap = wanted and gpu.capability >= 90
    return {"OVERLAP": overlap, "launch_pdl": overlap, "enable_fp_fusion": True}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Wait for all earlier launches. Only then may the next one start, so it can read at once what those wrote."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
