"""Moving a scale from one side of an activation to the other, which leaves the layer's function as it was."""

import torch
from torch import Tensor

from moequant.algorithms.awq import search_channel_scales
from moequant.models.architecture import Architecture
from moequant.models.families import Site
from moequant.recipe import Awq


def search_scales(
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
    rows, scales = architecture.maker_rows(index, site), scales.cpu()
    maker, bias = f"{site.maker}.weight", f"{site.maker}.bias"
    readers = [f"{module}.weight" for module in site.readers + site.bystanders]
    for name in readers:
        fits = (weights[name].abs().amax(0).float() * scales * 1.01).to(weights[name].dtype).isfinite()
        scales = torch.where(fits, scales, 1)
    divisors = torch.empty(len(weights[maker])).scatter_reduce_(0, rows, scales, "amin", include_self=False)

    if weights[maker].ndim == 1:
        offset = architecture.family.norm_offset
        gain = weights[maker].float() + offset
        stored = (gain / divisors - offset).to(weights[maker].dtype)
        exact = gain / (stored.float() + offset)
        usable = (exact / divisors - 1).abs() < 0.01  # false for overflow, underflow and a gain of zero
        weights[maker], divisors = torch.where(usable, stored, weights[maker]), torch.where(usable, exact, 1)
    else:
        weights[maker] = weights[maker].float() / divisors[:, None]  # it is quantized next, so it may stay wide
    if bias in weights:
        weights[bias] = (weights[bias].float() / divisors).to(weights[bias].dtype)
    for module in site.readers:
        weights[f"{module}.weight"] = weights[f"{module}.weight"].float() * divisors[rows]
    for name in readers[len(site.readers) :]:
        weights[name] = (weights[name].float() * divisors[rows]).to(weights[name].dtype)
    return divisors[rows]
