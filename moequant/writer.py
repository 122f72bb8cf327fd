"""Laying a quantized model out on disk: a shard for each layer, shards for all else, and the config last."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from moequant.checkpoint.card import model_card
from moequant.checkpoint.manifest import MANIFEST, file_sha256
from moequant.checkpoint.output import OutputFolder
from moequant.checkpoint.reader import Weight
from moequant.checkpoint.schemes import Targets
from moequant.checkpoint.side_files import side_files
from moequant.checkpoint.tensor_files import INDEX, TensorFiles
from moequant.models.stored import StoredModel, disk_name, expert_modules
from moequant.packing import PackedWeight
from moequant.plan import Plan

_SHARD_SIZE = 2_000_000_000  # bytes, of the shards that hold carried tensors


class Writer:
    def __init__(self, folder: OutputFolder, model: StoredModel, plan: Plan) -> None:
        self._folder, self._model, self._plan = folder, model, plan
        self._architecture = model.architecture
        self._side_files, self.left_behind = side_files(model.checkpoint)
        self._carried = model.carried_tensors()
        self._carried_shards = list(self._split_carried())
        self._shard_count = len(self._architecture.layers) + 1 + len(self._carried_shards)

    def write_layer(self, index: int, weights: Mapping[str, Weight]) -> None:
        tensors: dict[str, Weight] = {}
        for name, weight in self._matrices(weights):
            parts = self._plan.format.encode(weight) if isinstance(weight, PackedWeight) else {"": weight}
            stem = name.removesuffix("weight") if isinstance(weight, PackedWeight) else name
            tensors |= {f"{self._model.prefix}layers.{index}.{stem}{suffix}": part for suffix, part in parts.items()}
        self._write_shard(index, tensors)

    def finish(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """Write all that is not a layer. Returns the manifest, completed with the files' size and hashes.

        The config waits in the work folder, as `staged_config`, until the output has passed its check.
        """
        folder, model, first = self._folder, self._model, len(self._architecture.layers)
        self._write_shard(first, {model.outer_names[name]: weight for name, weight in model.outer().items()})
        for number, names in enumerate(self._carried_shards, first + 1):
            self._write_shard(number, {name: model.checkpoint.read(name) for name in names})
        for name, path in self._side_files.items():
            folder.copy(path, name)

        shards = [self._shard_name(number) for number in range(self._shard_count)]
        written = TensorFiles(folder.path, shards)
        index = {
            "metadata": {"total_size": sum(entry.size for entry in written.entries.values())},
            "weight_map": {name: entry.file for name, entry in written.entries.items()},
        }
        folder.write_json(folder.path / INDEX, index)
        hashed = shards + [name for name in self._side_files if not name.endswith(".md")]
        manifest = manifest | {"size": written.size, "sha256": {s: file_sha256(folder.path / s) for s in hashed}}
        folder.write_json(folder.path / MANIFEST, manifest, indent=None)
        folder.write_text(folder.path / "README.md", model_card(manifest, folder.path, model.checkpoint.folder))
        folder.write_json(folder.staged_config, self._config())
        return manifest

    def _matrices(self, weights: Mapping[str, Weight]) -> Iterator[tuple[str, Weight]]:
        """Each weight under its name on disk, with the experts one by one."""
        architecture, width = self._architecture, self._architecture.expert_width
        for name, weight in weights.items():
            if name not in (architecture.gate_up, architecture.down):
                yield disk_name(architecture, name), weight
        if architecture.down in weights:
            gate_up, down = weights[architecture.gate_up], weights[architecture.down]
            for expert in range(architecture.num_experts):
                names = (f"{module}.weight" for module in expert_modules(architecture, expert))
                yield from zip(names, (gate_up[expert, :width], gate_up[expert, width:], down[expert]), strict=True)

    def _write_shard(self, number: int, tensors: Mapping[str, Weight]) -> None:
        plain = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
        self._folder.write_tensors(self._folder.path / self._shard_name(number), plain)

    def _shard_name(self, number: int) -> str:
        return f"model-{number + 1:05d}-of-{self._shard_count:05d}.safetensors"

    def _split_carried(self) -> Iterator[list[str]]:
        names, size = [], 0
        for name in self._carried:
            names.append(name)
            size += self._model.checkpoint.tensors.entries[name].size
            if size > _SHARD_SIZE:
                yield names
                names, size = [], 0
        if names:
            yield names

    def _config(self) -> dict[str, Any]:
        config = copy.deepcopy(self._model.config)
        (config.get("text_config") or {}).pop("quantization_config", None)
        return config | {"quantization_config": self._plan.format.config(self._targets())}

    def _targets(self) -> Targets:
        architecture, plan = self._architecture, self._plan
        layers = range(len(architecture.layers)) if plan.dense else ()
        dense = {module for index in layers for module in architecture.dense_shapes(index)}
        routers = {architecture.router, disk_name(architecture, f"{architecture.router}.").rstrip(".")}
        matrices = {
            disk_name(architecture, name).removesuffix(".weight")
            for layer in architecture.layers
            for name, weight in layer.named_parameters()
            if name.endswith(".weight") and weight.ndim > 1
        }
        return Targets(
            plan.experts,
            plan.dense,
            expert_modules=[name for e in range(architecture.num_experts) for name in expert_modules(architecture, e)],
            dense_modules=sorted(dense),
            plain_modules=sorted(matrices - dense - routers),
            routers=sorted(routers),
            moe_layers=architecture.moe_layers,
            carried_parts=self._carried_parts(),
        )

    def _carried_parts(self) -> list[str]:
        """The sub-models that come through unquantized: "layers.61", "mtp", "visual"."""
        parts = set()
        for name in self._carried:
            path = name.removeprefix(self._model.prefix).removeprefix("model.")
            if layer := re.match(r"layers\.(\d+)", path):
                if int(layer[1]) >= len(self._architecture.layers):
                    parts.add(layer[0])
            else:
                parts.add(path.split(".")[0])
        return sorted(parts - {"lm_head", "language_model"})
