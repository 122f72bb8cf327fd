"""`layer_reference.place_heads` in one launch, and `layer_reference.attend` in two.

One token has too few heads to fill a card, so its keys are shared out among programs. Each makes a softmax of its own
share, and the second launch merges them in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs
from moequant.kernels.gpu.norm import exact_options, rounded, weighted
from moequant.kernels.layer_reference import Norm

_KEYS = 64  # in each turn of a program's loop
_MOST_SHARES = 32


def place_heads(
    projected: Tensor, norms: tuple[Norm, Norm] | None, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor,
    start: Tensor,
) -> Tensor:  # fmt: skip
    (rows, tokens, width), (_, _, key_heads, size) = projected.shape, keys.shape
    heads = width // size - 2 * key_heads
    queries = projected.new_empty(rows, tokens, heads, size)
    query_norm, key_norm = norms or (None, None)
    _place_heads[rows * tokens, key_heads](
        projected.contiguous(), cos.contiguous(), sin.contiguous(), queries, keys, values, start, rows, tokens,
        query_norm and query_norm.weight, key_norm and key_norm.weight, query_norm.eps if query_norm else 0.0,
        bool(query_norm and query_norm.offset), bool(query_norm and len(query_norm.weight) > size),
        heads // key_heads, key_heads, size, cos.shape[-1],
        *map(triton.next_power_of_2, (heads // key_heads, key_heads, size)), **exact_options(projected.device),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["rows", "tokens"])
def _place_heads(  # type: ignore[no-untyped-def]
    projected, cos, sin, queries, keys, values, start, rows, tokens, query_gain, key_gain, eps,
    OFFSET: tl.constexpr, ACROSS_HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_KEY_HEADS: tl.constexpr, PADDED_SIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one token's key head, with its value and the GROUP queries that read it."""
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    HEADS: tl.constexpr = GROUP * KEY_HEADS
    channel, member = tl.arange(0, PADDED_SIZE)[None, :], tl.arange(0, PADDED_GROUP)[:, None]
    source = projected + token * ((HEADS + 2 * KEY_HEADS) * SIZE)
    wait_for_inputs(OVERLAP)
    slot = (tl.load(start) + token % tokens) * rows + token // tokens
    cosine = tl.load(cos + token * TURNED + channel, channel < TURNED, 1.0).to(tl.float32)
    sine = tl.load(sin + token * TURNED + channel, channel < TURNED, 0.0).to(tl.float32)
    value = tl.load(source + (HEADS + KEY_HEADS + key_head) * SIZE + channel, channel < SIZE)
    head, one_head = key_head * GROUP + member, key_head + tl.zeros([1, 1], tl.int32)
    query = _turned(
        source, head, member < GROUP, query_gain, eps, cosine, sine,
        OFFSET, ACROSS_HEADS, HEADS, PADDED_GROUP * PADDED_KEY_HEADS, SIZE, TURNED,
    )  # fmt: skip
    key = _turned(
        source + HEADS * SIZE, one_head, one_head >= 0, key_gain, eps, cosine, sine,
        OFFSET, ACROSS_HEADS, KEY_HEADS, PADDED_KEY_HEADS, SIZE, TURNED,
    )  # fmt: skip
    tl.store(queries + (token * HEADS + head) * SIZE + channel, query, (member < GROUP) & (channel < SIZE))
    tl.store(keys + (slot * KEY_HEADS + key_head) * SIZE + channel, key, channel < SIZE)
    tl.store(values + (slot * KEY_HEADS + key_head) * SIZE + channel, value, channel < SIZE)


@triton.jit
def _turned(  # type: ignore[no-untyped-def]
    source, head, exists, gain, eps, cosine, sine, OFFSET: tl.constexpr, ACROSS_HEADS: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """The heads `head` [n, 1] of source [HEADS, SIZE], normed and rotated."""
    dtype = source.dtype.element_ty
    channel = tl.arange(0, cosine.shape[1])[None, :]
    partner = tl.where(channel < TURNED // 2, channel + TURNED // 2, channel - TURNED // 2)
    inside = exists & (channel < SIZE)
    x = tl.load(source + head * SIZE + channel, inside, 0.0).to(tl.float32)
    y = tl.load(source + head * SIZE + partner, inside, 0.0).to(tl.float32)
    if gain is not None:
        if ACROSS_HEADS:
            every = tl.arange(0, PADDED_HEADS * cosine.shape[1])
            whole = tl.load(source + every, every < HEADS * SIZE, 0.0).to(tl.float32)
            scale = tl.rsqrt(tl.sum(whole * whole) / (HEADS * SIZE) + eps)
        else:
            scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        gains = gain + head * (SIZE if ACROSS_HEADS else 0)
        x = weighted(x * scale, tl.load(gains + channel, inside, 0.0).to(tl.float32), OFFSET, dtype)
        y = weighted(y * scale, tl.load(gains + partner, inside, 0.0).to(tl.float32), OFFSET, dtype)
    return rounded(x * cosine, dtype) + rounded(tl.where(channel < TURNED // 2, -y, y) * sine, dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, last: Tensor, scale: float) -> Tensor:
    (rows, heads, size), (capacity, _, key_heads, _) = queries.shape, keys.shape
    gpu = tiles.describe(queries.device)
    programs, overlap = 2 * gpu.multiprocessors, overlap_options(gpu)
    shares = min(_MOST_SHARES, triton.cdiv(capacity, _KEYS), triton.cdiv(programs, rows * key_heads))
    sums = queries.new_empty(rows * heads, shares, size, dtype=torch.float32)
    log_totals = queries.new_empty(rows * heads, shares, dtype=torch.float32)
    out, padded = torch.empty_like(queries), max(16, triton.next_power_of_2(size))
    _attend_share[rows * key_heads, shares](
        queries, keys, values, visible.contiguous(), last, sums, log_totals, scale, visible.shape[1],
        heads // key_heads, key_heads, size, max(16, triton.next_power_of_2(heads // key_heads)), padded, _KEYS,
        num_stages=2, **overlap,
    )  # fmt: skip
    _merge_shares[(rows * heads,)](sums, log_totals, out, shares, size, padded, _MOST_SHARES, **overlap)
    return out


@triton.jit(do_not_specialize=["visible_stride"])
def _attend_share(  # type: ignore[no-untyped-def]
    queries, keys, values, visible, last, sums, log_totals, scale, visible_stride,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_SIZE: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    key_head, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)  # key_head counts on through rows
    member, channel = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE)[None, :]
    head, inside = key_head * GROUP + member, (member < GROUP)[:, None] & (channel < SIZE)
    wait_for_inputs(OVERLAP)
    query = tl.load(queries + head[:, None] * SIZE + channel, inside, 0.0)
    length = tl.load(last).to(tl.int32) + 1
    peak = tl.full([PADDED_GROUP], -1e30, tl.float32)  # finite, so that a share with no visible key weighs nothing
    total, mixed = tl.zeros([PADDED_GROUP], tl.float32), tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32)
    for first in range(share * KEYS, length, shares * KEYS):
        position = first + tl.arange(0, KEYS)
        place = (position.to(tl.int64) * tl.num_programs(0) + key_head)[:, None] * SIZE + channel
        filled = (position < length)[:, None] & (channel < SIZE)
        key, value = tl.load(keys + place, filled, 0.0), tl.load(values + place, filled, 0.0)
        seen = tl.load(visible + key_head // KEY_HEADS * visible_stride + position, position < length, 0) != 0
        scores = tl.where(seen[None, :], tl.dot(query, key.T, input_precision="ieee") * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total, peak = total * fading + tl.sum(weights, 1), higher
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fading[:, None], input_precision="ieee")
    total = tl.maximum(total, 1.0)  # which it is already, if any key was visible
    tl.store(sums + (head * shares + share)[:, None] * SIZE + channel, mixed / total[:, None], inside)
    tl.store(log_totals + head * shares + share, peak + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=["shares"])
def _merge_shares(  # type: ignore[no-untyped-def]
    sums, log_totals, out, shares, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MOST_SHARES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    head, share, channel = tl.program_id(0), tl.arange(0, MOST_SHARES), tl.arange(0, PADDED_SIZE)
    wait_for_inputs(OVERLAP)
    logs = tl.load(log_totals + head * shares + share, share < shares, -float("inf"))
    inside = (share < shares)[:, None] & (channel < SIZE)[None, :]
    parts = tl.load(sums + (head * shares + share)[:, None] * SIZE + channel[None, :], inside, 0.0)
    weights = tl.exp(logs - tl.max(logs))
    tl.store(out + head * SIZE + channel, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), channel < SIZE)
