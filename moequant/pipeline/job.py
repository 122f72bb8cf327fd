"""Everything that a run starts from: the model as it will be written, the plan, and the calibration tokens."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from moequant.algorithms.rotation import Rotation
from moequant.checkpoint.adapters import adapter_folders
from moequant.checkpoint.hub import fetch_folder, is_at_hand
from moequant.checkpoint.manifest import FORMAT_VERSION, library_versions
from moequant.checkpoint.reader import Checkpoint, is_finite
from moequant.data.documents import read_documents
from moequant.data.windows import BUNDLED, HELD_OUT, SELF, WindowReader, Windows
from moequant.errors import MoequantError
from moequant.formats.fp8 import quantization_name
from moequant.formats.targets import describe_schemes
from moequant.models.pruned import Pruned
from moequant.models.rotated import Rotated, channels_by_gain, residual_obstacle, values_obstacle
from moequant.models.source import ModelSource
from moequant.models.stored import StoredModel
from moequant.models.trial import require_streamable
from moequant.models.written import as_written
from moequant.planning.budget import has_room_to_untie, require_possible, smallest_plan
from moequant.planning.plan import Plan
from moequant.progress import Progress
from moequant.runtime.generation_config import read_generation_config
from moequant.system.options import listed
from moequant.system.ranks import ALONE, Ranks
from moequant.system.sizes import counted

_HELD_BACK_ROWS = 2


@dataclass(frozen=True)
class Job:
    model: ModelSource
    plan: Plan
    recipe_name: str
    data: list[Windows]
    held_back: list[Windows]  # of the same sources, to measure what pruning costs
    rotation: Rotation | None  # of the residual stream
    device: torch.device
    ranks: Ranks

    @property
    def ids(self) -> torch.Tensor:
        return torch.cat([windows.ids for windows in self.data])

    def __str__(self) -> str:
        architecture, plan = self.model.architecture, self.plan
        tokens = f" on {self.ids.numel():,} tokens" if self.data else ""
        place = f"{self.ranks.count} {self.device.type} ranks" if self.ranks.count > 1 else self.device
        shape = f"{counted(len(architecture.moe_layers), 'layer')} of {architecture.num_experts} experts"
        lines = [f"{shape}; {self.recipe_name}{tokens}, on {place}."]
        if plan.dropped:
            total = architecture.num_experts + plan.dropped
            lines.append(f"  Pruning: {plan.dropped} of each layer's {total} experts are dropped.")
        return "\n".join([*lines, *(f"  {part}: {scheme}" for part, scheme in describe_schemes(plan.scheme_records()))])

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
            "schemes": plan.scheme_records(),
            "target_size": plan.budget and plan.budget.size,
            "pruned_experts": plan.dropped,
            "tensor_parallel": plan.tp,
            "rotation_seed": self.rotation and self.rotation.seed,
            "rotation_order": self.rotation and self.rotation.order,
            "data": [
                {
                    "source": _public_name(each.source),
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
        budget = self.plan.budget and asdict(self.plan.budget)
        return self.manifest() | {"config": source.config, "weights": changed, "budget": budget} | machine


def open_source(name: str | Path) -> ModelSource:
    """The model to quantize, checked from its config before any weight is fetched."""
    checkpoint = Checkpoint(name, dequantize=True)
    if checkpoint.is_quantized:
        raise MoequantError(
            f"{name} is already quantized ({quantization_name(checkpoint.quantization)}), says its config; start from "
            "its 16-bit original. If these weights are 16-bit, as after a merge, remove quantization_config from a "
            "local copy's config.json"
        )
    source = as_written(StoredModel(checkpoint))
    require_streamable(source)
    return source


def prepare_job(
    source: ModelSource,
    plan: Plan,
    recipe_name: str,
    data: str | Path | Sequence[str | Path] | None,
    device: str | torch.device | None,
    trust_remote_code: bool,
    progress: Progress,
    ranks: Ranks = ALONE,
) -> Job:
    chosen = ranks.take_device(device)
    sources = listed(data)
    ranks.from_first(lambda: _check_sources(sources, plan))  # before the weights are downloaded
    plan = replace(plan, source_names=ranks.from_first(lambda: tuple(map(_public_name, sources))))
    if not is_at_hand(name := source.checkpoint.name):
        if plan.budget:
            require_possible(source, plan)
        fetch_folder(name)
        source = open_source(name)  # again, since the weights may correct the config
    source.used_tensors()  # fails if any is missing
    read_generation_config(source.checkpoint)  # the final check needs it: fail now, not after the run
    if adapters := adapter_folders(source.checkpoint.folder):
        progress.warn(
            f"the adapter in the subfolder {adapters[0]} is not applied; merge it first, unless the weights include it"
        )
    if plan.budget:
        plan = smallest_plan(source, plan)
    for name, weight in source.non_layer().items():
        if not is_finite(weight):
            raise MoequantError(f"{name} of the source holds NaN or infinity")
    reader = WindowReader(source, chosen, trust_remote_code)
    windows, held_back = ranks.from_first(lambda: _calibration_data(reader, sources, plan, progress))
    if source.checkpoint.has_tokenizer:
        source.checkpoint.tokenizer(trust_remote_code)  # the final check needs it: fail now, not after the run
    if plan.recipe.stages.refit and not (family := source.architecture.family).adds_to_residual:
        progress.warn(f"nothing is refitted: {family.name} is not known to add its outputs to the residual stream")
        plan = replace(plan, recipe=plan.recipe.with_stages(refit=None))
    model, rotation = _rotated(source, plan, chosen, progress)
    if plan.dropped:
        model = Pruned(model, plan.dropped)
        if len(model.passthrough_tensors()) < len(source.passthrough_tensors()):
            progress.warn("the multi-token-prediction layers are left out, since their experts cannot be pruned alike")
    job = Job(model, plan, recipe_name, windows, held_back, rotation, chosen, ranks)
    ranks.require_same(job.settings())
    return job


def _check_sources(sources: list[str], plan: Plan) -> None:
    if sources and not plan.needs_data:
        raise MoequantError("this recipe uses no data; drop --data, or choose per-expert-awq or per-expert-gptq")
    if HELD_OUT in sources:
        raise MoequantError(f"`{HELD_OUT}` is kept for evaluation; calibrate on `{BUNDLED}` or your own text")
    for source in sources:
        if source not in (BUNDLED, SELF) and next(read_documents(source), None) is None:
            raise MoequantError(f"the data source {source} is empty")


def _calibration_data(
    reader: WindowReader, sources: list[str], plan: Plan, progress: Progress
) -> tuple[list[Windows], list[Windows]]:
    """The windows to calibrate on, and for pruning a few more of each source. The bundled one has held-out text."""
    if not plan.needs_data:
        return [], []
    own = [source for source in sources if source != BUNDLED and plan.dropped]
    windows, held_back = [], []
    for each in reader.mix(sources or [BUNDLED], plan.samples + _HELD_BACK_ROWS * len(own), plan.seq_len):
        rows = len(each.ids) - (min(_HELD_BACK_ROWS, len(each.ids) // 2) if each.source in own else 0)
        windows.append(Windows(each.source, each.ids[:rows]))
        held_back += [Windows(_public_name(each.source), each.ids[rows:])] if rows < len(each.ids) else []
    found, wanted = sum(each.ids.numel() for each in windows), plan.samples * plan.seq_len
    if found < wanted:
        progress.warn(
            f"the data gives only {found:,} of the {wanted:,} tokens wanted for calibration; add more with --data "
            f"(`--data {BUNDLED}` mixes in the bundled corpus)"
        )
    return windows, held_back


def _public_name(source: str) -> str:
    return Path(source).name if Path(source).expanduser().exists() else source


def _rotated(
    source: ModelSource, plan: Plan, device: torch.device, progress: Progress
) -> tuple[ModelSource, Rotation | None]:
    if not (rotate := plan.recipe.stages.rotate):
        return source, None
    residual, values = rotate.residual, rotate.values and plan.quantizes_dense  # unquantized values gain nothing
    if residual and (obstacle := residual_obstacle(source)):
        progress.warn(f"the residual stream is not rotated: {obstacle}")
        residual = False
    if residual and plan.budget and source.is_tied and not has_room_to_untie(source, plan):
        progress.note("The residual stream is not rotated: the bytes of an untied head buy more elsewhere.")
        residual = False
    if values and (obstacle := values_obstacle(source.architecture)):
        progress.note(f"Attention's values are not rotated: {obstacle}.")
        values = False
    order = channels_by_gain(source) if residual and rotate.by_gain else None
    rotation = Rotation(source.architecture.hidden_size, rotate.seed, order) if residual else None
    return Rotated(source, rotation, values, rotate.seed, device), rotation
