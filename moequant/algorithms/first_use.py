"""A solver kernel runs on a GPU only once it has agreed there with the torch code that it stands in for."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

_verdicts: dict[Hashable, bool] = {}


def is_trusted(name: str, agrees: Callable[..., bool], device: torch.device, *variant: Any) -> bool:
    """Whether to use a kernel. `agrees(device, *variant)` is asked once, and a no is announced."""
    if not _on_gpu(device):
        return False
    if (key := (name, device, *variant)) not in _verdicts:
        try:
            fault = None if agrees(device, *variant) else "it disagrees with the reference"
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernel
        except Exception as error:  # Triton or its compiler is missing, or does not know this card
            fault = str(error).strip().split("\n")[-1] or type(error).__name__
        _verdicts[key] = fault is None
        if fault:
            warnings.warn(f"The fast {name} kernel cannot be used ({fault}); the slow reference runs.", stacklevel=3)
    return _verdicts[key]


def _on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"
