"""Settling the schemes of a run that has a size budget."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from moequant.calibration.backprop import Backprop, spread_rows
from moequant.checkpoint.hub import read_json
from moequant.checkpoint.output import OutputFolder
from moequant.errors import MoequantError
from moequant.formats.targets import Part
from moequant.models.streamed import StreamedModel
from moequant.pipeline.job import Job
from moequant.pipeline.resources import can_overlap
from moequant.planning.budget import best_plan, choices, estimated_loss
from moequant.planning.footprint import folder_limit
from moequant.planning.plan import Losses
from moequant.progress import Progress
from moequant.schemes.scheme import Scheme
from moequant.solver.sensitivity import PROBED_TOKENS, measure_losses
from moequant.system.sizes import format_size


def fit_to_budget(job: Job, folder: OutputFolder, progress: Progress) -> Job:
    """The job with the schemes that lose the least within its budget. A resumed run chooses as the first one did."""
    record = folder.work / "losses.json"
    schemes = {
        part: packed
        for choice in choices(job.model, job.plan)
        for part in choice.parts
        if (packed := list(filter(None, choice.sizes)))
    }
    if not job.ranks.from_first(record.exists):
        losses = _measure(job, schemes, folder, progress)
        rows = {str(part): {scheme.name: loss for scheme, loss in each.items()} for part, each in losses.items()}
        job.ranks.from_first(lambda: folder.write_json(record, rows, indent=None))
    rows = job.ranks.from_first(lambda: read_json(record))
    losses = {
        part: {scheme: row[scheme.name] for scheme in schemes[part]} for part in schemes if (row := rows.get(str(part)))
    }
    plan = best_plan(job.model, job.plan, losses)
    # Only a ratio is shown: the estimate leaves out changed routing, and is itself too low.
    share = estimated_loss(plan, losses) / max(estimated_loss(job.plan, losses), 1e-30)
    assert plan.budget
    progress.note(
        f"Plan: at most {format_size(folder_limit(job.model, plan))} of the {format_size(plan.budget.size)} allowed. "
        f"Its rounding error is estimated at {share:.0%} of that with every part at its smallest."
    )
    return replace(job, plan=plan)


def require_within_budget(job: Job, folder: OutputFolder) -> None:
    if not job.plan.budget:
        return
    files = [path for path in folder.path.rglob("*") if path.is_file() and folder.work not in path.parents]
    size = sum(path.stat().st_size for path in (*files, folder.staged_config))
    if size > job.plan.budget.size:
        raise MoequantError(
            f"{folder.path} came to {size:,} bytes, over the {job.plan.budget.size:,} of --target-size, and is left "
            "without its config; delete it, and ask for a little less"
        )


def _measure(job: Job, schemes: Mapping[Part, Sequence[Scheme]], folder: OutputFolder, progress: Progress) -> Losses:
    whole = job.model.unpruned
    ids = spread_rows(job.ids, PROBED_TOKENS * whole.architecture.hidden_size)
    backprop = Backprop(StreamedModel(whole, job.device), ids, folder, job.ranks, can_overlap(job), progress)
    return measure_losses(backprop, schemes, job.plan.recipe.stages)
