"""The safetensors files of a folder, as one table of tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moequant.checkpoint.hub import read_json
from moequant.errors import MoequantError

INDEX = "model.safetensors.index.json"
_INDEX_LIMIT = 256_000_000  # bytes; that of a packed model with a trillion weights takes 25 MB
_ITEM_SIZES = {"64": 8, "32": 4, "16": 2}  # by the end of safetensors' dtype name; the rest take a byte


@dataclass(frozen=True)
class Entry:
    file: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, F8_E4M3, I32

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _ITEM_SIZES.get(self.dtype[-2:], 1)


class TensorFiles:
    def __init__(self, folder: Path, files: Sequence[str] = ()) -> None:
        """Of the given files, or by default of those that transformers would load."""
        self.folder = folder
        self._open_file: tuple[str, Any] | None = None
        self.entries: dict[str, Entry] = {}
        listed = {} if files else self._listed_tensors()
        self.files = list(files) or sorted(set(listed.values())) or ["model.safetensors"]
        for file in self.files:
            handle = self._handle(file)
            for name in handle.keys():  # noqa: SIM118  (a handle is not a dict)
                if listed.get(name, file) == file:
                    header = handle.get_slice(name)
                    self.entries[name] = Entry(file, tuple(header.get_shape()), header.get_dtype())
        for name in listed.keys() - self.entries.keys():
            raise MoequantError(f"{folder / listed[name]} lacks {name}, which the index places there")

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.entries:
            raise MoequantError(f"{self.folder} lacks the tensor {name}")
        tensor: Tensor = self._handle(self.entries[name].file).get_tensor(name)
        return tensor

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum((self.folder / file).stat().st_size for file in self.files)

    def _listed_tensors(self) -> dict[str, str]:
        if (self.folder / "model.safetensors").is_file():  # transformers too prefers it to an index
            return {}
        if not (self.folder / INDEX).is_file():
            pickled = any(self.folder.glob("*.bin")) or any(self.folder.glob("*.pt*"))
            found = "only pickled weights, which are never opened; convert them" if pickled else "no weights"
            raise MoequantError(f"{self.folder} has {found}: model.safetensors or {INDEX} is needed")
        listed = read_json(self.folder / INDEX, _INDEX_LIMIT).get("weight_map")
        if not isinstance(listed, dict) or not listed:
            raise MoequantError(f"{self.folder / INDEX} has no weight_map")
        for file in listed.values():
            if not isinstance(file, str) or Path(file).name != file:
                raise MoequantError(f"{self.folder / INDEX} points outside its folder, at {file}")
        return listed

    def _handle(self, file: str) -> Any:
        if self._open_file is None or self._open_file[0] != file:
            if not (self.folder / file).is_file():  # nor a pipe, on which reading would wait for ever
                raise MoequantError(f"{self.folder / file} is missing")
            try:
                # Read, not mapped: the pages of a mapped file would count as our memory until it closed.
                self._open_file = file, safe_open(self.folder / file, "pt", backend="pread")
            except SafetensorError as error:
                raise MoequantError(f"{self.folder / file} is cut off or damaged: {error}") from error
        return self._open_file[1]
