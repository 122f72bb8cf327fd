"""Causal attention over a prompt, for CPUs that multiply bf16 but have no AMX.

There torch's fused attention multiplies at the FP32 rate, and skips little of the masked half. Its batched matmul
does use the bf16 instructions.
"""

import torch
from torch import Tensor

from moequant.system.devices import compute_dtype, cpu_has

_BLOCK = 128  # queries at once
_LENGTHS = range(96, 4097)  # shorter prompts are all overhead, and the scores of longer ones leave the cache


def suits(query: Tensor) -> bool:
    if query.shape[2] not in _LENGTHS or query.requires_grad or cpu_has("amx_tile"):
        return False
    return compute_dtype(query.dtype, query.device) == torch.bfloat16


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """[B, T, heads, D], from query [B, heads, T, D] and from key and value [B, shared heads, T, D]."""
    batch, heads, length, _ = query.shape
    out = query.new_empty(batch, length, heads, value.shape[3])
    future = query.new_full((_BLOCK, _BLOCK), -torch.inf).triu(1)
    for row in range(batch):
        for start in range(0, length, _BLOCK):
            end = min(start + _BLOCK, length)
            size = end - start
            queries = query[row, :, start:end].reshape(key.shape[1], -1, key.shape[3])  # sharing heads are joined
            keys = key[row, :, :end].contiguous().mT
            # bf16 is too coarse for scores of 100 or more. So they are computed twice, the second time less each
            # row's largest: that is subtracted before rounding, and leaves the scores that matter near zero.
            scores = torch.bmm(queries, keys)
            by_head = scores.view(heads, size, end)
            by_head[..., start:] += future[:size, :size]
            torch.baddbmm(scores.amax(-1, keepdim=True), queries, keys, beta=-scale, alpha=scale, out=scores)
            by_head[..., start:] += future[:size, :size]
            answers = torch.bmm(scores.softmax(-1), value[row, :, :end].contiguous())
            out[row, start:end] = answers.view(heads, size, -1).transpose(0, 1)
    return out
