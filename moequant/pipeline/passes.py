"""The passes that a run makes over the layers, and roughly what each costs, for an estimate of the time left."""

from moequant.pipeline.job import Job
from moequant.recipe import Need
from moequant.solver.sensitivity import PROBED_TOKENS

# Costs are in tokens that a forward pass takes through one layer in the same time. Each pass's total fits Granite 1B on
# a CPU; the split between statistics and solving is a guess. Work on weights grows with sparsity, experts / top-k.
_BACKWARD = 2.0  # for each token
_STATISTICS = 1.25  # for each token
_SOLVING = 1.5  # for each channel of the hidden size
_ROUNDING = 150.0
_VERIFYING = 400.0


def passes(job: Job) -> list[tuple[str, float]]:
    """In order: the title under which each is tracked, and what it costs for one layer."""
    architecture, stages, ranks = job.model.architecture, job.plan.recipe.stages, job.ranks.count
    hidden, sparsity = architecture.hidden_size, architecture.num_experts / architecture.top_k
    tokens = sum(each.ids.numel() for each in job.data)

    costs: list[tuple[str, float]] = []
    for per_channel in (job.plan.budget and PROBED_TOKENS, stages.gradients and stages.gradients.tokens_per_channel):
        if per_channel:
            sample = min(tokens, per_channel * hidden) / ranks
            costs += [("Forward pass", sample), ("Backward pass", _BACKWARD * sample)]
    streams = job.plan.recipe.needs_data + 2 * (Need.SOURCE_STREAM in stages.needs)
    on_weights = sparsity * (_ROUNDING + _SOLVING * hidden * (Need.HESSIANS in stages.needs))
    costs.append(("Quantizing layers", (_STATISTICS * streams * tokens + on_weights) / ranks))
    return [*costs, ("Verifying", _VERIFYING * sparsity)]
