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
from moequant.checkpoint.reader import Checkpoint, Weight
from moequant.errors import MoequantError
from moequant.evaluation.verification import Verification, verify_checkpoint
from moequant.job import Job, open_source, prepare_job
from moequant.models.streamed import StreamedModel
from moequant.overlap import Background
from moequant.plan import make_plan
from moequant.progress import MUTE, SILENT, Progress
from moequant.ranks import Ranks
from moequant.recipe import DEFAULT_RECIPE, load_recipe
from moequant.resources import can_overlap, require_room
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
    resumes an interrupted run. Under torchrun every rank must call it, and all get the same result or error.
    """
    with Ranks.join() as ranks:
        progress = progress if ranks.is_first else MUTE
        settings = load_recipe(recipe).overridden(group_size=group_size, dense_bits=dense_bits)
        source = open_source(model)
        path = Path(output or source.checkpoint.default_output).expanduser()
        if ".." in path.parts:  # "new/../model" does not exist yet, but would be the model once "new" was made
            path = path.resolve()
        ranks.from_first(lambda: require_free(path))
        plan = make_plan(source.architecture, settings, tp, samples, seq_len, format)
        with OutputFolder.claim(path, ranks) as folder:
            job = prepare_job(source, plan, Path(recipe).stem, data, device, trust_remote_code, progress, ranks)
            writer = Writer(folder, job.model, plan)
            ranks.from_first(lambda: folder.bind(job.fingerprint()))
            require_room(job, path)
            progress.note(str(job))
            if writer.left_behind:
                progress.note(f"Not part of the model, so not copied: {', '.join(writer.left_behind[:12])}.")
            layers = _quantize_layers(job, folder, writer, progress)
            manifest = ranks.from_first(lambda: writer.finish(job.manifest() | {"layers": layers}))
            verification = ranks.from_first(lambda: _verify(job, folder, trust_remote_code, progress))
    return Result(path, manifest, verification)


def _quantize_layers(job: Job, folder: OutputFolder, writer: Writer, progress: Progress) -> list[dict[str, Any]]:
    """Returns each layer's report. A layer counts as done once its report is on disk."""
    model, plan, ranks, architecture = job.model, job.plan, job.ranks, job.model.architecture
    reports = [folder.work / f"report-{index}.json" for index in range(len(architecture.layers))]
    remaining = range(ranks.from_first(lambda: sum(report.exists() for report in reports)), len(reports))
    if remaining.start:
        progress.note(f"Resuming: {remaining.start} of {len(reports)} layers are done.")
    stream, overlap = None, can_overlap(job)
    if job.data and remaining:
        ids = torch.cat([windows.ids for windows in job.data])
        stream = CalibrationStream(StreamedModel(model, job.device), ids, plan.recipe.stages, folder, ranks)
        stream.start(remaining.start, plan.dense is not None, overlap, progress)

    def commit(index: int, solved: dict[str, Weight], report: dict[str, Any]) -> None:
        writer.write_layer(index, solved)
        folder.write_json(reports[index], report)
        if stream:
            stream.forget(index)

    with Background(overlap) as reading, Background(overlap) as writing:
        layers = reading.read_ahead(model.source_layer, remaining)
        for index in progress.track(remaining, "Quantizing layers"):
            weights, statistics, curvature = next(layers), None, {}
            if stream:
                statistics = stream.observe(index, weights, quantized_sites(architecture, index, plan))
                curvature = stream.curvature(index)
                writing.start(stream.save, index + 1)
            solved, report = solve_layer(
                architecture, index, weights, statistics, curvature, plan, model.checkpoint.dtype, job.device, ranks
            )
            # A layer may count as done only when the one before it does, and every rank has saved the next one's input.
            writing.wait()
            ranks.barrier()
            if ranks.is_first:
                writing.start(commit, index, solved, report)
            del weights, statistics, curvature, solved  # before the next layer is read
    return ranks.from_first(lambda: [read_json(report) for report in reports])


def _verify(job: Job, folder: OutputFolder, trust_remote_code: bool, progress: Progress) -> Verification:
    written = Checkpoint(folder.path, folder.staged_config)
    try:
        return verify_checkpoint(written, job.model.checkpoint, job.device, trust_remote_code, progress)
    except MoequantError as error:
        raise MoequantError(
            f"{error}. It is left without its config, so that no engine loads it. Delete it, and try "
            f"{DEFAULT_RECIPE} with --dense-bits 16, --group-size 32 or broader --data"
        ) from error
