"""The safetensors files of a folder, as one table of tensors."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moequant.checkpoint.hub import read_json
from moequant.errors import MoequantError
from moequant.system.devices import HOST, upload

INDEX = "model.safetensors.index.json"
_INDEX_LIMIT = 256_000_000  # bytes; that of a packed model with a trillion weights takes 25 MB
_ITEM_SIZES = {"64": 8, "32": 4, "16": 2}  # by the end of safetensors' dtype name; the rest take a byte
_LFS_POINTER = b"version https://git-lfs"
_DRAFT_FILE = re.compile("mtp|nextn|draft", re.IGNORECASE)
_DRAFT_TENSOR = re.compile(r"(^|\.)mtp[._]|layers\.\d+\.eh_proj\.")
_LAYER = re.compile(r"(model\.|language_model\.)+layers\.\d+\.")


@dataclass(frozen=True)
class Entry:
    file: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, F8_E4M3, I32

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _ITEM_SIZES.get(self.dtype[-2:], 1)

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("F8")


class TensorFiles:
    def __init__(self, folder: Path, files: Sequence[str] = (), entry_point: str | None = None) -> None:
        """Of the given files. By default, of those that transformers would load and of any draft layer beside them.

        `entry_point` is a file of weights or an index that the config names in place of the usual one.
        """
        self.folder = folder
        self._open_file: tuple[tuple[str, str], Any] | None = None
        self._aliases: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        self.entry_point = None if files else entry_point or self._usual_entry_point()
        listed = self._read_index(self.entry_point) if self.entry_point and self.entry_point.endswith(".json") else {}
        self.files = list(files) or sorted(set(listed.values())) or [self._inside(self.entry_point, "config.json")]
        for file in self.files:
            # Like the engines, go by what the shards hold. The index only settles a name that two of them have.
            entries = self._entries_of(file).items()
            self.entries |= {name: each for name, each in entries if name not in self or listed.get(name) == file}
        if not files:
            self._add_draft_files()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, HOST)

    def read(self, name: str, device: torch.device) -> Tensor:
        if name not in self.entries:
            raise MoequantError(f"{self.folder} lacks the tensor {name}")
        # For the host it is read: the pages of a mapped file would count as our memory until it closed. For a GPU it
        # is mapped, since safetensors holds the GIL while it reads, and so would stop the thread that launches kernels.
        is_for_host = device.type == "cpu"
        handle = self._handle(self.entries[name].file, "pread" if is_for_host else "mmap")
        tensor: Tensor = handle.get_tensor(self.stored_name(name))
        return tensor if is_for_host else upload(tensor, device)

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum((self.folder / file).stat().st_size for file in self.files)

    def rename(self, stored: str, name: str) -> None:
        """From now on, know a tensor by another name than that in its file."""
        self.entries[name], self._aliases[name] = self.entries.pop(stored), self._aliases.pop(stored, stored)

    def stored_name(self, name: str) -> str:
        return self._aliases.get(name, name)

    def unread_files(self) -> dict[str, dict[str, Entry]]:
        """The tensors of each other safetensors file in the folder. A damaged one is a fault if named as a draft."""
        unread, files = {}, self.folder.glob("[!.]*.safetensors")
        for file in sorted({path.name for path in files if not path.is_dir()} - {*self.files}):
            try:
                unread[file] = self._entries_of(file)
            except MoequantError:
                if _DRAFT_FILE.search(file):  # of any other, nothing says that it is part of the model
                    raise
        return unread

    def _usual_entry_point(self) -> str:
        for name in ("model.safetensors", INDEX):  # in transformers' order
            if (self.folder / name).is_file():
                return name
        found = "no weights"
        if others := sorted(self.folder.glob("*.safetensors")):
            found = f"{others[0].name}, but no file that transformers looks for"
        elif any(self.folder.glob("*model*.bin")) or any(self.folder.glob("*.pt*")):
            found = "only pickled weights, which are never opened; convert them"
        raise MoequantError(f"{self.folder} has {found}: model.safetensors or {INDEX} is needed")

    def _read_index(self, name: str) -> dict[str, str]:
        index = self.folder / self._inside(name, "config.json")
        listed = read_json(index, _INDEX_LIMIT).get("weight_map")
        if not isinstance(listed, dict) or not listed:
            raise MoequantError(f"{index} has no weight_map")
        files = {file: self._inside(file, name) for file in set(map(str, listed.values()))}
        return {tensor: files[str(file)] for tensor, file in listed.items()}

    def _inside(self, file: Any, named_by: str) -> str:
        path = Path(str(file))
        if path.is_absolute() or ".." in path.parts:
            raise MoequantError(f"{self.folder / named_by} points outside its folder, at {file}")
        return path.as_posix()

    def _entries_of(self, file: str) -> dict[str, Entry]:
        handle = self._handle(file)
        headers = ((name, handle.get_slice(name)) for name in handle.keys())  # noqa: SIM118  (a handle is not a dict)
        return {name: Entry(file, tuple(header.get_shape()), header.get_dtype()) for name, header in headers}

    def _add_draft_files(self) -> None:
        """Multi-token-prediction layers are often published in a file that the index leaves out."""
        for file, entries in self.unread_files().items():
            is_named_so = bool(_DRAFT_FILE.search(file))
            new = {name: entry for name, entry in entries.items() if name not in self}
            has_draft = any(_DRAFT_TENSOR.search(name) or (is_named_so and _LAYER.match(name)) for name in new)
            # A file that repeats a decoder layer is another model, or left from an earlier save.
            if has_draft and not any(_LAYER.match(name) for name in entries.keys() - new.keys()):
                self.files.append(file)
                self.entries |= new

    def _handle(self, file: str, backend: str = "pread") -> Any:
        if self._open_file is None or self._open_file[0] != (file, backend):
            if not (self.folder / file).is_file():  # nor a pipe, on which reading would wait for ever
                raise MoequantError(f"{self.folder / file} is missing")
            try:
                self._open_file = (file, backend), safe_open(self.folder / file, "pt", backend=backend)
            except SafetensorError as error:
                raise MoequantError(f"{self.folder / file} {_damage(self.folder / file, error)}") from error
        return self._open_file[1]


def _damage(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return "is a Git LFS pointer; run `git lfs pull`" if is_pointer else f"is cut off or damaged: {error}"
