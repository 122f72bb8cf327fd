"""Running a sample of a layer's input again, to see what rounding its first matrices did to the inputs of its last."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.algorithms.hessian import HessianAccumulator, outer_sum
from moequant.calibration.routed import held_back
from moequant.calibration.statistics import energy_cap
from moequant.checkpoint.reader import Weight
from moequant.models.streamed import StreamedModel, batches
from moequant.system.ranks import Ranks

REPLAYED_TOKENS = 16  # times the hidden size


@dataclass(frozen=True)
class Drift:
    """Of a matrix's inputs, from x to x̂."""

    hessian: Tensor  # [K, K]: the mean of x̂ x̂ᵀ
    cross: Tensor  # [K, K]: the mean of (x - x̂) x̂ᵀ
    tokens: float


@dataclass(frozen=True)
class Replay:
    model: StreamedModel
    index: int
    hidden: Tensor  # [rows, length, H]: this rank's share of the sample
    ranks: Ranks

    @torch.no_grad()
    def drifts(
        self, exact: Mapping[str, Weight], rounded: Mapping[str, Weight], modules: Sequence[str]
    ) -> dict[str, Drift]:
        """For each of `modules`, between two sets of the layer's weights. All ranks get that of all rows."""
        before, after, drifts = self._inputs(exact, modules), self._inputs(rounded, modules), {}
        for name in modules:
            width, device = exact[f"{name}.weight"].shape[1], self.model.device
            accumulator = HessianAccumulator(1, width, device, precise=True)
            cross = torch.zeros(width, width, device=device)
            for wanted, actual in zip(before[name], after[name], strict=True):
                wanted, actual = wanted.to(device), actual.to(device)
                accumulator.add(0, actual, weights := energy_cap(actual))
                cross += outer_sum(wanted - actual, actual, weights)
            self.ranks.sum_(*accumulator.sums, cross)
            tokens = max(accumulator.sums[1].item(), 1)
            drifts[name] = Drift(accumulator.mean()[0], cross / tokens, tokens)
        return drifts

    def _inputs(self, weights: Mapping[str, Weight], modules: Sequence[str]) -> dict[str, list[Tensor]]:
        """By module, pieces [n, K] on the host. The routed experts come after all of them, and are not even loaded."""
        architecture, seen = self.model.architecture, {name: list[Tensor]() for name in modules}
        stacks = architecture.gate_up, architecture.down
        layer = self.model.layer(self.index, {name: each for name, each in weights.items() if name not in stacks})
        for name, pieces in seen.items():
            layer.record_inputs(name, lambda rows, pieces=pieces: pieces.append(rows.cpu()))  # type: ignore[misc]
        experts = dict(layer.module.named_modules()).get(architecture.experts)
        with held_back(experts, lambda *_: None) if experts else nullcontext():
            for rows in batches(self.hidden, layer.device):
                layer(self.hidden[rows])
        return seen
