"""Faster attention and unquantized matmuls for a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moequant.models.attention import use_cpu_attention
from moequant.runtime.specialize import specialize
from moequant.system.devices import compute_dtype

_NARROW_TOKENS = 4  # up to here, widening a weight costs more than it saves
_TILE_WEIGHTS, _TILE_ROWS = 1 << 18, 256  # widened at once: few enough for the cache, and enough for the matmul


def streamline(model: Any, part: nn.Module) -> None:
    """`part` is the model itself, or one of its layers."""
    use_cpu_attention(model, bf16_prefill=True)
    for module in part.modules():
        if type(module) is nn.Linear and compute_dtype(module.weight.dtype, model.device) != module.weight.dtype:
            specialize(module, WidenedLinear)


class WidenedLinear(nn.Module):
    """For 16-bit weights on a CPU that has no instructions for them. torch emulates those, at a quarter of
    FP32's speed, and takes seconds for a head that is given a slice of its input."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or not self.weight.numel():  # a shared expert may have no width
            return super().forward(hidden)  # type: ignore[no-any-return]
        weight, tokens = self.weight, hidden.reshape(-1, hidden.shape[-1])
        if len(tokens) == 1 and self.bias is None:
            out = torch.mv(weight, tokens[0])
        elif len(tokens) <= _NARROW_TOKENS:
            out = linear(tokens, weight, self.bias)
        else:
            wide, out = tokens.float(), tokens.new_empty(len(tokens), len(weight))
            step = max(_TILE_ROWS, _TILE_WEIGHTS // weight.shape[1])
            for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
                out[:, rows] = linear(
                    wide, weight[rows].float(), None if self.bias is None else self.bias[rows].float()
                )
        return out.view(*hidden.shape[:-1], len(weight))
