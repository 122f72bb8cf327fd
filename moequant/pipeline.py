"""The one loop: read a layer, calibrate it, solve it, write it, drop it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moequant.calibration.stream import CalibrationStream
from moequant.checkpoint.formats import FORMAT
from moequant.checkpoint.hub import read_json
from moequant.checkpoint.output import OutputFolder, require_free
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.evaluation.verification import Verification, verify_checkpoint
from moequant.job import Job, open_source, prepare_job
from moequant.models.streamed import StreamedModel
from moequant.plan import make_plan
from moequant.progress import SILENT, Progress
from moequant.recipe import DEFAULT_RECIPE, load_recipe
from moequant.resources import require_room
from moequant.solver.layer import quantized_sites, solve_layer
from moequant.writer import Writer


@dataclass(frozen=True)
class Result:
    path: Path
    manifest: dict[str, Any]
    verification: Verification


def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    recipe: str | Path = DEFAULT_RECIPE,
    data: str | Path | Sequence[str | Path] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    group_size: int | None = None,
    dense_bits: int | None = None,
    tp: int = 1,
    format: str = FORMAT.name,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    progress: Progress = SILENT,
) -> Result:
    """Write a 4-bit copy of `model`, a Hub name or a folder, and verify it. The options are the command's.

    Raises MoequantError for bad input and for a result that fails its check. Calling it again with the same arguments
    resumes an interrupted run.
    """
    settings = load_recipe(recipe).overridden(group_size=group_size, dense_bits=dense_bits)
    source = open_source(model)
    path = Path(output or source.checkpoint.default_output).expanduser()
    if ".." in path.parts:  # "new/../model" does not exist yet, but would be the model once "new" was made
        path = path.resolve()
    require_free(path)
    plan = make_plan(source.architecture, settings, tp, samples, seq_len, format)
    with OutputFolder.claim(path) as folder:
        job = prepare_job(source, plan, Path(recipe).stem, data, device, trust_remote_code, progress)
        writer = Writer(folder, job.model, plan)
        folder.bind(job.fingerprint())
        require_room(job, path)
        progress.note(str(job))
        if writer.left_behind:
            progress.note(f"Not part of the model, so not copied: {', '.join(writer.left_behind[:12])}.")
        layers = _quantize_layers(job, folder, writer, progress)
        manifest = writer.finish(job.manifest() | {"layers": layers})
        written = Checkpoint(path, folder.staged_config)
        try:
            verification = verify_checkpoint(written, source.checkpoint, job.device, trust_remote_code, progress)
        except MoequantError as error:
            raise MoequantError(
                f"{error}. It is left without its config, so that no engine loads it. Delete it, and try "
                f"{DEFAULT_RECIPE} with --dense-bits 16, --group-size 32 or broader --data"
            ) from error
    return Result(path, manifest, verification)


def _quantize_layers(job: Job, folder: OutputFolder, writer: Writer, progress: Progress) -> list[dict[str, Any]]:
    """Returns each layer's report. A layer counts as done once its report is on disk."""
    model, plan, architecture = job.model, job.plan, job.model.architecture
    reports = [folder.work / f"report-{index}.json" for index in range(len(architecture.layers))]
    remaining = range(sum(report.exists() for report in reports), len(reports))
    if remaining.start:
        progress.note(f"Resuming: {remaining.start} of {len(reports)} layers are done.")
    stream = None
    if job.data and remaining:
        ids = torch.cat([windows.ids for windows in job.data])
        stream = CalibrationStream(StreamedModel(model, job.device), ids, plan.recipe.stages, folder)
        stream.start(remaining.start, plan.dense is not None, progress)

    for index in progress.track(remaining, "Quantizing layers"):
        weights = model.source_layer(index)
        statistics = stream.observe(index, weights, quantized_sites(architecture, index, plan)) if stream else None
        curvature = stream.curvature(index) if stream else {}
        solved, report = solve_layer(
            architecture, index, weights, statistics, curvature, plan, model.checkpoint.dtype, job.device
        )
        writer.write_layer(index, solved)
        folder.write_json(reports[index], report)
        del weights, statistics, curvature, solved  # before the next layer is read
        if stream:
            stream.forget(index)
    return [read_json(report) for report in reports]
