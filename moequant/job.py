"""Everything that a run starts from: the model as it will be written, the plan, and the calibration tokens."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from moequant.calibration.documents import read_documents
from moequant.calibration.windows import BUNDLED, HELD_OUT, SELF, WindowReader, Windows
from moequant.checkpoint.manifest import FORMAT_VERSION, library_versions
from moequant.checkpoint.reader import Checkpoint, is_finite
from moequant.errors import MoequantError
from moequant.models.granite import as_written
from moequant.models.rotated import Rotated, residual_obstacle, values_obstacle
from moequant.models.stored import StoredModel
from moequant.plan import Plan
from moequant.progress import Progress
from moequant.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Job:
    model: StoredModel
    plan: Plan
    recipe_name: str
    data: list[Windows]
    rotation_seed: int | None  # if the residual stream is rotated
    device: torch.device
    ranks: Ranks

    def __str__(self) -> str:
        architecture, plan = self.model.architecture, self.plan
        dense = (
            f", dense matrices in {plan.dense.bits} bits with groups of {plan.dense.group_size}" if plan.dense else ""
        )
        tokens = f" on {sum(each.ids.numel() for each in self.data):,} tokens" if self.data else ""
        place = f"{self.ranks.count} {self.device.type} ranks" if self.ranks.count > 1 else self.device
        return (
            f"{len(architecture.moe_layers)} layers of {architecture.num_experts} experts in 4 bits with groups of "
            f"{plan.experts.group_size}{dense}; {self.recipe_name}{tokens}, on {place}."
        )

    def manifest(self) -> dict[str, Any]:
        """The part of the manifest that is known before the run. It names no local path, as it may be published."""
        source, plan = self.model.checkpoint, self.plan
        return {
            "format_version": FORMAT_VERSION,
            "versions": library_versions(),
            "format": plan.format.name,
            "model_type": self.model.config["model_type"],
            "source": {
                "name": source.short_name,
                "revision": source.revision,
                "model_type": source.config["model_type"],
                "size": source.tensors.size,
            },
            "recipe_name": self.recipe_name,
            "recipe": plan.recipe.as_dict(),
            "schemes": {"experts": asdict(plan.experts), "dense": asdict(plan.dense) if plan.dense else None},
            "tensor_parallel": plan.tp,
            "rotation_seed": self.rotation_seed,
            "data": [
                {
                    "source": Path(each.source).name if Path(each.source).expanduser().exists() else each.source,
                    "rows": len(each.ids),
                    "tokens": each.ids.numel(),
                    "sha256": each.sha256,
                }
                for each in self.data
            ],
        }

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank. Each machine may have its own copy of the source, under any name."""
        manifest, source = self.manifest(), self.model.checkpoint
        del manifest["data"]  # it comes from rank 0
        return manifest | {"source": source.tensors.size, "config": source.config}

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for an interrupted run to be continued."""
        source = self.model.checkpoint
        changed = {file: (source.folder / file).stat().st_mtime_ns for file in source.tensors.files}
        machine = {"device": self.device.type, "ranks": self.ranks.count}
        return self.manifest() | {"config": source.config, "weights": changed} | machine


def open_source(name: str | Path) -> StoredModel:
    """The model to quantize, checked from its config before any weight is fetched."""
    checkpoint = Checkpoint(name)
    if checkpoint.is_quantized:
        raise MoequantError(
            f"{name} is already quantized ({checkpoint.quantization.get('quant_method')}); start from its bf16, fp16 "
            "or FP8 original"
        )
    return as_written(StoredModel(checkpoint))


def prepare_job(
    source: StoredModel,
    plan: Plan,
    recipe_name: str,
    data: str | Path | Sequence[str | Path] | None,
    device: str | torch.device | None,
    trust_remote_code: bool,
    progress: Progress,
    ranks: Ranks = ALONE,
) -> Job:
    chosen = ranks.take_device(device)
    sources = [str(each) for each in ([data] if isinstance(data, str | Path) else data or ())]
    ranks.from_first(lambda: _check_sources(sources, plan))  # before the weights are downloaded
    source.used_tensors()  # fails if any is missing
    for name, weight in source.outer().items():
        if not is_finite(weight):
            raise MoequantError(f"{name} of the source holds NaN or infinity")
    reader = WindowReader(source, chosen, trust_remote_code)
    windows = ranks.from_first(lambda: _calibration_data(reader, sources, plan, progress))
    if source.checkpoint.has_tokenizer:
        source.checkpoint.tokenizer(trust_remote_code)  # the final check needs it: fail now, not after the run
    model, seed = _rotated(source, plan, chosen, progress)
    job = Job(model, plan, recipe_name, windows, seed, chosen, ranks)
    ranks.require_same(job.settings())
    return job


def _check_sources(sources: list[str], plan: Plan) -> None:
    if sources and not plan.recipe.needs_data:
        raise MoequantError("this recipe uses no data; drop --data, or choose per-expert-awq or per-expert-gptq")
    if HELD_OUT in sources:
        raise MoequantError(f"`{HELD_OUT}` is kept for evaluation; calibrate on `{BUNDLED}` or your own text")
    for source in sources:
        if source not in (BUNDLED, SELF) and next(read_documents(source), None) is None:
            raise MoequantError(f"the data source {source} is empty")


def _calibration_data(reader: WindowReader, sources: list[str], plan: Plan, progress: Progress) -> list[Windows]:
    if not plan.recipe.needs_data:
        return []
    windows = reader.mix(sources or [BUNDLED], plan.samples, plan.seq_len)
    found, wanted = sum(each.ids.numel() for each in windows), plan.samples * plan.seq_len
    if found < wanted:
        progress.warn(
            f"the data gives only {found:,} of the {wanted:,} tokens wanted for calibration; add more with --data "
            f"(`--data {BUNDLED}` mixes in the bundled corpus)"
        )
    return windows


def _rotated(
    source: StoredModel, plan: Plan, device: torch.device, progress: Progress
) -> tuple[StoredModel, int | None]:
    if not (rotate := plan.recipe.stages.rotate):
        return source, None
    residual, values = rotate.residual, rotate.values and plan.dense is not None  # unquantized values gain nothing
    if residual and (obstacle := residual_obstacle(source)):
        progress.warn(f"the residual stream is not rotated: {obstacle}")
        residual = False
    if values and (obstacle := values_obstacle(source.architecture)):
        progress.note(f"Attention's values are not rotated: {obstacle}.")
        values = False
    return Rotated(source, residual, values, rotate.seed, device), rotate.seed if residual else None
