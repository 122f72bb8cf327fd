"""What makes `generate` faster on a CPU, and holds only while it runs."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moequant.runtime.specialize import specialize
from moequant.system.devices import compute_dtype

# By head: a checksum of its weight, and the copy. Not kept in the module, since oneDNN's tensors cannot be copied.
_copies: weakref.WeakKeyDictionary[nn.Module, tuple[int, Tensor]] = weakref.WeakKeyDictionary()


class BlockedHead(nn.Linear):
    """The unquantized head is a fifth of a small model's decoding step. oneDNN reads a copy in its own layout at the
    speed of memory, which is twice as fast as torch reads the plain matrix."""

    is_generating = False

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.is_generating:
            return super().forward(hidden)
        logits: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, _copies[self][1], self.bias, "none", [], "")
        return logits


@contextlib.contextmanager
def generating(model: Any) -> Iterator[None]:
    head = model.lm_head
    if type(head) is nn.Linear and _has_blocked_matmul(head.weight):
        specialize(head, BlockedHead)
    if isinstance(head, BlockedHead):
        # People edit embeddings through `.data`, which leaves no trace but in the values.
        checksum = _checksum(head.weight)
        if head not in _copies or _copies[head][0] != checksum:
            _copies[head] = checksum, torch.ops.mkldnn._reorder_linear_weight(head.weight.detach(), 1)
        head.is_generating = True
    try:
        # Skips autograd's records of views, as inference mode would, but leaves the results ordinary tensors.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        head.is_generating = False


def _checksum(weight: Tensor) -> int:
    """Of the bits of each row, weighted by its place, so that a swap of rows shows too."""
    rows = weight.view(torch.int64).sum(1)
    return int((rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum())


def _has_blocked_matmul(weight: Tensor) -> bool:
    is_native = compute_dtype(weight.dtype, weight.device) == torch.bfloat16
    return is_native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
