"""Rounding the output head, which only a size budget asks for."""

import torch

from moequant.algorithms.hessian import HessianAccumulator
from moequant.calibration.stream import CalibrationStream
from moequant.models.source import ModelSource
from moequant.planning.plan import Plan
from moequant.schemes.packing import PackedWeight
from moequant.solver.rounding import Inputs, join_over_ranks, round_weight
from moequant.system.devices import solver_elements
from moequant.system.ranks import Ranks


@torch.no_grad()
def solve_head(
    model: ModelSource, stream: CalibrationStream | None, plan: Plan, device: torch.device, ranks: Ranks
) -> PackedWeight:
    """The calibration stream, if the recipe has one, has passed the last layer."""
    assert plan.head
    inputs, hidden_size = Inputs(), model.architecture.hidden_size
    if stream:
        accumulator = HessianAccumulator(1, hidden_size, device, precise=True)
        for rows in stream.head_inputs():
            accumulator.add(0, rows)
        ranks.sum_(*accumulator.sums)
        inputs = Inputs.of(accumulator.mean(), int(accumulator.sums[1]), hidden_size, plan.recipe)
    head = model.source_head()
    scheme = plan.head.for_model(model.checkpoint.dtype)
    parts = [
        round_weight(rows.to(device, torch.float32)[None], inputs, None, scheme, plan.recipe)[0][0]
        for rows in head[ranks.share(len(head))].split(solver_elements(device) // hidden_size)
    ]
    return join_over_ranks(parts, ranks)
