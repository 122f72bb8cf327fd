"""What a manifest says was done to a source beyond rounding. The weights must bear it out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moequant.algorithms.rotation import Rotation
from moequant.checkpoint.manifest import MANIFEST
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.pruned import Pruned
from moequant.models.rotated import Rotated
from moequant.models.source import ModelSource
from moequant.models.written import as_written


@dataclass(frozen=True)
class Changes:
    rotation: Rotation | None
    dropped: int
    kept: dict[int, list[int]]  # by layer, the source's numbers of the experts that a pruned model has
    may_fold: bool  # without a manifest too, since the weights themselves show a fold's scales
    may_rotate_values: bool
    is_refitted: bool

    @classmethod
    def of(cls, manifest: dict[str, Any], source: Architecture, folder: Path) -> "Changes":
        """`manifest` is empty if there is none."""
        seed, order = manifest.get("rotation_seed"), manifest.get("rotation_order")
        dropped, experts = manifest.get("pruned_experts", 0), set(range(source.num_experts))
        listed = {
            layer["index"]: layer["pruning"]["kept"] for layer in manifest.get("layers", ()) if "pruning" in layer
        }
        kept = {index: listed.get(index, []) for index in source.moe_layers if dropped}
        fault = None
        if any(not 0 < len(each) == len(experts & {*each}) == len(experts) - dropped for each in kept.values()):
            fault = "the kept experts do not add up"
        if order is not None and sorted(order) != list(range(source.hidden_size)):
            fault = "rotation_order is no order of the channels"
        if fault:
            raise MoequantError(f"{folder / MANIFEST} is damaged, or is of another source: {fault}")
        rotation = None if seed is None else Rotation(source.hidden_size, seed, order)
        stages = manifest["recipe"]["stages"] if manifest else {"awq": {}}
        rotates_values = "rotate" in stages and bool(manifest["schemes"]["dense"] or manifest.get("target_size"))
        return cls(rotation, dropped, kept, "awq" in stages, rotates_values, "refit" in stages)

    def apply(self, source: ModelSource, device: torch.device) -> ModelSource:
        """The source as it is written: its config, and the tensors that are in no layer."""
        written = as_written(source)
        written = Rotated(written, self.rotation, False, 0, device) if self.rotation else written
        return Pruned(written, self.dropped) if self.dropped else written
