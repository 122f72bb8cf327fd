"""Solving a layer's routed experts, as many at once as fit. Each rank solves its own share of them."""

from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.awq import relative_rows, similar_columns
from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.calibration.statistics import ExpertStatistics
from moequant.models.wiring import ExpertMLP
from moequant.recipe import Recipe
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Scheme
from moequant.solver.folds import search_awq_scales
from moequant.solver.rounding import Inputs, join_over_ranks, round_weight
from moequant.system.devices import solver_elements
from moequant.system.ranks import Ranks

_BORROWED_TOKENS = 256  # each expert's Hessian gets its layer's, weighted as this many tokens
_SAFE_PEAK = 65504 / 8  # no scale may raise a neuron's activations past this, or fp16 serving could overflow


class ExpertSolver:
    def __init__(
        self,
        mlp: ExpertMLP,
        gate_up: Tensor,
        down: Tensor,
        statistics: ExpertStatistics | None,
        scheme: Scheme,
        recipe: Recipe,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._mlp, self._gate_up, self._down, self._statistics = mlp, gate_up, down, statistics
        self._scheme, self._recipe, self._device = scheme, recipe, device
        self._count, self._hidden_size, self._width = down.shape
        self._ranks, self._own = ranks, ranks.share(self._count)
        self._pooled = statistics.pooled_hessian() if statistics else None
        self.input_scales: Tensor | None = None  # [1, H]: what a fold has divided the experts' input by
        self._report: dict[str, Any] = {"error": {"gate_up": [], "down": []}}

    def shared_input(self) -> tuple[Tensor, Inputs]:
        """What the search for the scale on the experts' common input needs: sampled rows, and the pooled inputs."""
        assert self._statistics and self._pooled is not None
        squares = relative_rows(self._gate_up, most=max(8, 1024 // self._count)).flatten(0, 1)[None]
        tokens = self._statistics.routed.ids.numel() // self._count + _BORROWED_TOKENS
        return squares.to(self._device), Inputs.of(self._pooled, tokens, self._hidden_size, self._recipe)

    def solve(self, outputs: TwoSidedRounding | None) -> tuple[PackedWeight, PackedWeight, dict[str, Any]]:
        """The packed gate_up and down, and a report."""
        gate_ups, downs = [], []
        common = self._common_neuron_scales()
        # Two-sided rounding takes a few rows at a time, so it needs more experts at once to keep its arrays long.
        down_elements = max(self._width, self._hidden_size) * self._width // (2 if outputs else 1)
        for part in self._parts(self._own, down_elements):
            down, inputs = self._prepare_down(part, common)
            downs.append(self._round("down", down, inputs, outputs))
            for piece in self._parts(part, max(self._gate_up.shape[1], self._hidden_size) * self._hidden_size):
                within = slice(piece.start - part.start, piece.stop - part.start)
                gate_up = self._prepare_gate_up(piece, inputs, within)
                gate_up_inputs = self._gate_up_inputs(piece)
                if (scales := self.input_scales) is not None:
                    gate_up, gate_up_inputs = gate_up.mul_(scales), gate_up_inputs.scaled(scales)
                gate_ups.append(self._round("gate_up", gate_up, gate_up_inputs, None))
        all_gate_up, all_down = (join_over_ranks(parts, self._ranks) for parts in (gate_ups, downs))
        return all_gate_up, all_down, self._joined_report() | self._routing_report()

    def _joined_report(self) -> dict[str, Any]:
        joined, *others = self._ranks.gather(self._report)
        for other in others:
            for name, errors in other.pop("error").items():
                joined["error"][name] += errors
            for key, entries in other.items():
                joined.setdefault(key, []).extend(entries)
        return joined

    def _parts(self, experts: slice, elements_each: int) -> list[slice]:
        step = max(1, solver_elements(self._device) // elements_each)
        return [slice(start, min(start + step, experts.stop)) for start in range(experts.start, experts.stop, step)]

    def _prepare_down(self, part: slice, common: Tensor | None) -> tuple[Tensor, Inputs]:
        """The neurons are sorted and scaled for each expert. The result's `Inputs` say how."""
        down, awq = self._down[part].to(self._device, torch.float32, copy=True), self._recipe.stages.awq
        if not self._statistics:
            return down, Inputs()
        hessian = self._statistics.neuron_hessians(part)
        # Neurons differ from expert to expert, so all that one can borrow is that they count alike.
        level = hessian.diagonal(dim1=1, dim2=2).mean(1)
        prior = torch.eye(self._width, device=self._device) * torch.where(level > 0, level, 1)[:, None, None]
        inputs, peaks = self._inputs(hessian, prior, part), self._statistics.peaks[part]
        if not awq:
            return down, inputs
        if awq.sort_neurons and awq.per_expert:
            order = similar_columns(relative_rows(down, most=self._hidden_size))
            down = down.gather(2, order[:, None].expand_as(down))
            inputs, peaks = inputs.moved(order), peaks.gather(1, order)
        if not self._mlp.activation.fold_power:
            return down, inputs
        if common is None:
            scales, exponents = search_awq_scales(relative_rows(down), inputs.importance, self._scheme.group_size, awq)
            self._report.setdefault("awq_exponents", []).extend(exponents)
        else:
            scales = common
        scales = torch.maximum(scales, (peaks / _SAFE_PEAK).clamp(max=1))
        return down.mul_(scales[:, None]), inputs.scaled(scales)

    def _common_neuron_scales(self) -> Tensor | None:
        """[1, I], if the recipe wants one scale for all experts."""
        awq = self._recipe.stages.awq
        if not awq or awq.per_expert or not self._statistics:
            return None
        pooled = sum(self._statistics.neuron_hessians(slice(e, e + 1)) for e in range(self._count))
        assert isinstance(pooled, Tensor)
        inputs = Inputs.of(pooled, self._statistics.routed.ids.numel(), self._hidden_size, self._recipe)
        squares = relative_rows(self._down, most=max(8, 1024 // self._count)).flatten(0, 1)[None].to(self._device)
        return search_awq_scales(squares, inputs.importance, self._scheme.group_size, awq)[0]

    def _prepare_gate_up(self, piece: slice, neurons: Inputs, within: slice) -> Tensor:
        """With the neurons in their new order, and divided by their scales."""
        gate_up = self._gate_up[piece].to(self._device)
        if neurons.channels is not None:
            gate_up = self._mlp.permuted(gate_up, neurons.channels[within])
        gate_up = gate_up.to(torch.float32, copy=True)
        if neurons.scales is not None:
            self._mlp.divide_neurons_(gate_up, neurons.scales[within])
        return gate_up

    def _gate_up_inputs(self, piece: slice) -> Inputs:
        if not self._statistics or self._pooled is None:
            return Inputs()
        return self._inputs(self._statistics.input_hessians(piece), self._pooled, piece)

    def _inputs(self, hessian: Tensor, prior: Tensor, part: slice) -> Inputs:
        assert self._statistics
        gptq, tokens = self._recipe.stages.gptq, self._statistics.routed.counts[part]
        # A recipe with no shrinkage borrows only for an expert that saw nothing.
        borrowed = _BORROWED_TOKENS if not gptq or gptq.shrinkage else (tokens == 0).long()
        hessian.lerp_(prior, (borrowed / (tokens + borrowed))[:, None, None])
        return Inputs.of(hessian, tokens + borrowed, self._hidden_size, self._recipe)

    def _round(self, name: str, weight: Tensor, inputs: Inputs, outputs: TwoSidedRounding | None) -> PackedWeight:
        packed, errors = round_weight(weight, inputs, outputs, self._scheme, self._recipe)
        first = self._own.start + len(self._report["error"][name])
        self._report["error"][name] += [round(error, 4) for error in errors.tolist()]
        for expert, extra in enumerate(inputs.factor.extra_damping.tolist() if inputs.factor else (), first):
            if extra:
                self._report.setdefault("extra_damping", []).append({"expert": expert, "matrix": name, "added": extra})
        return packed

    def _routing_report(self) -> dict[str, Any]:
        if not self._statistics:
            return {}
        tokens = self._statistics.routed.counts
        return {
            "tokens": tokens.tolist(),
            "starved": (tokens < min(_BORROWED_TOKENS, self._hidden_size // 4)).nonzero()[:, 0].tolist(),
            "super": self._statistics.super_experts,
        }
