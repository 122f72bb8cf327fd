"""A fast kernel runs only once it has agreed, on the device in question, with the torch code that it replaces."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

Verdicts = dict[Hashable, bool]  # by a kernel's name and configuration

_verdicts: Verdicts = {}


def is_trusted(name: str, agrees: Callable[..., bool], device: torch.device, *variant: Any) -> bool:
    """Whether to use one of the solver's kernels, which are for a GPU. It is judged by `agrees(device, *variant)`."""

    def check() -> None:
        if not agrees(device, *variant):
            raise ArithmeticError("it disagrees with the reference")

    return _on_gpu(device) and passes_once(_verdicts, name, (device, *variant), check)


def passes_once(verdicts: Verdicts, name: str, configuration: Hashable, check: Callable[[], None]) -> bool:
    """Whether `check` raises nothing. It runs once for each configuration, and a failure is announced."""
    if (key := (name, configuration)) not in verdicts:
        try:
            with torch.no_grad():
                check()
            verdicts[key] = True
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernel, and the reference needs more
        except Exception as error:  # a missing compiler, an unsupported shape and a wrong answer all end alike
            verdicts[key] = False
            reason = str(error).strip().split("\n")[-1] or type(error).__name__
            warnings.warn(f"The fast {name} kernel cannot be used ({reason}); the slow reference runs.", stacklevel=4)
    return verdicts[key]


def _on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"
