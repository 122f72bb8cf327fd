"""Solving one decoder layer: fold the scales in, then round the dense matrices and the experts."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.awq import relative_rows
from moequant.algorithms.ridge import ridge_change
from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.calibration.replay import Replay
from moequant.calibration.statistics import LayerStatistics
from moequant.checkpoint.reader import Weight
from moequant.models.architecture import Architecture
from moequant.models.families import FEED_FORWARD_NORM, OUTPUT_PROJECTIONS, Site
from moequant.planning.plan import EXPERTS, Plan
from moequant.schemes.integer import Grid
from moequant.solver.experts import ExpertSolver
from moequant.solver.folds import fold, search_awq_scales
from moequant.solver.rounding import Inputs, round_weight
from moequant.system.ranks import ALONE, Ranks

_DRIFT_SHRINKAGE = 2.0  # light: the drift is nearly linear in the inputs, so what is fitted carries over to other text


def quantized_sites(architecture: Architecture, index: int, plan: Plan) -> list[Site]:
    """The sites that a dense matrix which is to be quantized reads."""
    return [site for site in architecture.sites(index) if site.linears and plan.scheme(index, site.linears[0])]


@torch.no_grad()
def solve_layer(
    architecture: Architecture,
    index: int,
    source: Mapping[str, Tensor],
    statistics: LayerStatistics | None,
    fisher: Mapping[str, Tensor],
    plan: Plan,
    scale_dtype: torch.dtype,
    device: torch.device,
    ranks: Ranks = ALONE,
    replay: Replay | None = None,
) -> tuple[dict[str, Weight], dict[str, Any]]:
    """The layer's weights as they are to be written, and its entry in the manifest. All ranks get the whole."""
    recipe, weights, fisher = plan.recipe, dict(source), {name: g.to(device) for name, g in fisher.items()}
    report: dict[str, Any] = {"index": index}
    # Pruning gathers statistics whatever the recipe.
    seen = statistics if recipe.stages.gptq or recipe.stages.awq else None

    def grid(module: str) -> Grid:
        scheme = plan.scheme(index, module)
        assert scheme
        return Grid(scheme.bits, scheme.group_size, scale_dtype, plan.format.half_scales)

    inputs = {
        site: Inputs.of(seen.hessians[site], seen.tokens, architecture.hidden_size, recipe) if seen else Inputs()
        for site in quantized_sites(architecture, index, plan)
    }
    experts, expert_scales = None, None
    if index in architecture.moe_layers and plan.experts:
        stacks = weights[architecture.gate_up], weights[architecture.down]
        experts = ExpertSolver(*stacks, seen.experts if seen else None, grid(EXPERTS), recipe, device, ranks)

    for site in architecture.sites(index) if recipe.stages.awq else ():
        assert recipe.stages.awq
        feeds_experts = experts is not None and site.prev_op == FEED_FORWARD_NORM
        if experts and feeds_experts:
            (squares, judged), group_size = experts.shared_input(), grid(EXPERTS).group_size
        elif site in inputs and site.prev_op:
            squares = torch.cat([relative_rows(weights[f"{name}.weight"][None]) for name in site.linears], 1).to(device)
            judged, group_size = inputs[site], grid(site.linears[0]).group_size
        else:
            continue
        rows = architecture.prev_op_rows(index, site).to(device)
        scales, exponents = search_awq_scales(squares, judged.importance, group_size, recipe.stages.awq, ties=rows)
        # All take rank 0's: unlike machines may break a near tie differently, and both sides of a fold must agree.
        scales = fold(architecture, index, weights, site, ranks.from_first(scales[0].cpu)).to(device)[None]
        report.setdefault("awq_exponents", {})[site.prev_op] = exponents[0]
        if site in inputs:
            inputs[site] = inputs[site].scaled(scales)
        if feeds_experts:
            expert_scales = scales
        if (outputs := fisher.get(str(site.prev_op))) is not None:  # its outputs shrank, so their gradients grew
            by_row = torch.empty(outputs.shape[:2], device=device)
            by_row.view(-1)[rows] = scales[0]
            fisher[str(site.prev_op)] = outputs * by_row[:, :, None] * by_row[:, None, :]

    def feedback(module: str) -> TwoSidedRounding | None:
        gradients = recipe.stages.gradients
        return TwoSidedRounding(fisher[module], gradients.damping) if gradients else None

    solved: dict[str, Weight] = {
        name: weight if weight.dtype == source[name].dtype else weight.to(source[name].dtype)
        for name, weight in weights.items()
    }

    def round_dense(modules: Mapping[str, Inputs]) -> None:
        rounded = []
        for module, module_inputs in list(modules.items())[ranks.share(len(modules))]:
            weight = weights[f"{module}.weight"].to(device, torch.float32)[None]
            packed, errors = round_weight(weight, module_inputs, feedback(module), grid(module), recipe)
            rounded.append((module, packed[0], round(errors.item(), 4)))
        for module, packed, error in itertools.chain(*ranks.gather(rounded)):
            solved[f"{module}.weight"] = packed
            report.setdefault("dense_error", {})[module] = error

    dense, exact = {module: each for site, each in inputs.items() for module in site.linears}, dict(solved)
    projections = {
        module: dense.pop(module) for module in list(dense) if replay and module.endswith(OUTPUT_PROJECTIONS)
    }
    round_dense(dense)
    for module, drift in (
        replay.drifts(exact, solved, list(projections)).items() if replay and dense and projections else ()
    ):
        weight = weights[f"{module}.weight"].to(device, torch.float32)
        change = ridge_change(weight, drift.hessian, weight @ drift.cross, drift.tokens, _DRIFT_SHRINKAGE)
        weights[f"{module}.weight"] = weight + change
    round_dense(projections)
    if experts:
        solved[architecture.gate_up], solved[architecture.down], report["experts"] = experts.solve(
            expert_scales, feedback(architecture.experts)
        )
    if statistics:
        report["sink_tokens"] = int(statistics.sinks.sum())
        report["sink_positions"] = statistics.sinks.any(0).nonzero()[:16, 0].tolist()
        report["peak_activation"] = statistics.peak_activation
        report |= {"pruning": statistics.pruning} if statistics.pruning else {}
    return solved, report
