"""`routing.route` in one launch, with a warp for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu.launching import wait_for_inputs
from moequant.kernels.gpu.norm import exact_options
from moequant.kernels.routing import Routing


def route(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    routing.check(experts)
    groups, kept = (routing.groups, routing.groups_kept) if routing.drops_groups else (1, 1)
    ids = logits.new_empty(tokens, routing.top_k, dtype=torch.int64)
    weights = torch.empty_like(ids, dtype=torch.float32)
    padded = map(triton.next_power_of_2, (groups, experts // groups))
    with torch.cuda.device_of(logits):
        _route[(tokens,)](
            logits.contiguous(), None if bias is None else bias.contiguous(), ids, weights, float(routing.scale),
            routing.top_k, routing.scoring == "sigmoid", routing.renormalize,
            groups, kept, routing.group_score == "top2", experts // groups,
            *padded, num_warps=1, **exact_options(logits.device),
        )  # fmt: skip
    return ids, weights


@triton.jit
def _route(  # type: ignore[no-untyped-def]
    logits, bias, ids, weights, scale,
    TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, TOP2: tl.constexpr, MEMBERS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, PADDED_MEMBERS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_MEMBERS)[None, :]
    expert, eligible = group * MEMBERS + member, (group < GROUPS) & (member < MEMBERS)
    wait_for_inputs(OVERLAP)
    x = tl.load(logits + token * (GROUPS * MEMBERS) + expert, eligible, 0.0).to(tl.float32)
    x = tl.where(eligible, x, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merit = scores if bias is None else scores + tl.load(bias + expert, eligible, 0.0).to(tl.float32)

    if KEPT < GROUPS:
        group_merit, best = _best(merit, member, eligible, 1)
        if TOP2:
            second, _ = _best(merit, member, eligible & (member != best), 1)
            group_merit += second
        dropped = group < GROUPS
        for _round in tl.static_range(KEPT):
            _, best_group = _best(group_merit, group, dropped, 0)
            dropped &= group != best_group
        eligible &= ~dropped

    SIZE: tl.constexpr = PADDED_GROUPS * PADDED_MEMBERS
    # Integers in the order of the merits: a warp finds the largest in one instruction, where floats take five turns.
    bits = tl.where(merit == merit, tl.where(merit == 0, 0.0, merit), float("inf")).to(tl.int32, bitcast=True)
    LOWEST: tl.constexpr = -(2**31) + 1
    keys = tl.where(eligible, bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST).reshape(SIZE)
    expert, scores, ranks = expert.reshape(SIZE), scores.reshape(SIZE), tl.full([SIZE], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = keys == tl.max(keys)
        wins = is_best & (expert == tl.min(tl.where(is_best, expert, 2**30)))
        ranks, keys = tl.where(wins, rank, ranks), tl.where(wins, LOWEST, keys)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks < TOP_K, scores, 0.0)) + 1e-20
    tl.store(ids + token * TOP_K + ranks, expert, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, scores * scale, ranks < TOP_K)


@triton.jit
def _best(values, index, eligible, AXIS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The largest eligible value and its lowest index. NaN counts as largest, as in torch, so there always is one."""
    values = tl.where(eligible, tl.where(values == values, values, float("inf")), -float("inf"))
    best = tl.max(values, AXIS, keep_dims=True)
    return best, tl.min(tl.where(eligible & (values == best), index, 2**30), AXIS, keep_dims=True)
