"""Moving a scale from one side of an activation to the other, which leaves the layer's function as it was."""

import torch
from torch import Tensor

from moequant.algorithms.awq import search_channel_scales
from moequant.models.architecture import Architecture
from moequant.models.wiring import Site
from moequant.recipe import Awq


def search_awq_scales(
    squares: Tensor, importance: Tensor | None, group_size: int, awq: Awq, ties: Tensor | None = None
) -> tuple[Tensor, list[tuple[float, float]]]:
    """Scales [E, K], and the exponents that each expert chose. The first candidate is no scaling."""
    assert importance is not None  # a recipe with AWQ always has data
    exponents = [
        (awq.activation_exponent * a / awq.activation_steps, awq.weight_exponent * b / awq.weight_steps)
        for a in range(awq.activation_steps + 1)
        for b in range(awq.weight_steps + 1)
    ]
    exponents = list(dict.fromkeys(exponents))
    scales, best = search_channel_scales(squares, importance, group_size, exponents, ties)
    return scales, [exponents[index] for index in best.tolist()]


def fold(architecture: Architecture, index: int, weights: dict[str, Tensor], site: Site, scales: Tensor) -> Tensor:
    """Divide a site's channels by about `scales` [K], and multiply every matrix that reads them, in `weights`.

    Returns the scales as they came out, for the routed experts to take up. They differ from those asked for where a
    norm's weight had to be rounded, and are 1 where a tensor would have overflowed.
    """
    rows, scales = architecture.prev_op_rows(index, site), scales.cpu()
    prev_op, bias = f"{site.prev_op}.weight", f"{site.prev_op}.bias"
    linears = [f"{module}.weight" for module in site.linears + site.unquantized]
    for name in linears:
        fits = (weights[name].abs().amax(0).float() * scales * 1.01).to(weights[name].dtype).isfinite()
        scales = torch.where(fits, scales, 1)
    divisors = torch.empty(len(weights[prev_op])).scatter_reduce_(0, rows, scales, "amin", include_self=False)

    if weights[prev_op].ndim == 1:
        offset = architecture.family.norm_offset
        gain = weights[prev_op].float() + offset
        stored = (gain / divisors - offset).to(weights[prev_op].dtype)
        exact = gain / (stored.float() + offset)
        usable = (exact / divisors - 1).abs() < 0.01  # false for overflow, underflow and a gain of zero
        weights[prev_op], divisors = torch.where(usable, stored, weights[prev_op]), torch.where(usable, exact, 1)
    else:
        weights[prev_op] = weights[prev_op].float() / divisors[:, None]  # it is quantized next, so it may stay wide
    if bias in weights:
        weights[bias] = (weights[bias].float() / divisors).to(weights[bias].dtype)
    for module in site.linears:
        weights[f"{module}.weight"] = weights[f"{module}.weight"].float() * divisors[rows]
    for name in linears[len(site.linears) :]:
        weights[name] = (weights[name].float() * divisors[rows]).to(weights[name].dtype)
    return divisors[rows]
