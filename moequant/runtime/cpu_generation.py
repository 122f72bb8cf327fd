"""A faster output head for `generate`, on a CPU that has bf16 instructions."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moequant.runtime.specialize import specialize
from moequant.system.devices import HOST, compute_dtype

# By head: a checksum of its weight, and the copy. Not kept in the module, since oneDNN's tensors cannot be copied.
_copies: weakref.WeakKeyDictionary[nn.Module, tuple[int, Tensor]] = weakref.WeakKeyDictionary()


class BlockedHead(nn.Linear):
    """The unquantized head is a fifth of a small model's decoding step. oneDNN reads a copy in its own layout at the
    speed of memory, which is twice as fast as torch reads the plain matrix."""

    is_generating = False

    def forward(self, hidden: Tensor) -> Tensor:
        return _linear(hidden, _copies[self][1], self.bias) if self.is_generating else super().forward(hidden)


@contextlib.contextmanager
def generating(model: Any) -> Iterator[None]:
    head = model.lm_head
    if type(head) is nn.Linear and _has_blocked_matmul(head.weight.dtype):
        specialize(head, BlockedHead)
    if isinstance(head, BlockedHead):
        # People edit embeddings through `.data`, which leaves no trace but in the values.
        checksum = _checksum(head.weight)
        if head not in _copies or _copies[head][0] != checksum:
            _copies[head] = checksum, _blocked(head.weight)
        head.is_generating = True
    try:
        yield
    finally:
        head.is_generating = False


def _checksum(weight: Tensor) -> int:
    """Of the bits of each row, weighted by its place, so that a swap of rows shows too."""
    rows = weight.view(torch.int64).sum(1)
    return int((rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum())


@cache
def _has_blocked_matmul(dtype: torch.dtype) -> bool:
    """Found by trial: the operators are private to torch, and absent from some builds."""
    if compute_dtype(dtype, HOST) != torch.bfloat16:
        return False
    identity = torch.eye(32, dtype=dtype, device=HOST)
    try:
        return torch.equal(_linear(identity, _blocked(identity), None), identity)
    except (AttributeError, RuntimeError):
        return False


def _blocked(weight: Tensor) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1)


def _linear(hidden: Tensor, blocked: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden, blocked, bias, "none", [], "")  # type: ignore[no-any-return]
