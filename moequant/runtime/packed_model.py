"""Where a model with packed weights differs from transformers' own. It refuses what would silently go wrong."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.runtime.cpu_generation import generating
from moequant.runtime.graph.generation import GraphedGeneration


class PackedModel:
    dtype: torch.dtype
    device: torch.device
    name_or_path: str

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast ends here. One that asks for what the model has must spare the FP32 routers."""
        result = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if result.device != self.device:
            raise MoequantError(
                f"the weights are packed for {self.device} and cannot move; "
                f"use moequant.load(path, device='{result.device}')"
            )
        if result.dtype != self.dtype:
            raise MoequantError(f"the weights are packed for {self.dtype} and cannot be cast to {result.dtype}")
        return self

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MoequantError(
            f"the weights are laid out for this device's kernels and cannot be saved; copy {self.name_or_path} instead"
        )

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MoequantError("packed weights cannot be replaced in place; use moequant.load(path)")


class PackedLanguageModel(PackedModel, GraphedGeneration):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with generating(self) if self.device.type == "cpu" else contextlib.nullcontext():
            return super().generate(*args, **kwargs)  # type: ignore[misc]
