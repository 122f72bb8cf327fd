"""Laying a quantized model out on disk: a shard for each layer, shards for all else, and the config last."""

import copy
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from moequant.checkpoint.card import model_card
from moequant.checkpoint.hub import read_json
from moequant.checkpoint.manifest import MANIFEST, file_hashes
from moequant.checkpoint.output import OutputFolder
from moequant.checkpoint.reader import Weight
from moequant.checkpoint.side_files import side_files
from moequant.checkpoint.tensor_files import INDEX, TensorFiles
from moequant.formats.quantization_config import quantization_hash
from moequant.formats.targets import EXPERTS, HEAD, Targets
from moequant.models.source import EMBEDDING, ModelSource
from moequant.models.stored import disk_name, expert_modules
from moequant.models.written import needs_head_copy
from moequant.planning.footprint import stores_head_copy
from moequant.planning.plan import Plan
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Scheme

_SHARD_SIZE = 2_000_000_000  # bytes, of the shards that hold passthrough tensors
_MARLIN_WIDTH = 64


class Writer:
    def __init__(self, folder: OutputFolder, model: ModelSource, plan: Plan) -> None:
        self._folder, self._model, self._plan = folder, model, plan
        self._architecture = model.architecture
        self._side_files, self.left_behind = side_files(model.checkpoint)
        self._copies_head = stores_head_copy(model, plan)
        self._passthrough = model.passthrough_tensors()
        self._passthrough_shards = list(self._split_passthrough())
        count = len(self._architecture.layers) + 1 + len(self._passthrough_shards)
        self._shards = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]

    def write_layer(self, index: int, weights: Mapping[str, Weight]) -> None:
        layer = f"{self._model.prefix}layers.{index}."
        self._write_shard(index, {layer + name: weight for name, weight in self._matrices(index, weights)})

    def write_rest(self, head: PackedWeight | None) -> None:
        """All weights that are in no layer, and the files that make a checkpoint of them.

        The config waits in the work folder, as `staged_config`, until the output has passed its check.
        """
        folder, model, first = self._folder, self._model, len(self._architecture.layers)
        non_layer = model.non_layer() | ({f"{HEAD}.weight": head} if head else {})
        non_layer = {model.non_layer_names[name]: weight for name, weight in non_layer.items()}
        if self._copies_head:
            embedding = non_layer[model.non_layer_names[EMBEDDING]]
            assert isinstance(embedding, Tensor)
            non_layer[f"{HEAD}.weight"] = embedding.clone()
            del embedding
        self._write_shard(first, non_layer)
        del non_layer
        for number, names in enumerate(self._passthrough_shards, first + 1):
            self._write_shard(number, {name: model.checkpoint.read(name) for name in names})
        for name, path in self._side_files.items():
            folder.copy(path, name)
        written = TensorFiles(folder.path, self._shards)
        index = {
            "metadata": {"total_size": sum(entry.size for entry in written.entries.values())},
            "weight_map": {name: entry.file for name, entry in written.entries.items()},
        }
        folder.write_json(folder.path / INDEX, index)
        folder.write_json(folder.staged_config, self._config())

    def describe(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """Write the manifest, completed with the files' size and hashes, and the card. Returns the former."""
        folder = self._folder
        hashed = self._shards + [name for name in self._side_files if not name.endswith(".md")]
        size = sum((folder.path / name).stat().st_size for name in self._shards)
        manifest = manifest | {
            "size": size,
            "sha256": file_hashes(folder.path, hashed),
            "quantization_sha256": quantization_hash(read_json(folder.staged_config).get("quantization_config")),
            "sglang_flags": self._sglang_flags(),
        }
        folder.write_json(folder.path / MANIFEST, manifest, indent=None)
        folder.write_text(folder.path / "README.md", model_card(manifest, folder.path, self._model.checkpoint.folder))
        return manifest

    def record_source(self, manifest: dict[str, Any], checksums: Sequence[str]) -> dict[str, Any]:
        """Add to the manifest the source's checksums, which `verify` has worked out as it read every layer."""
        manifest = manifest | {"source_checksums": list(checksums)}
        self._folder.write_json(self._folder.path / MANIFEST, manifest, indent=None)
        return manifest

    def _sglang_flags(self) -> list[str] | None:
        """What `sglang serve` needs that no config can say. None if it cannot serve the output."""
        architecture, tp = self._architecture, self._plan.tp
        # Its Marlin kernel takes an expert's width in multiples of 64. Expert parallelism keeps the width whole.
        is_packed, width = bool(self._plan.experts), architecture.expert_width
        if self._lacks_sglangs_head or (is_packed and width % _MARLIN_WIDTH):
            return None
        flags = ["--tp-size", str(tp)] if tp > 1 else []
        flags += ["--ep-size", str(tp)] if is_packed and width % (_MARLIN_WIDTH * tp) else []
        # It may load a shared expert as one more routed expert, without asking whether the two are packed alike.
        names = architecture.layers[architecture.moe_layers[0]].state_dict()
        return flags + ["--disable-shared-experts-fusion"] * (is_packed and any("shared_" in name for name in names))

    def _matrices(self, index: int, weights: Mapping[str, Weight]) -> Iterator[tuple[str, Weight]]:
        """Each weight under its name on disk, with the experts one by one."""
        architecture = self._architecture
        for name, weight in weights.items():
            if name not in (architecture.gate_up, architecture.down):
                yield disk_name(architecture, name), weight
        if not (experts := architecture.specs[index].experts):
            return
        gate_up, down = weights[architecture.gate_up], weights[architecture.down]
        if isinstance(gate_up, Tensor) and isinstance(down, Tensor) and architecture.family.plain_experts_transposed:
            yield from ((architecture.gate_up, gate_up.mT), (architecture.down, down.mT))
            return
        for expert in range(architecture.num_experts):
            names = (f"{module}.weight" for module in expert_modules(architecture, expert))
            yield from zip(names, (*(gate_up[expert, rows] for rows in experts.rows), down[expert]), strict=True)

    def _write_shard(self, number: int, weights: Mapping[str, Weight]) -> None:
        tensors: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if isinstance(weight, PackedWeight):
                parts = self._plan.format.encode(weight)
                tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
            else:
                tensors[name] = weight
        self._folder.write_tensors(self._folder.path / self._shards[number], tensors)

    def _split_passthrough(self) -> Iterator[list[str]]:
        names, size = [], 0
        for name in self._passthrough:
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
        if not self._plan.experts:
            return {key: value for key, value in config.items() if key != "quantization_config"}
        return config | {"quantization_config": self._plan.format.config(self._targets())}

    def _targets(self) -> Targets:
        architecture, plan = self._architecture, self._plan
        schemes: dict[str, dict[int, Scheme | None]] = {}
        for part, scheme in plan.schemes.items():
            if part.layer is not None:
                schemes.setdefault(part.module, {})[part.layer] = scheme
        experts = {index: scheme for index, scheme in schemes.pop(EXPERTS).items() if scheme}
        dense = {module: schemes[module] for module in sorted(schemes) if any(schemes[module].values())}
        routers = {architecture.router, disk_name(architecture, f"{architecture.router}.").rstrip(".")}
        matrices = [
            {
                disk_name(architecture, name).removesuffix(".weight")
                for name, weight in layer.named_parameters()
                if name.endswith(".weight") and weight.ndim > 1
            }
            for layer in architecture.layers
        ]
        return Targets(
            experts=experts,
            dense=dense,
            head=plan.head,
            expert_modules=[name for e in range(architecture.num_experts) for name in expert_modules(architecture, e)],
            plain_modules=sorted(set().union(*matrices) - dense.keys() - routers),
            plain_parts=[self._plain_parts(index, each) for index, each in enumerate(matrices)],
            routers=sorted(routers),
            passthrough_parts=self._passthrough_parts(),
            experts_are_linears=architecture.family.scales_expert_input,
            bars_sglang=self._lacks_sglangs_head,
        )

    @property
    def _lacks_sglangs_head(self) -> bool:
        return needs_head_copy(self._architecture) and not self._copies_head

    def _plain_parts(self, index: int, matrices: Collection[str]) -> set[str]:
        """The largest modules of a layer that hold some of its matrices, and none that is packed."""
        architecture = self._architecture
        packed = [module for module in architecture.dense_shapes(index) if self._plan.scheme(index, module)]
        packed += [disk_name(architecture, architecture.experts)] if index in architecture.moe_layers else []
        mixed = {part for module in packed for part in _ancestors(module)}
        return {next(part for part in _ancestors(each) if part not in mixed) for each in matrices if each not in mixed}

    def _passthrough_parts(self) -> list[str]:
        """The sub-models that come through unquantized: "layers.61", "mtp", "visual"."""
        parts = set()
        for name in self._passthrough:
            path = name.removeprefix(self._model.prefix).removeprefix("model.")
            if layer := re.match(r"layers\.(\d+)", path):
                if int(layer[1]) >= len(self._architecture.layers):
                    parts.add(layer[0])
            else:
                parts.add(path.split(".")[0])
        return sorted(parts - {"lm_head", "language_model"})


def _ancestors(module: str) -> Iterator[str]:
    """From the outermost to the module itself."""
    return itertools.accumulate(module.split("."), "{}.{}".format)
