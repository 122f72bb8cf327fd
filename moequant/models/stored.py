"""A checkpoint's weights under transformers' names, whichever way they lie on disk."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from moequant.checkpoint.reader import Checkpoint, Weight
from moequant.checkpoint.stale_config import HEADS, PREFIXES, has_own_head
from moequant.errors import MoequantError
from moequant.formats.fp8 import RUN_TIME_SCALE
from moequant.models.architecture import Architecture
from moequant.models.source import ModelSource
from moequant.schemes.packing import PackedWeight
from moequant.system.devices import HOST


def disk_name(architecture: Architecture, name: str) -> str:
    """How a name within a layer is spelled on disk."""
    for in_memory, on_disk in architecture.family.renames:
        name = name.replace(in_memory, on_disk)
    return name


def expert_modules(architecture: Architecture, expert: int) -> list[str]:
    """One expert's gate, up and down on disk, within its layer."""
    experts = disk_name(architecture, f"{architecture.experts}.")
    return [f"{experts}{expert}.{projection}" for projection in architecture.family.projections]


class StoredModel(ModelSource):
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture | None = None) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.architecture = architecture or Architecture(self.config, checkpoint.name)

    @cached_property
    def prefix(self) -> str:
        for prefix in PREFIXES:
            if any(name.startswith(f"{prefix}layers.0.") for name in self.checkpoint.tensors.entries):
                return prefix
        names = self.checkpoint.tensors.entries
        example = next((name for name in names if "layers." in name), None) or next(iter(names), None)
        found = f"its own are named like {example}" if example else "its files hold none at all"
        raise MoequantError(f"{self.checkpoint.name} has no tensors under model.layers.0; {found}")

    def non_layer(self, skip: Iterable[str] = ()) -> dict[str, Weight]:
        shapes = self.architecture.non_layer_tensors
        return {
            name: self._read(disk, shapes[name].shape)
            for name, disk in self.non_layer_names.items()
            if name not in skip
        }

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for name, expected in self.architecture.layers[index].state_dict().items():
            names = self._layer_names(index, name)
            if not expected.numel() and not self.checkpoint.parts(names[0]):  # of a shared expert with no width
                weights[name] = torch.empty(expected.shape, dtype=self.checkpoint.dtype)
            elif name not in (self.architecture.gate_up, self.architecture.down):
                weights[name] = self._read(names[0], expected.shape)
            elif len(names) == 1 and ".experts.0." not in names[0]:
                weights[name] = self._read_fused(names[0], expected.shape, device)
            else:
                weights[name] = self._read_stacked(names, expected.shape, device)
        return weights

    def tensor(self, index: int, name: str) -> Tensor:
        """One plain tensor of a layer, as it lies on disk."""
        weight = self._read(
            self._layer_names(index, name)[0], self.architecture.layers[index].get_parameter(name).shape
        )
        assert isinstance(weight, Tensor)
        return weight

    def used_tensors(self) -> set[str]:
        names, parts_of = list(self.non_layer_names.values()), self.checkpoint.parts
        for index, layer in enumerate(self.architecture.layers):
            for name, expected in layer.state_dict().items():  # an empty tensor need not be stored
                names += [disk for disk in self._layer_names(index, name) if expected.numel() or parts_of(disk)]
        used = set()
        for name in names:
            if not (parts := parts_of(name)):
                raise MoequantError(f"{self.checkpoint.name} lacks the tensor {name}")
            used.update(parts)
        if not self.checkpoint.is_quantized:
            self._require_no_other_experts(used)
        if self._has_another_head:
            raise MoequantError(
                f"{self.checkpoint.name} ties its head to its embedding, but stores a head that differs, and engines "
                "disagree on which to use; set tie_word_embeddings to false in its config, or remove lm_head.weight"
            )
        return used

    def _require_no_other_experts(self, used: set[str]) -> None:
        """They would be carried into an output, where engines would take them for part of the model."""
        expert = re.compile(rf"{re.escape(self.prefix)}layers\.(\d+)\..*\bexperts\..*(\.weight|_proj)")
        for name in sorted(self.checkpoint.tensors.entries.keys() - used):
            if (found := expert.fullmatch(name)) and int(found[1]) < len(self.architecture.layers):
                raise MoequantError(
                    f"{self.checkpoint.name} holds {name}, beside the {self.architecture.num_experts} experts a layer "
                    "that its config gives; remove the spare tensors, or correct the config"
                )

    @cached_property
    def _has_another_head(self) -> bool:
        checkpoint = self.checkpoint
        is_packed = any(checkpoint.parts(name) and name not in checkpoint.tensors for name in HEADS)
        return self.is_tied and (is_packed or has_own_head(checkpoint.tensors))

    def passthrough_tensors(self) -> list[str]:
        rest = self.checkpoint.tensors.entries.keys() - self.used_tensors()
        companions = {part for name in rest for part in self.checkpoint.parts(name) if part != name}
        has_fp8 = any(entry.is_fp8 for entry in self.checkpoint.tensors.entries.values())
        companions |= {
            name for name in filter(RUN_TIME_SCALE.search, rest) if has_fp8 or name.startswith(self.prefix + "layers.")
        }
        # Some checkpoints store a tied head twice. The copy is not needed, and folds would leave it behind.
        return sorted(name for name in rest - companions if not (self.is_tied and name.endswith("lm_head.weight")))

    def _layer_names(self, index: int, name: str) -> list[str]:
        architecture, layer = self.architecture, f"{self.prefix}layers.{index}."
        if name not in (architecture.gate_up, architecture.down):
            spellings = [layer + disk_name(architecture, name), layer + name]
            return [next((disk for disk in spellings if self.checkpoint.parts(disk)), spellings[0])]
        is_down = name == architecture.down
        block = disk_name(architecture, f"{architecture.block}.")
        renamed = disk_name(architecture, name)
        for fused in (layer + block + architecture.family.fused[is_down], layer + name, layer + renamed):
            if self.checkpoint.parts(fused):
                return [fused]
        wanted = slice(-1, None) if is_down else slice(-1)
        experts = range(architecture.num_experts)
        modules = [module for e in experts for module in expert_modules(architecture, e)[wanted]]
        # transformers also loads them from a block that has its name in memory.
        unrenamed = [f"{architecture.block}.{module.removeprefix(block)}" for module in modules]
        is_unrenamed = self.checkpoint.parts(f"{layer}{unrenamed[0]}.weight")
        return [f"{layer}{module}.weight" for module in (unrenamed if is_unrenamed else modules)]

    def _read(self, name: str, shape: tuple[int, ...], device: torch.device = HOST) -> Weight:
        weight = self.checkpoint.read(name, columns=shape[-1] if shape else None, device=device)
        if tuple(weight.shape) != tuple(shape):
            raise MoequantError(
                f"{self.checkpoint.name}: {name} is {list(weight.shape)}, but the config implies {list(shape)}"
            )
        return weight

    def _read_fused(self, name: str, shape: torch.Size, device: torch.device) -> Tensor:
        experts, rows, columns = shape
        if name not in self.checkpoint.tensors:
            raise MoequantError(f"{self.checkpoint.name} packs {name} as a stack; packed experts are read one by one")
        stored = self.checkpoint.tensors.entries[name].shape
        transposed = self._fused_transposed(name) if rows == columns else stored == (experts, columns, rows)
        weight = self._read(name, (experts, columns, rows) if transposed else shape, device)
        assert isinstance(weight, Tensor)  # no format packs stacked experts
        return weight.mT.contiguous() if transposed else weight

    def _fused_transposed(self, square: str) -> bool:
        """A square stack does not show its orientation, but its partner, which cannot be square too, does."""
        architecture, entries = self.architecture, self.checkpoint.tensors.entries
        index = int(square.removeprefix(f"{self.prefix}layers.").split(".")[0])
        layer = architecture.layers[index]
        return any(
            entries[self._layer_names(index, name)[0]].shape != layer.get_parameter(name).shape
            for name in (architecture.gate_up, architecture.down)
        )

    def _read_stacked(self, names: list[str], shape: torch.Size, device: torch.device) -> Weight:
        experts, rows, columns = shape
        matrices = (self._read(name, (rows * experts // len(names), columns), device) for name in names)
        packed: list[PackedWeight] = []
        for matrix in matrices:
            if not isinstance(matrix, PackedWeight) or (packed and matrix.scheme != packed[0].scheme):
                return _dequantized_stack(itertools.chain(packed, [matrix], matrices), len(names)).view(shape)
            packed.append(matrix)
        return PackedWeight.cat(packed).map(lambda tensor: tensor.view(experts, rows, -1))


def _dequantized_stack(matrices: Iterator[Weight], count: int) -> Tensor:
    """Of matrices that are plain, or not all packed alike."""
    plain = (matrix.dequantize() if isinstance(matrix, PackedWeight) else matrix for matrix in matrices)
    first = next(plain)
    stack = first.new_empty(count, *first.shape)  # filled in place: a list would double the memory
    for slot, matrix in enumerate(itertools.chain([first], plain)):
        stack[slot] = matrix
    return stack
