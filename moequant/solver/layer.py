"""Solving one decoder layer: fold the scales in, then round the dense matrices and the experts."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.awq import relative_rows
from moequant.algorithms.ridge import ridge_change
from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.calibration.replay import Replay
from moequant.calibration.statistics import LayerStatistics
from moequant.checkpoint.reader import Weight
from moequant.formats.targets import EXPERTS
from moequant.models.architecture import Architecture
from moequant.models.families import OUTPUT_PROJECTIONS
from moequant.models.wiring import Site
from moequant.planning.plan import Plan
from moequant.recipe import Awq, Need
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Scheme
from moequant.solver.experts import ExpertSolver
from moequant.solver.folds import fold, search_awq_scales
from moequant.solver.rounding import Inputs, round_weight
from moequant.system.ranks import ALONE, Ranks

_DRIFT_SHRINKAGE = 2.0  # light: the drift is nearly linear in the inputs, so what is fitted carries over to other text


def quantized_sites(architecture: Architecture, index: int, plan: Plan) -> list[Site]:
    """The sites that a dense matrix which is to be quantized reads."""
    return [site for site in architecture.specs[index].sites if site.linears and plan.scheme(index, site.linears[0])]


@dataclass
class LayerState:
    """A layer on its way through the stages, with what calibration has found out about it."""

    architecture: Architecture
    index: int
    source: Mapping[str, Tensor]
    statistics: LayerStatistics | None
    fisher: dict[str, Tensor]  # by module
    plan: Plan
    scale_dtype: torch.dtype
    device: torch.device
    ranks: Ranks = ALONE
    replay: Replay | None = None

    def __post_init__(self) -> None:
        architecture, recipe = self.architecture, self.plan.recipe
        self.spec, self.weights = architecture.specs[self.index], dict(self.source)
        self.fisher = {name: blocks.to(self.device) for name, blocks in self.fisher.items()}
        self.packed: dict[str, PackedWeight] = {}
        self.report: dict[str, Any] = {"index": self.index}
        # Pruning gathers statistics whatever the recipe.
        seen = self.statistics if Need.HESSIANS in recipe.stages.needs else None
        self.inputs = {
            site: Inputs.of(seen.hessians[site], seen.tokens, architecture.hidden_size, recipe) if seen else Inputs()
            for site in quantized_sites(architecture, self.index, self.plan)
        }
        self.experts: ExpertSolver | None = None
        if (mlp := self.spec.experts) and self.plan.experts:
            stacks = self.source[architecture.gate_up], self.source[architecture.down]
            routed = seen.experts if seen else None
            self.experts = ExpertSolver(mlp, *stacks, routed, self.scheme(EXPERTS), recipe, self.device, self.ranks)

    def scheme(self, module: str) -> Scheme:
        scheme = self.plan.scheme(self.index, module)
        assert scheme
        return scheme.for_model(self.scale_dtype, self.plan.format.half_scales)

    def two_sided(self, module: str) -> TwoSidedRounding | None:
        gradients = self.plan.recipe.stages.gradients
        return TwoSidedRounding(self.fisher[module], gradients.damping) if gradients else None

    def as_written(self) -> dict[str, Weight]:
        """The weights so far: packed, or else in the source's dtype."""
        return {
            name: self.packed[name] if name in self.packed else weight.to(self.source[name].dtype)
            for name, weight in self.weights.items()
        }


@torch.no_grad()
def solve_layer(state: LayerState) -> tuple[dict[str, Weight], dict[str, Any]]:
    """The layer's weights as they are to be written, and its entry in the manifest. All ranks get the whole."""
    if awq := state.plan.recipe.stages.awq:
        fold_scales(state, awq)
    quantize_dense(state)
    quantize_experts(state)
    return state.as_written(), state.report | (state.statistics.report() if state.statistics else {})


def fold_scales(state: LayerState, awq: Awq) -> None:
    """AWQ, at each site that something quantized reads."""
    architecture, weights, device = state.architecture, state.weights, state.device
    for site in state.spec.sites:
        experts = state.experts if site.feeds == "mlp" else None
        if not site.prev_op or not (experts or site in state.inputs):
            continue
        if experts:
            (squares, judged), group_size = experts.shared_input(), state.scheme(EXPERTS).group_size
        else:
            squares = torch.cat([relative_rows(weights[f"{name}.weight"][None]) for name in site.linears], 1).to(device)
            judged, group_size = state.inputs[site], state.scheme(site.linears[0]).group_size
        rows = architecture.prev_op_rows(state.index, site).to(device)
        scales, exponents = search_awq_scales(squares, judged.importance, group_size, awq, ties=rows)
        # All take rank 0's: unlike machines may break a near tie differently, and both sides of a fold must agree.
        scales = fold(architecture, state.index, weights, site, state.ranks.from_first(scales[0].cpu)).to(device)[None]
        state.report.setdefault("awq_exponents", {})[site.prev_op] = exponents[0]
        if site in state.inputs:
            state.inputs[site] = state.inputs[site].scaled(scales)
        if experts:
            experts.input_scales = scales
        if (outputs := state.fisher.get(site.prev_op)) is not None:  # its outputs shrank, so their gradients grew
            by_row = torch.empty(outputs.shape[:2], device=device)
            by_row.view(-1)[rows] = scales[0]
            state.fisher[site.prev_op] = outputs * by_row[:, :, None] * by_row[:, None, :]


def quantize_dense(state: LayerState) -> None:
    """The output projections may come last, refitted to what the rounded matrices before them give."""
    refits = (gptq := state.plan.recipe.stages.gptq) and gptq.refit_writers
    replay, dense = state.replay, {module: each for site, each in state.inputs.items() for module in site.linears}
    last = {module: dense.pop(module) for module in list(dense) if refits and module.endswith(OUTPUT_PROJECTIONS)}
    exact = state.as_written() if last else {}
    _round_dense(state, dense)
    drifts = replay.drifts(exact, exact | state.packed, list(last)) if replay and dense and last else {}
    for module, drift in drifts.items():
        weight = state.weights[f"{module}.weight"].to(state.device, torch.float32)
        change = ridge_change(weight, drift.hessian, weight @ drift.cross, drift.tokens, _DRIFT_SHRINKAGE)
        state.weights[f"{module}.weight"] = weight + change
    _round_dense(state, last)


def quantize_experts(state: LayerState) -> None:
    if state.experts:
        architecture = state.architecture
        gate_up, down, state.report["experts"] = state.experts.solve(state.two_sided(architecture.experts))
        state.packed |= {architecture.gate_up: gate_up, architecture.down: down}


def _round_dense(state: LayerState, modules: Mapping[str, Inputs]) -> None:
    rounded = []
    for module, inputs in list(modules.items())[state.ranks.share(len(modules))]:
        weight = state.weights[f"{module}.weight"].to(state.device, torch.float32)[None]
        packed, errors = round_weight(weight, inputs, state.two_sided(module), state.scheme(module), state.plan.recipe)
        rounded.append((module, packed[0], round(errors.item(), 4)))
    for module, packed, error in itertools.chain(*state.ranks.gather(rounded)):
        state.packed[f"{module}.weight"] = packed
        state.report.setdefault("dense_error", {})[module] = error
