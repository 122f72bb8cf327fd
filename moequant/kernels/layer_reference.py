"""What a decoder layer does between its matmuls, in plain torch. Each function has a kernel in `gpu/`.

Keys and values are [capacity, rows, key heads, size]: with positions first, a longer cache starts with the shorter.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear


class Norm(NamedTuple):
    """RMSNorm."""

    weight: Tensor
    eps: float
    offset: bool  # it multiplies by 1 + weight, and in FP32

    def __call__(self, hidden: Tensor) -> Tensor:
        wide = hidden.float()
        unit = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (unit * (1 + self.weight.float())).to(hidden.dtype) if self.offset else unit.to(hidden) * self.weight


def add_norm(hidden: Tensor, update: Tensor | None, multiplier: float, norm: Norm) -> tuple[Tensor, Tensor]:
    """The residual stream [..., H] after an update, and its norm."""
    total = hidden if update is None else hidden + update * multiplier
    return total, norm(total)


def place_heads(
    projected: Tensor, norms: tuple[Norm, Norm] | None, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor,
    start: Tensor,
) -> Tensor:  # fmt: skip
    """Norm and rotate queries and keys, and store keys and values from position `start` on.

    `projected` [rows, tokens, width] holds the queries, keys and values side by side. The two `norms`, of queries and
    of keys, span one head or all. `cos` and `sin` [rows, tokens, turned] apply to a head's first channels.
    Returns the queries [rows, tokens, heads, size].
    """
    (rows, tokens, width), (_, _, key_heads, size), turned = projected.shape, keys.shape, cos.shape[-1]

    def rotated(part: Tensor, norm: Norm | None) -> Tensor:
        heads = (norm(part.unflatten(-1, (-1, len(norm.weight)))) if norm else part).reshape(rows, tokens, -1, size)
        low, high, rest = heads.split((turned // 2, turned // 2, size - turned), -1)
        turn = heads[..., :turned] * cos[:, :, None] + torch.cat((-high, low), -1) * sin[:, :, None]
        return torch.cat((turn, rest), -1)

    query, key, value = projected.split((width - 2 * key_heads * size, key_heads * size, key_heads * size), -1)
    query_norm, key_norm = norms or (None, None)
    positions = start + torch.arange(tokens, device=start.device)
    keys.index_copy_(0, positions, rotated(key, key_norm).transpose(0, 1))
    values.index_copy_(0, positions, value.unflatten(-1, (key_heads, size)).transpose(0, 1))
    return rotated(query, query_norm)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, last: Tensor, scale: float) -> Tensor:
    """For one token's queries [rows, heads, size], over the `visible` [rows, capacity] positions up to `last`."""
    seen = visible & (torch.arange(len(keys), device=last.device) <= last)
    scores = torch.einsum("rkgd,prkd->rkgp", queries.float().unflatten(1, (keys.shape[2], -1)), keys.float()) * scale
    weights = scores.masked_fill(~seen[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("rkgp,prkd->rkgd", weights, values.float()).flatten(1, 2).to(queries.dtype)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., N] in the dtype of the weight [N, K], which is FP32 in a router."""
    return linear(x.to(weight.dtype), weight, bias)
