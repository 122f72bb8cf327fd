"""Calibrating each layer on what the finished layers before it give, and refitting it towards its source.

Two residual streams run side by side: the source's, and that of the model as it is written. Their difference after a
layer is all the error so far, from rounding and from pruning. The output projections then take up the part of it that
their inputs predict, one after another.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.hessian import HessianAccumulator, outer_sum
from moequant.algorithms.pruning import expert_scores, survivors
from moequant.algorithms.ridge import ridge_change
from moequant.calibration.routed import Routed, add, take
from moequant.calibration.statistics import LayerStatistics, Observer, stream_norms
from moequant.calibration.stream import CalibrationStream
from moequant.checkpoint.reader import Weight
from moequant.models.pruned import cut, routing_groups
from moequant.models.streamed import Layer, batches
from moequant.models.wiring import ExpertMLP, Site
from moequant.system.devices import batch_tokens

_ATTENTION_OUTPUTS = ("o_proj", "out_proj")


class RefittingStream(CalibrationStream):
    _STATES = ("hidden", "source")

    @torch.no_grad()
    def observe(self, index: int, weights: dict[str, Tensor], sites: list[Site]) -> LayerStatistics:
        """Also prunes and refits `weights`, in place. The stream moves on only in `settle`."""
        architecture, source = self._model.architecture, self._states["source"]
        sizes = self._norms(source)
        report = self._advance_source(index, weights)
        sizes = torch.maximum(sizes, self._norms(source))

        layer, trial = self._model.layer(index, weights), self._allocate_routed(*source.shape).copy_(self.hidden)
        o_proj = next(name for name in architecture.dense_shapes(index) if name.endswith(_ATTENTION_OUTPUTS))
        attended = self._record_inputs(layer, o_proj, len(sizes))
        statistics = self._observer.observe(layer, trial, sites)
        statistics.pruning = report
        if refit := self._stages.refit:
            sizes = torch.maximum(sizes, self._norms(trial))
            # A sink's error is as outsized as its norm, and would be all that is fitted.
            middle = self._ranks.concat([sizes]).median()
            token_weights = (middle / sizes.clamp(min=middle)).square().nan_to_num(1)
            for rows in batches(trial, layer.device):
                trial[rows].neg_().add_(source[rows].to(trial.device))
            errors = trial.flatten(0, 1)  # [T, H]
            step, tokens = 2 * batch_tokens(layer.device), torch.arange(len(errors), device=layer.device)
            features = list(zip(tokens.split(step), attended.split(step), strict=True))
            self._refit(weights[f"{o_proj}.weight"], features, errors, token_weights, refit.shrinkage)
            if statistics.experts and (experts := architecture.specs[index].experts):
                own = statistics.experts.routed.within(self._ranks.spans(len(errors))[self._ranks.rank])
                for expert, gate_up in enumerate(layer.module.get_parameter(architecture.gate_up)):
                    neurons = _weighted_neurons(experts, own, expert, gate_up)
                    self._refit(weights[architecture.down][expert], neurons, errors, token_weights, refit.shrinkage)
        return statistics

    def settle(self, index: int, solved: Mapping[str, Weight]) -> None:
        self._model.layer(index, solved).advance(self.hidden)
        self._save(index + 1)

    def _advance_source(self, index: int, weights: dict[str, Tensor]) -> dict[str, Any] | None:
        """If the layer is to lose experts, they are scored on the way and cut from `weights`. Returns which stay."""
        whole, architecture, source = self._unpruned.architecture, self._model.architecture, self._states["source"]
        layer = self._unpruned.layer(index, weights)
        if not (prune := self._stages.prune) or index not in whole.moe_layers:
            layer.advance(source)
            return None
        scout = Observer(
            whole, self._allocate_routed, False, False, self._ranks, neuron_hessians=False, output_norms=True
        )
        staged = source.to(self._placement.routed)
        seen, sizes = scout.observe(layer, staged, []).experts, self._ranks.concat([self._norms(staged)])
        source.copy_(staged)
        assert seen and seen.output_norms is not None
        scores = expert_scores(seen.routed.ids, seen.output_norms.cpu(), sizes.cpu(), whole.num_experts, prune.score)
        count, groups, protected = architecture.num_experts, routing_groups(whole), seen.super_experts
        kept = self._ranks.from_first(lambda: survivors(scores, count, groups, protected))
        weights |= cut(whole, weights, kept)
        return {"kept": kept, "scores": [float(f"{score:.3g}") for score in (scores / scores.sum()).tolist()]}

    def _record_inputs(self, layer: Layer, name: str, tokens: int) -> Tensor:
        """[T, K], which fills as the layer is run."""
        rows, filled = self._allocate_stream(tokens, layer.module.get_parameter(f"{name}.weight").shape[1]), 0

        def record(batch: Tensor) -> None:
            nonlocal filled
            rows[filled : filled + len(batch)] = batch
            filled += len(batch)

        layer.record_inputs(name, record)
        return rows

    def _refit(
        self,
        weight: Tensor,
        features: Sequence[tuple[Tensor, Tensor]],
        errors: Tensor,
        token_weights: Tensor,
        shrinkage: float,
    ) -> None:
        """Change weight [N, K], and lessen errors [T, N] by what that adds. `features` are tokens and inputs [n, K]."""
        device = token_weights.device
        accumulator, cross = HessianAccumulator(1, weight.shape[1], device), torch.zeros(weight.shape, device=device)
        for tokens, inputs in features:
            accumulator.add(0, inputs := inputs.to(device), token_weights[tokens])
            cross += outer_sum(take(errors, tokens), inputs, token_weights[tokens])
        self._ranks.sum_(*accumulator.sums, cross)
        old, seen = weight.to(device, torch.float32, copy=True), accumulator.sums[1][0]
        count = seen.clamp(min=1)  # it stays on the device: reading it would wait for a GPU once an expert
        change = ridge_change(old, accumulator.mean()[0], cross / count, count, shrinkage).where(seen >= 1, 0)
        weight.copy_(old + change)
        change = change.to(errors.dtype)
        for tokens, inputs in features:
            add(errors, tokens, -(inputs.to(device) @ change.T))

    def _norms(self, hidden: Tensor) -> Tensor:
        """[T]."""
        return stream_norms(hidden, self._model.device).flatten()


def _weighted_neurons(experts: ExpertMLP, routed: Routed, expert: int, gate_up: Tensor) -> list[tuple[Tensor, Tensor]]:
    """An expert's tokens, and what its down projection multiplies: the neurons times the routing weight."""
    gates = routed.gates.flatten().to(gate_up.dtype)
    return [
        (tokens, experts.neurons(take(routed.inputs, tokens), gate_up).mul_(gates[slots, None]))
        for slots, tokens in routed.pieces(expert)
    ]
