"""Rounding a stack of matrices by the method that a recipe names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.algorithms.gptq import gptq_round
from moequant.algorithms.ldl import LdlFactor, factor
from moequant.algorithms.scale_search import absmax_scales, expand, round_to_nearest, search_group_scales
from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.recipe import Recipe
from moequant.schemes.integer import Grid
from moequant.schemes.packing import PackedWeight
from moequant.system.devices import download
from moequant.system.ranks import Ranks

# Past these, a search of 32 reaches gained 1%. At 8 bits clipping never pays.
CLIP_RATIOS = {4: (0.96, 1.01, 1.06, 1.11, 1.17, 1.24), 8: (1.0, 0.99)}
# Without data nothing tells which peaks matter, and clipping them costs more than the finer steps gain.
_DATA_FREE_CLIP_RATIOS = (0.94, 0.97, 1.0)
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
    weight: Tensor, inputs: Inputs, outputs: TwoSidedRounding | None, grid: Grid, recipe: Recipe
) -> tuple[PackedWeight, Tensor]:
    """weight [E, N, K] in fp32, packed, and the relative error [E] of an even sample of its outputs."""
    importance = inputs.importance

    def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        if recipe.scales == "absmax":
            scales = absmax_scales(rows, grid)
        else:
            clip_ratios = _DATA_FREE_CLIP_RATIOS if importance is None and grid.bits == 4 else CLIP_RATIOS[grid.bits]
            scales = search_group_scales(rows, importance, grid, clip_ratios)
        if inputs.factor:
            return gptq_round(rows, scales, inputs.factor, grid), scales
        return round_to_nearest(rows, scales, grid), scales

    codes, scales = outputs.round(weight, round_rows) if outputs else round_rows(weight)
    sample = slice(None), slice(None, None, -(-weight.shape[1] // _MEASURED_ROWS))
    lost = inputs.energy(expand(codes[sample], scales[sample]) - weight[sample])
    error = (lost / inputs.energy(weight[sample]).clamp(min=1e-30)).sqrt()
    packed = PackedWeight.from_codes(codes, scales.to(grid.scale_dtype), grid.bits)
    return PackedWeight(download(packed.words), download(packed.scales), grid.bits), error


def join_over_ranks(parts: list[PackedWeight], bits: int, ranks: Ranks) -> PackedWeight:
    """The parts of all ranks, along the first axis. `parts` is emptied, so that it is not held twice for long."""
    words, scales = ranks.concat([part.words for part in parts]), ranks.concat([part.scales for part in parts])
    parts.clear()
    return PackedWeight(words, scales, bits)
