"""Pinning the settings of torch that change a result's last bits, so that a run gives the same bytes in any program."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import deterministic

_ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]
_ATTRIBUTES = (
    (backends.cuda.matmul, "fp32_precision", "ieee"),
    (backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (backends.mkldnn.matmul, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (backends.mkldnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    (backends.cuda.matmul, "allow_fp16_accumulation", False),
    (backends.cudnn, "benchmark", False),
    (backends.cudnn, "deterministic", True),
    (deterministic, "fill_uninitialized_memory", False),
)


@contextmanager
def pinned_numerics() -> Iterator[None]:
    """Full FP32 and no autocast, whatever the caller has set. Its settings come back afterwards."""
    with ExitStack() as stack:
        for owner, name, value in _ATTRIBUTES:
            stack.enter_context(_pinned(partial(getattr, owner, name), partial(setattr, owner, name), value))
        # The older switch for TF32 must agree with those above, and cannot be read while it does not.
        stack.enter_context(_pinned(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"))
        stack.enter_context(_pinned(torch.get_default_dtype, torch.set_default_dtype, torch.float32))
        stack.enter_context(_deterministic_mode("default"))  # it would swap kernels that are repeatable for slow ones
        stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
        stack.enter_context(torch.inference_mode(False))
        for device_type in ("cpu", "cuda"):
            switch = partial(torch.is_autocast_enabled, device_type), partial(torch.set_autocast_enabled, device_type)
            stack.enter_context(_pinned(*switch, False))
        yield


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """For a backward pass, whose usual kernels add with atomics: in an order that changes from run to run."""
    # On the calling thread: autograd's own has no CUDA context at first, and torch warns if a matmul meets it so.
    with _deterministic_mode("error"), torch.autograd.set_multithreading_enabled(False):
        yield


def _deterministic_mode(mode: str) -> AbstractContextManager[None]:
    return _pinned(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, mode)


@contextmanager
def _pinned(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)
