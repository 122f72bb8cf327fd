"""Running the calibration tokens through one layer, and gathering what the solver needs to know of its inputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moequant.algorithms.gram import Gram
from moequant.calibration.routed import Routed, add, expert_forward, held_back, take
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.families import ATTENTION_NORM, Site
from moequant.models.streamed import Layer, batches

_SINK_NORM = 20  # times the median residual norm; real sinks reach hundreds or thousands
_SINK_WEIGHT = 128  # every later token reads a sink's keys and values, so an error there is made many times over
_ENERGY_CAP = 100  # times the median token's; one token of a super expert can otherwise outweigh all the rest
_POOLED_TOKENS_PER_CHANNEL = 8
SUPER_PEAK = 50  # times the median expert's largest activation


@dataclass
class ExpertStatistics:
    routed: Routed
    weights: Tensor  # [T * k]: how much each slot counts
    neurons: Gram  # of down's inputs
    peaks: Tensor  # [E, I]: the largest magnitude of each neuron
    precise: bool

    @property
    def super_experts(self) -> list[int]:
        """Those that make the massive activations of attention sinks."""
        peaks = self.peaks.amax(1)
        return (peaks > SUPER_PEAK * peaks[self.routed.counts > 0].median()).nonzero()[:, 0].tolist()

    def input_hessians(self, experts: slice) -> Tensor:
        """[experts, H, H], computed now: those of all experts at once could outweigh the layer."""
        chosen = range(self.routed.num_experts)[experts]
        gram = Gram(len(chosen), self.routed.inputs.shape[1], self.weights.device, self.precise)
        for number, expert in enumerate(chosen):
            for slots, tokens in self.routed.pieces(expert):
                gram.add(number, take(self.routed.inputs, tokens), self.weights[slots])
        return gram.mean()

    def pooled_hessian(self) -> Tensor:
        """[1, H, H], of an even sample of the layer's tokens wherever they went."""
        count, size = self.routed.inputs.shape
        device = self.weights.device
        stride = count // (_POOLED_TOKENS_PER_CHANNEL * size) | 1  # odd, so that it meets every position
        gram = Gram(1, size, device, precise=True)
        for tokens in torch.arange(0, count, stride, device=device).split(4096):
            gram.add(0, take(self.routed.inputs, tokens))
        return gram.mean()


@dataclass
class LayerStatistics:
    tokens: int
    hessians: dict[Site, Tensor] = field(default_factory=dict)  # [1, K, K]
    experts: ExpertStatistics | None = None
    sinks: Tensor = field(default_factory=lambda: torch.zeros(0, 0, dtype=torch.bool))  # [rows, length], at the output
    peak_activation: float = 0.0


class Observer:
    """Layers are run with the source's weights, so that no layer is fitted to another's rounding noise."""

    def __init__(
        self, architecture: Architecture, allocate: Callable[[int, int], Tensor], weigh_tokens: bool, precise: bool
    ) -> None:
        self._architecture, self._allocate = architecture, allocate
        self._weigh_tokens, self._precise = weigh_tokens, precise

    @torch.no_grad()
    def observe(self, layer: Layer, hidden: Tensor, sites: Sequence[Site]) -> LayerStatistics:
        """Advance hidden [rows, length, H] through the layer in place, watching its experts and the given sites."""
        architecture = self._architecture
        statistics = LayerStatistics(tokens=hidden.shape[0] * hidden.shape[1])
        with ExitStack() as stack:
            grams = {site: self._watch(layer, site, hidden, stack) for site in sites}
            if layer.index in architecture.moe_layers:
                # Unless we know that the experts' output is simply added to the stream, the layer is run again.
                stream = hidden if architecture.family.listed else hidden.clone()
                routed = self._route(layer, stream)
                statistics.experts = self._run_experts(layer, routed, stream.flatten(0, 1))
                stack.close()
                if not architecture.family.listed:
                    layer.advance(hidden)
            else:
                layer.advance(hidden)
        statistics.hessians = {site: gram.mean() for site, gram in grams.items()}

        statistics.sinks = _sinks(hidden)
        peaks = [*hidden.aminmax(), *([statistics.experts.peaks.max()] if statistics.experts else [])]
        if not all(peak.isfinite() for peak in peaks):
            raise MoequantError(
                f"layer {layer.index} of the source gives values that are not finite, in {hidden.dtype}"
            )
        statistics.peak_activation = max(abs(peak.item()) for peak in peaks)
        return statistics

    def _watch(self, layer: Layer, site: Site, hidden: Tensor, stack: ExitStack) -> Gram:
        reader = layer.module.get_submodule(site.readers[0])
        gram = Gram(1, reader.get_parameter("weight").shape[1], layer.device, precise=True)
        weights = None
        if self._weigh_tokens and site.maker == ATTENTION_NORM:
            sinks = _sinks(hidden)
            sinks[:, 0] = True  # it draws attention even in the layers before its norm grows
            by_row = torch.where(sinks, min(_SINK_WEIGHT, hidden.shape[1] / 4 + 1), 1.0).to(layer.device)
            weights = (by_row[rows].flatten() for rows in batches(hidden, layer.device))

        def record(_module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
            rows = inputs[0].flatten(0, -2)
            gram.add(0, rows, next(weights) if weights else self._capped(rows, None))

        stack.callback(reader.register_forward_pre_hook(record).remove)
        return gram

    def _route(self, layer: Layer, hidden: Tensor) -> Routed:
        architecture, tokens = self._architecture, hidden.shape[0] * hidden.shape[1]
        if architecture.family.scales_expert_input and architecture.top_k > 1:
            raise MoequantError(f"{architecture.name} is not supported: this family is calibrated at top-1 only")
        inputs = self._allocate(tokens, architecture.hidden_size)
        ids: list[Tensor] = []
        gates: list[Tensor] = []

        def record(batch: Tensor, batch_ids: Tensor, batch_gates: Tensor) -> None:
            start = sum(map(len, ids))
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
        return Routed(inputs, torch.cat(ids), torch.cat(gates), architecture.num_experts)

    def _run_experts(self, layer: Layer, routed: Routed, stream: Tensor) -> ExpertStatistics:
        architecture = self._architecture
        gate_up, down = (layer.module.get_parameter(name) for name in (architecture.gate_up, architecture.down))
        gates = routed.gates.flatten()
        weights = gates.abs() if self._weigh_tokens else torch.ones_like(gates)
        neurons = Gram(architecture.num_experts, architecture.expert_width, layer.device, self._precise)
        peaks = torch.zeros(architecture.num_experts, architecture.expert_width, device=layer.device)
        for expert in range(architecture.num_experts):
            for slots, tokens in routed.pieces(expert):
                activations, output = expert_forward(take(routed.inputs, tokens), gate_up[expert], down[expert])
                add(stream, tokens, output.mul_(gates[slots, None].to(output.dtype)))
                neurons.add(expert, activations, self._capped(activations, weights[slots]))
                peaks[expert] = torch.maximum(peaks[expert], activations.abs_().amax(0))
        return ExpertStatistics(routed, weights, neurons, peaks, self._precise)

    def _capped(self, rows: Tensor, weights: Tensor | None) -> Tensor | None:
        """The weights [n] of rows [n, K], lowered for any row of massive activations."""
        if not self._weigh_tokens:
            return weights
        energy = _norms(rows).square().clamp_(min=1e-30)
        cap = (_ENERGY_CAP * energy.median() / energy).clamp_(max=1)
        return cap if weights is None else cap * weights


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32 if rows.dtype == torch.float16 else None).float()


def _sinks(hidden: Tensor) -> Tensor:
    norms = torch.stack([_norms(row) for row in hidden])
    return norms > _SINK_NORM * norms.median()
