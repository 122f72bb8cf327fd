"""Running the calibration tokens through one layer, and gathering what the solver needs to know of its inputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.hessian import HessianAccumulator
from moequant.calibration.routed import Routed, add, held_back, take
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.streamed import Layer, batches
from moequant.models.wiring import ExpertMLP, Site
from moequant.system.ranks import ALONE, Ranks

_SINK_NORM = 20  # times the median residual norm; real sinks reach hundreds or thousands
_SINK_WEIGHT = 128  # every later token reads a sink's keys and values, so an error there is made many times over
_ENERGY_CAP = 100  # times the median token's; one token of a super expert can otherwise outweigh all the rest
_POOLED_TOKENS_PER_CHANNEL = 8
SUPER_PEAK = 50  # times the median expert's largest activation


@dataclass
class ExpertStatistics:
    routed: Routed
    weights: Tensor  # [T * k]: how much each slot counts
    neurons: HessianAccumulator | None  # of down's inputs, if they were asked for
    peaks: Tensor  # [E, I]: the largest magnitude of each neuron
    precise: bool
    output_norms: Tensor | None = None  # [T, k], times the routing weight, if they were asked for

    @property
    def super_experts(self) -> list[int]:
        """Those that make the massive activations of attention sinks."""
        peaks = self.peaks.amax(1)
        return (peaks > SUPER_PEAK * peaks[self.routed.counts > 0].median()).nonzero()[:, 0].tolist()

    def neuron_hessians(self, experts: slice) -> Tensor:
        """[experts, I, I]."""
        assert self.neurons
        return self.neurons.mean(experts)

    def input_hessians(self, experts: slice) -> Tensor:
        """[experts, H, H], computed now: those of all experts at once could outweigh the layer."""
        chosen = range(self.routed.num_experts)[experts]
        accumulator = HessianAccumulator(len(chosen), self.routed.inputs.shape[1], self.weights.device, self.precise)
        for number, expert in enumerate(chosen):
            for slots, tokens in self.routed.pieces(expert):
                accumulator.add(number, take(self.routed.inputs, tokens), self.weights[slots])
        return accumulator.mean()

    def pooled_hessian(self) -> Tensor:
        """[1, H, H], of an even sample of the layer's tokens wherever they went."""
        count, size = self.routed.inputs.shape
        device = self.weights.device
        stride = count // (_POOLED_TOKENS_PER_CHANNEL * size) | 1  # odd, so that it meets every position
        accumulator = HessianAccumulator(1, size, device, precise=True)
        for tokens in torch.arange(0, count, stride, device=device).split(4096):
            accumulator.add(0, take(self.routed.inputs, tokens))
        return accumulator.mean()


@dataclass
class LayerStatistics:
    tokens: int
    hessians: dict[Site, Tensor] = field(default_factory=dict)  # [1, K, K]
    experts: ExpertStatistics | None = None
    sinks: Tensor = field(default_factory=lambda: torch.zeros(0, 0, dtype=torch.bool))  # [rows, length], at the output
    peak_activation: float = 0.0
    pruning: dict[str, Any] | None = None

    def report(self) -> dict[str, Any]:
        """For the manifest."""
        return {
            "sink_tokens": int(self.sinks.sum()),
            "sink_positions": self.sinks.any(0).nonzero()[:16, 0].tolist(),
            "peak_activation": self.peak_activation,
        } | ({"pruning": self.pruning} if self.pruning else {})


@dataclass(frozen=True)
class Observer:
    """Each rank runs its own rows, and all end with the statistics of all rows.

    The experts' inputs [T, H] are exchanged whole, since at the default token budget they are no larger than the
    Hessians [E, H, H] that are made from them.
    """

    architecture: Architecture
    allocate: Callable[..., Tensor]
    weigh_tokens: bool
    precise: bool
    ranks: Ranks = ALONE
    neuron_hessians: bool = True
    output_norms: bool = False

    @torch.no_grad()
    def observe(self, layer: Layer, hidden: Tensor, sites: Sequence[Site]) -> LayerStatistics:
        """Advance hidden [rows, length, H] through the layer in place, watching its experts and the given sites."""
        architecture, ranks = self.architecture, self.ranks
        spans = ranks.spans(hidden.shape[0] * hidden.shape[1])
        statistics = LayerStatistics(tokens=spans[-1].stop)
        with ExitStack() as stack:
            accumulators = {site: self._watch(layer, site, hidden, stack) for site in sites}
            if experts := architecture.specs[layer.index].experts:
                # Unless the experts' output is simply added to the residual stream, the layer is run again.
                is_added = architecture.family.adds_to_residual
                stream = hidden if is_added else self.allocate(*hidden.shape).copy_(hidden)
                routed = self._route(layer, stream, spans)
                statistics.experts = self._run_experts(layer, experts, routed, stream.flatten(0, 1), spans[ranks.rank])
                stack.close()
                if not is_added:
                    layer.advance(hidden)
            else:
                layer.advance(hidden)
        ranks.sum_(*(total for accumulator in accumulators.values() for total in accumulator.sums))
        statistics.hessians = {site: accumulator.mean() for site, accumulator in accumulators.items()}

        statistics.sinks = self._sinks(hidden, layer.device)
        peaks = list(hidden.aminmax()) if len(hidden) else []
        peaks += [statistics.experts.peaks.max()] if statistics.experts else []
        if not all(peak.isfinite() for peak in peaks):
            raise MoequantError(
                f"layer {layer.index} of the source gives values that are not finite, in {hidden.dtype}"
            )
        statistics.peak_activation = max(ranks.gather(max((abs(peak.item()) for peak in peaks), default=0.0)))
        return statistics

    def _watch(self, layer: Layer, site: Site, hidden: Tensor, stack: ExitStack) -> HessianAccumulator:
        width = layer.module.get_parameter(f"{site.linears[0]}.weight").shape[1]
        accumulator = HessianAccumulator(1, width, layer.device, precise=True)
        weights = None
        if self.weigh_tokens and site.feeds == "attention":
            sinks = self._sinks(hidden, layer.device)[self.ranks.spans(len(hidden))[self.ranks.rank]]
            sinks[:, 0] = True  # it draws attention even in the layers before its norm grows
            by_row = torch.where(sinks, min(_SINK_WEIGHT, hidden.shape[1] / 4 + 1), 1.0)
            weights = (by_row[rows].flatten() for rows in batches(hidden, layer.device))

        def record(rows: Tensor) -> None:
            accumulator.add(0, rows, next(weights) if weights else self._capped(rows, None))

        stack.enter_context(layer.record_inputs(site.linears[0], record))
        return accumulator

    def _route(self, layer: Layer, hidden: Tensor, spans: Sequence[slice]) -> Routed:
        """Of all ranks' tokens, which lie in `spans`."""
        architecture, ranks, tokens = self.architecture, self.ranks, hidden.shape[0] * hidden.shape[1]
        if architecture.family.scales_expert_input and architecture.top_k > 1:
            raise MoequantError(f"{architecture.name} is not supported: this family is calibrated at top-1 only")
        inputs = self.allocate(spans[-1].stop, architecture.hidden_size)
        ids: list[Tensor] = []
        gates: list[Tensor] = []

        def record(batch: Tensor, batch_ids: Tensor, batch_gates: Tensor) -> None:
            start = spans[ranks.rank].start + sum(map(len, ids))
            inputs[start : start + len(batch)] = batch
            ids.append(batch_ids)
            gates.append(batch_gates.float())

        with held_back(layer.module.get_submodule(architecture.experts), record):
            layer.advance(hidden)
        if (seen := sum(each.numel() for each in ids)) != tokens * architecture.top_k:
            raise MoequantError(
                f"layer {layer.index} routed {seen:,} slots for {tokens:,} tokens at top-{architecture.top_k}, so its "
                "experts cannot be calibrated"
            )
        ranks.fill_(inputs, spans)
        return Routed(inputs, ranks.concat(ids), ranks.concat(gates), architecture.num_experts)

    def _run_experts(
        self, layer: Layer, experts: ExpertMLP, routed: Routed, stream: Tensor, own_tokens: slice
    ) -> ExpertStatistics:
        architecture, own = self.architecture, routed.within(own_tokens)
        gate_up, down = (layer.module.get_parameter(name) for name in (architecture.gate_up, architecture.down))
        weights = routed.gates.abs() if self.weigh_tokens else torch.ones_like(routed.gates)
        own_gates, own_weights = own.gates.flatten(), weights[own_tokens].flatten()
        shape = experts.count, experts.width
        neurons = HessianAccumulator(*shape, layer.device, self.precise) if self.neuron_hessians else None
        peaks, norms = torch.zeros(shape, device=layer.device), torch.zeros_like(own_gates)
        for expert in range(experts.count):
            for slots, tokens in own.pieces(expert):
                activations = experts.neurons(take(own.inputs, tokens), gate_up[expert])
                output = activations @ down[expert].T
                add(stream, tokens, output.mul_(own_gates[slots, None].to(output.dtype)))
                if self.output_norms:
                    norms[slots] = token_norms(output)
                if neurons:
                    neurons.add(expert, activations, self._capped(activations, own_weights[slots]))
                peaks[expert] = torch.maximum(peaks[expert], activations.abs_().amax(0))
        self.ranks.max_(peaks)
        if neurons:
            self.ranks.sum_(*neurons.sums)
        all_norms = self.ranks.concat([norms]).view_as(routed.gates) if self.output_norms else None
        return ExpertStatistics(routed, weights.flatten(), neurons, peaks, self.precise, all_norms)

    def _sinks(self, hidden: Tensor, device: torch.device) -> Tensor:
        """[rows, length], for the rows of all ranks."""
        norms = self.ranks.concat([stream_norms(hidden, device)])
        return norms > _SINK_NORM * norms.median()

    def _capped(self, rows: Tensor, weights: Tensor | None) -> Tensor | None:
        """The weights [n] of rows [n, K], lowered for any row of massive activations."""
        if not self.weigh_tokens:
            return weights
        return energy_cap(rows) if weights is None else energy_cap(rows) * weights


def energy_cap(rows: Tensor) -> Tensor:
    """Weights [n] for rows [n, K]: 1, and less for a row of massive activations."""
    energy = token_norms(rows).square().clamp_(min=1e-30)
    return (_ENERGY_CAP * energy.median() / energy).clamp_(max=1)


def stream_norms(hidden: Tensor, device: torch.device) -> Tensor:
    """[rows, length], of hidden [rows, length, H]. Always taken on `device`, since the host would round otherwise."""
    norms = torch.empty(hidden.shape[:2], device=device)
    for rows in batches(hidden, device):
        norms[rows] = token_norms(hidden[rows].to(device))
    return norms


def token_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32 if rows.dtype == torch.float16 else None).float()
