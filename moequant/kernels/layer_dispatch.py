"""The functions of `layer_reference`, by their kernels on a GPU where those have agreed with them."""

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from moequant.kernels import layer_reference
from moequant.kernels.layer_reference import Norm
from moequant.system.first_use import is_trusted

_TOLERANCE = 0.01  # relative error of a whole result; one more rounding to bf16 gives 0.002
_FEW_MATMULS = 1 << 23  # beyond these, a weight is better read once for all tokens
_WIDEST_ROW = 1 << 15  # that a program's registers hold


def add_norm(hidden: Tensor, update: Tensor | None, multiplier: float, norm: Norm) -> tuple[Tensor, Tensor]:
    variant = hidden.dtype, len(norm.weight), norm.offset, update is not None
    return _choose("norm", "add_norm", hidden.device, *variant)(hidden, update, multiplier, norm)


def place_heads(
    projected: Tensor, norms: tuple[Norm, Norm] | None, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor,
    start: Tensor,
) -> Tensor:  # fmt: skip
    norm_kinds = norms and tuple((len(norm.weight), norm.offset) for norm in norms)
    variant = projected.dtype, projected.shape[2], *keys.shape[2:], cos.shape[2], norm_kinds
    function = _choose("attention", "place_heads", projected.device, *variant)
    return function(projected, norms, cos, sin, keys, values, start)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, last: Tensor, scale: float) -> Tensor:
    variant = queries.dtype, queries.shape[1], *keys.shape[2:]
    return _choose("attention", "attend", queries.device, *variant)(queries, keys, values, visible, last, scale)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tokens = x.numel() // x.shape[-1]
    is_few = tokens == 1 or tokens * weight.numel() <= _FEW_MATMULS
    if not is_few or weight.shape[1] > _WIDEST_ROW or not weight.is_contiguous():
        return layer_reference.project(x, weight, bias)
    variant = x.dtype, weight.dtype, *weight.shape, bias is not None
    return _choose("projection", "project", x.device, *variant)(x, weight, bias)


def _choose(module: str, name: str, device: torch.device, *variant: Hashable) -> Callable[..., Any]:
    trusted = is_trusted(name, functools.partial(_agrees, module, name), device, *variant)
    return _kernel(module, name) if trusted else getattr(layer_reference, name)


def _kernel(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"moequant.kernels.gpu.{module}"), name)


def _agrees(module: str, name: str, device: torch.device, dtype: torch.dtype, *variant: Any) -> bool:
    def results(function: Callable[..., Any]) -> list[Tensor]:
        """With the arguments, since some are written to."""
        arguments = _PROBES[name](Noise(device, dtype), *variant)
        returned = function(*arguments)
        everything = *(returned if isinstance(returned, tuple) else [returned]), *arguments
        return [each for each in everything if isinstance(each, Tensor)]

    return all(map(is_close, results(_kernel(module, name)), results(getattr(layer_reference, name))))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """NaN is close to nothing."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((actual.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm())


class Noise:
    """Normal values, drawn without touching the global generator."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(self.dtype)


def _norm_probe(noise: Noise, width: int, offset: bool, updates: bool) -> tuple[Any, ...]:
    return noise(3, width), noise(3, width) if updates else None, 0.7, Norm(noise(width), 0.1, offset)


def _heads_probe(noise: Noise, width: int, key_heads: int, size: int, turned: int, kinds: Any) -> tuple[Any, ...]:
    norms = kinds and tuple(Norm(noise(span), 0.1, offset) for span, offset in kinds)
    cache = noise(5, 2, key_heads, size), noise(5, 2, key_heads, size)
    start = torch.tensor(1, device=noise.device)
    return noise(2, 3, width), norms, noise(2, 3, turned), noise(2, 3, turned), *cache, start


def _attention_probe(noise: Noise, heads: int, key_heads: int, size: int) -> tuple[Any, ...]:
    cache = noise(160, 2, key_heads, size), noise(160, 2, key_heads, size)
    return noise(2, heads, size), *cache, noise(2, 160) > 0, torch.tensor(100, device=noise.device), size**-0.5


def _projection_probe(noise: Noise, dtype: torch.dtype, rows: int, width: int, has_bias: bool) -> tuple[Any, ...]:
    return noise(3, width), noise(min(rows, 1001), width).to(dtype), noise(rows)[:1001].to(dtype) if has_bias else None


_PROBES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add_norm": _norm_probe,
    "place_heads": _heads_probe,
    "attend": _attention_probe,
    "project": _projection_probe,
}
