"""The one loop: read a layer, calibrate it, solve it, write it, drop it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moequant.calibration.refitting import RefittingStream
from moequant.calibration.stream import CalibrationStream
from moequant.checkpoint.hub import read_json
from moequant.checkpoint.output import OutputFolder, require_free
from moequant.checkpoint.reader import Checkpoint, Weight
from moequant.errors import MoequantError
from moequant.formats.compressed_tensors import FORMAT
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.pipeline.fitting import fit_to_budget, require_within_budget
from moequant.pipeline.job import Job, open_source, prepare_job
from moequant.pipeline.passes import passes
from moequant.pipeline.resources import can_overlap, place_activations, require_room, resume_points, saved_inputs
from moequant.pipeline.writer import Writer
from moequant.planning.plan import make_budget, make_plan
from moequant.progress import MUTE, SILENT, Progress
from moequant.recipe import Need, load_recipe
from moequant.schemes.packing import PackedWeight
from moequant.solver.head import solve_head
from moequant.solver.layer import LayerState, quantized_sites, solve_layer
from moequant.system.numerics import pinned_numerics
from moequant.system.options import DEFAULT_RECIPE
from moequant.system.overlap import Background
from moequant.system.ranks import Ranks
from moequant.verification.damage import measure_damage
from moequant.verification.verify import Verification, verify_checkpoint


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
    expert_bits: int | None = None,
    target_size: str | int | None = None,
    mixed_experts: bool = False,
    prune: float | None = None,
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
    with pinned_numerics(), Ranks.join() as ranks:
        progress = progress if ranks.is_first else MUTE
        settings = load_recipe(recipe).overridden(
            prune, group_size=group_size, dense_bits=dense_bits, expert_bits=expert_bits
        )
        budget = make_budget(target_size, mixed_experts, settings, dense_bits)
        source = open_source(model)
        path = Path(output or source.checkpoint.default_output).expanduser()
        if ".." in path.parts:  # "new/../model" does not exist yet, but would be the model once "new" was made
            path = path.resolve()
        ranks.from_first(lambda: require_free(path))
        plan = make_plan(source.architecture, settings, tp, samples, seq_len, format, budget)
        with OutputFolder.claim(path, ranks) as folder:
            job = prepare_job(source, plan, Path(recipe).stem, data, device, trust_remote_code, progress, ranks)
            ranks.from_first(lambda: folder.bind(job.fingerprint()))
            require_room(job, path)
            progress.expect(passes(job), len(job.model.architecture.layers))
            if budget:
                job = fit_to_budget(job, folder, progress)
                require_room(job, path)
            writer = Writer(folder, job.model, job.plan)
            progress.note(str(job))
            if writer.left_behind:
                progress.note(f"Not part of the model, so not copied: {', '.join(writer.left_behind[:12])}.")
            layers, head = _quantize_layers(job, folder, writer, progress)
            ranks.from_first(lambda: writer.write_rest(head))
            return ranks.from_first(lambda: _conclude(job, folder, writer, layers, trust_remote_code, progress))


def _quantize_layers(
    job: Job, folder: OutputFolder, writer: Writer, progress: Progress
) -> tuple[list[dict[str, Any]], PackedWeight | None]:
    """Returns each layer's report, and the head if it is packed. A layer counts as done once its report is on disk."""
    model, plan, ranks, architecture = job.model, job.plan, job.ranks, job.model.architecture
    reports = [folder.work / f"report-{index}.json" for index in range(len(architecture.layers))]
    resumable, done = resume_points(job), ranks.from_first(lambda: sum(report.exists() for report in reports))
    remaining = range(max(index for index in resumable if index <= done), len(reports))
    if remaining.start:
        progress.note(f"Resuming: {remaining.start} of {len(reports)} layers are done.")
    stream, overlap, stages, dtype = None, can_overlap(job), plan.recipe.stages, model.checkpoint.dtype

    def commit(index: int, solved: dict[str, Weight], report: dict[str, Any]) -> None:
        writer.write_layer(index, solved)
        folder.write_json(reports[index], report)
        if stream and index + 1 in resumable:
            for finished in range(resumable[resumable.index(index + 1) - 1], index + 1):
                stream.forget(finished)

    with Background(overlap) as reading, Background(overlap or job.device.type != "cpu") as writing:
        if plan.recipe.needs_data and (remaining or plan.head):
            kind = RefittingStream if Need.SOURCE_STREAM in stages.needs else CalibrationStream
            streamed, placement = StreamedModel(model, job.device), place_activations(job)
            stream = kind(streamed, job.ids, stages, folder, ranks, writing, placement, saved_inputs(job))
            stream.start(remaining.start, plan.quantizes_dense, overlap, progress)
        layers = reading.read_ahead(partial(model.source_layer, device=job.device), remaining)
        for index in progress.track(remaining, "Quantizing layers"):
            weights, statistics, fisher, replay = next(layers), None, {}, None
            if stream:
                sites = quantized_sites(architecture, index, plan)
                replay = stream.replay(index) if sites else None
                statistics, fisher = stream.observe(index, weights, sites), stream.fisher(index)
            state = LayerState(architecture, index, weights, statistics, fisher, plan, dtype, job.device, ranks, replay)
            solved, report = solve_layer(state)
            del state, weights, statistics, fisher, replay  # before another layer is built or read
            if stream:
                stream.settle(index, solved)
            # A layer may count as done only when the one before it does, and every rank has saved the next one's input.
            writing.wait()
            ranks.barrier()
            if ranks.is_first:
                writing.start(commit, index, solved, report)
            del solved
    head = solve_head(model, stream, plan, job.device, ranks) if plan.head else None
    return ranks.from_first(lambda: [read_json(report) for report in reports]), head


def _conclude(
    job: Job,
    folder: OutputFolder,
    writer: Writer,
    layers: list[dict[str, Any]],
    trust_remote_code: bool,
    progress: Progress,
) -> Result:
    """Describe what has been written, and check it."""
    source, written, damage = job.model.checkpoint, Checkpoint(folder.path, folder.staged_config), []
    if job.plan.dropped:
        models = StoredModel(source), StoredModel(written)
        damage = measure_damage(*models, job.held_back, job.device, trust_remote_code, progress)
    manifest = writer.describe(job.manifest() | {"damage": damage, "layers": layers})
    try:
        verification = verify_checkpoint(written, source, job.device, trust_remote_code, progress)
    except MoequantError as error:
        remedy = "less pruning" if job.plan.dropped else f"{DEFAULT_RECIPE} with --dense-bits 16, --group-size 32"
        raise MoequantError(
            f"{error}. It is left without its config, so that no engine loads it. Delete it, and try {remedy} or "
            "broader --data"
        ) from error
    manifest = writer.record_source(manifest, verification.source_checksums)
    require_within_budget(job, folder)
    return Result(folder.path, manifest, verification)
