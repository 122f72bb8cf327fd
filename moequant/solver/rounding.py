"""Rounding a stack of matrices by the method that a recipe names."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.algorithms.gptq import gptq_round
from moequant.algorithms.ldl import LdlFactor, factor
from moequant.algorithms.scale_search import absmax_scales, round_to_nearest, search_group_scales
from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.recipe import Recipe
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Params, Scheme
from moequant.system.devices import download
from moequant.system.ranks import Ranks

_MEASURED_ROWS = 64


@dataclass(frozen=True)
class Inputs:
    """What is known of the inputs of E matrices. Without data, that is nothing."""

    hessian: Tensor | None = None  # [E, K, K], undamped, for the channels as the source has them
    factor: LdlFactor | None = None  # with GPTQ
    scales: Tensor | None = None  # [E or 1, K]: each channel is now divided by this
    channels: Tensor | None = None  # [E, K]: and before that they were put in this order

    @classmethod
    def of(cls, hessian: Tensor, tokens: Tensor | int, hidden_size: int, recipe: Recipe) -> "Inputs":
        """From a Hessian [E, K, K] that was estimated on tokens [E]."""
        if not (gptq := recipe.stages.gptq):
            return cls(hessian)
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        order = (-diagonal if gptq.act_order else torch.zeros_like(diagonal)).argsort(dim=1, stable=True)
        # Fewer tokens, more damping: error must not be pushed into channels that only seem unused.
        return cls(hessian, factor(hessian, order, gptq.damping + gptq.shrinkage * hidden_size / tokens))

    @property
    def importance(self) -> Tensor | None:
        """[E, K]: the cost of a unit of squared rounding error in each channel."""
        if self.factor:
            return self.factor.importance
        if self.hessian is None:
            return None
        energy = self.hessian.diagonal(dim1=1, dim2=2)
        energy = energy + 0.01 * energy.mean(1, keepdim=True) + 1e-30
        energy = energy if self.channels is None else energy.gather(1, self.channels)
        return energy if self.scales is None else energy / self.scales.square()

    def moved(self, channels: Tensor) -> "Inputs":
        return Inputs(self.hessian, self.factor and self.factor.moved(channels), None, channels)

    def scaled(self, scales: Tensor) -> "Inputs":
        return Inputs(self.hessian, self.factor and self.factor.scaled(scales), scales, self.channels)

    def energy(self, rows: Tensor) -> Tensor:
        """[E]: the mean squared output of rows [E, n, K], or with no data their sum of squares."""
        if self.scales is not None:
            rows = rows / self.scales[:, None]
        if self.hessian is None:
            return rows.square().sum((1, 2))
        if self.channels is not None:
            rows = rows.gather(2, self.channels.argsort(1)[:, None].expand_as(rows))
        return ((rows @ self.hessian) * rows).sum((1, 2)).clamp(min=0)


def round_weight(
    weight: Tensor, inputs: Inputs, outputs: TwoSidedRounding | None, scheme: Scheme, recipe: Recipe
) -> tuple[PackedWeight, Tensor]:
    """weight [E, N, K] in fp32, packed, and the relative error [E] of an even sample of its outputs."""
    importance = inputs.importance

    def round_rows(rows: Tensor) -> tuple[Tensor, Params]:
        if recipe.scales == "absmax":
            params = absmax_scales(rows, scheme)
        else:
            params = search_group_scales(rows, importance, scheme, scheme.clip_ratios(has_data=importance is not None))
        if inputs.factor:
            return gptq_round(rows, params, inputs.factor, scheme), params
        return round_to_nearest(rows, params, scheme), params

    levels, params = outputs.round(weight, scheme, round_rows) if outputs else round_rows(weight)
    packed = PackedWeight.from_levels(scheme, levels, params)
    sample = slice(None), slice(None, None, -(-weight.shape[1] // _MEASURED_ROWS))
    lost = inputs.energy(scheme.dequantize(levels[sample], packed[sample].params) - weight[sample])
    return packed.map(download), (lost / inputs.energy(weight[sample]).clamp(min=1e-30)).sqrt()


def join_over_ranks(parts: list[PackedWeight], ranks: Ranks) -> PackedWeight:
    """The parts of all ranks, along the first axis. `parts` is emptied, so that it is not held twice for long."""
    # A rank may have no parts, so it learns from the others what there is to join.
    scheme, names = next(itertools.chain(*ranks.gather([(part.scheme, list(part.params)) for part in parts[:1]])))
    words = ranks.concat([part.words for part in parts])
    params = {name: ranks.concat([part.params[name] for part in parts]) for name in names}
    parts.clear()
    return PackedWeight(scheme, words, params)
