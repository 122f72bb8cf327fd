"""Random layers and inputs at the shapes of real models."""

from typing import NamedTuple

import torch

from moequant.algorithms.ldl import factor
from moequant.algorithms.scale_search import absmax_scales
from moequant.schemes.packing import PackedWeight


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int


SHAPES = {
    "Qwen3-30B-A3B": Shape(hidden=2048, inner=768, experts=128, top_k=8),
    "DeepSeek-V3 TP8": Shape(hidden=7168, inner=256, experts=256, top_k=8),
    "Mixtral-8x7B": Shape(hidden=4096, inner=14336, experts=8, top_k=2),
    "Granite-1B": Shape(hidden=1024, inner=512, experts=32, top_k=8),
}


def random_weight(*shape, bits=4, group_size=128, dtype=torch.bfloat16, device="cpu", signed=True):
    """Every code is as likely as any other, and the scales keep the outputs about as large as the inputs."""
    *leading, columns = shape
    words = torch.randint(256, (*leading, columns * bits // 8), dtype=torch.uint8, device=device).view(torch.int32)
    scales = torch.rand(*leading, columns // group_size, device=device) + 0.5
    if signed:
        scales *= 2 * torch.randint_like(scales, 2) - 1
    return PackedWeight.from_words(words, (scales * (12 / columns) ** 0.5 / 2**bits).to(dtype), bits)


def random_layer(shape, **options):
    """gate_up and down."""
    hidden, inner, experts, _ = shape
    return random_weight(experts, 2 * inner, hidden, **options), random_weight(experts, hidden, inner, **options)


def random_inputs(shape, tokens, skewed=False, dtype=torch.bfloat16, device="cpu"):
    """Hidden states, ids and weights. With `skewed` routing the nth expert is 1/n as popular as the first."""
    popularity = torch.arange(1.0, shape.experts + 1, device=device) ** (-1 if skewed else 0)
    ids = (popularity / torch.empty(tokens, shape.experts, device=device).exponential_()).topk(shape.top_k).indices
    weights = torch.randn(tokens, shape.top_k, device=device).softmax(-1)
    return torch.randn(tokens, shape.hidden, device=device).to(dtype), ids, weights


def random_rounding(experts, rows, columns, scheme, device):
    """A weight, scales of either sign, and the factor of inputs whose channels share a few directions."""
    weight = torch.randn(experts, rows, columns, device=device)
    scales = absmax_scales(weight, scheme)["scales"]
    shared = torch.randn(experts, columns, columns // 4, device=device) / columns**0.5
    hessian = shared @ shared.mT
    order = hessian.diagonal(dim1=1, dim2=2).argsort(descending=True)
    return weight, {"scales": scales * (2 * torch.randint_like(scales, 2) - 1)}, factor(hessian, order, 0.3)


def same_rows(actual, expected):
    """The share of rows that are equal. Summing in another order can tip a near tie, and the rest of its row."""
    return (actual == expected).all(-1).float().mean().item()


def worst_error(actual, expected):
    """The largest relative error of any token. Infinite if anything is not a number."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return errors.nan_to_num(torch.inf, torch.inf).max().item()
