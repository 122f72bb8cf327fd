"""The output folder. It is claimed by one run, never looks complete until it is, and survives a kill at any moment."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moequant.checkpoint.hub import read_json
from moequant.checkpoint.tensor_files import TensorFiles
from moequant.errors import MoequantError
from moequant.system.ranks import ALONE, Ranks

WORK = ".moequant-work"  # inside the output while it is unfinished


def require_free(path: Path) -> None:
    """Refuse a folder that holds anything but an unfinished run."""
    if path.exists() and not path.is_dir():
        raise MoequantError(f"the output {path} is a file; give -o a new folder")
    is_unfinished = (path / WORK).is_dir() and not (path / "config.json").exists()
    if path.is_dir() and any(path.iterdir()) and not is_unfinished:
        raise MoequantError(f"the output folder {path} is not empty; give -o a new folder")


def write_atomically(path: Path, write: Callable[[Path], object], scratch: Path) -> None:
    """`path` appears whole or not at all. `scratch` is a folder on the same disk."""
    partial = scratch / f"{path.name}.partial"
    try:
        partial.touch()
        mode = partial.stat().st_mode  # by the user's umask; safetensors would make the file private
        write(partial)
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise MoequantError(f"cannot write {path} ({error}); the same command will resume the run") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(path)


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / WORK
        self.staged_config = self.work / "config.json"

    @classmethod
    @contextlib.contextmanager
    def claim(cls, path: Path, ranks: Ranks = ALONE) -> Iterator["OutputFolder"]:
        """Hold the folder for one run. If the block ends well the output gets its config, and with that is complete.

        If the block fails before it has written any tensors, no trace is left. Rank 0 holds the folder for all, and
        lets go only once all have stopped writing.
        """
        holding = cls._hold(path) if ranks.is_first else contextlib.nullcontext(cls(path))
        with holding as folder, ranks.together():
            if ranks.count > 1:
                folder._require_shared(ranks)
            try:
                yield folder
            except FileNotFoundError as error:
                if WORK not in str(error):  # safetensors gives the file's name only in its text
                    raise
                raise folder._unresumable(error) from error

    def _unresumable(self, reason: object) -> MoequantError:
        return MoequantError(f"the run cannot be resumed: {reason}; delete {self.path} to start again")

    def _require_shared(self, ranks: Ranks) -> None:
        mark = self.work / ranks.from_first(lambda: f"mark-{uuid.uuid4().hex}")
        ranks.from_first(mark.touch)
        if not mark.exists():
            raise MoequantError(
                f"{self.path} is not the folder that rank 0 writes; the output must be on a disk that all ranks share"
            )

    @classmethod
    @contextlib.contextmanager
    def _hold(cls, path: Path) -> Iterator["OutputFolder"]:
        require_free(path)
        existed, folder = path.exists(), cls(path)
        folder.work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.work / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise MoequantError(f"the output folder {path} is in use by another run") from error
        try:
            yield folder
            folder.staged_config.replace(path / "config.json")
            shutil.rmtree(folder.work)
        except BaseException:
            if [entry.name for entry in path.iterdir()] == [WORK] and not any(folder.work.glob("*.safetensors")):
                shutil.rmtree(folder.work if existed else path)
            raise
        finally:
            lock.release()

    def bind(self, inputs: dict[str, Any]) -> None:
        """Record all that decides the result. Work that was done with other inputs is never continued."""
        record = self.work / "inputs.json"
        self._require_whole_files()
        if not record.exists() and any(self.path.rglob("*.safetensors")):
            raise self._unresumable(f"{record} is missing")
        if record.exists():
            before, now = read_json(record), json.loads(json.dumps(inputs))
            if changed := [key for key in now if before.get(key) != now[key]]:
                raise MoequantError(
                    f"{self.path} holds an unfinished run with other inputs ({', '.join(changed)}); repeat its "
                    "command to resume it, or delete the folder"
                )
        self.write_json(record, inputs)

    def _require_whole_files(self) -> None:
        """Each was written whole, but copying the folder or losing a disk can cut one off since."""
        try:
            for folder in (self.path, self.work):
                for path in sorted(folder.glob("*.safetensors")):
                    TensorFiles(folder, [path.name])
            for path in sorted(self.work.glob("*.json")):
                read_json(path)
        except MoequantError as error:
            raise self._unresumable(error) from error

    def write_tensors(self, path: Path, tensors: dict[str, Tensor]) -> None:
        on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        write_atomically(path, lambda partial: save_file(on_host, partial, {"format": "pt"}), self.work)

    def write_text(self, path: Path, text: str) -> None:
        write_atomically(path, lambda partial: partial.write_text(text, encoding="utf-8"), self.work)

    def write_json(self, path: Path, content: Any, indent: int | None = 2) -> None:
        self.write_text(path, json.dumps(content, indent=indent) + "\n")

    def copy(self, source: Path, name: str) -> None:
        """As a real file, even if `source` is a link into a cache."""
        write_atomically(self.path / name, lambda partial: shutil.copyfile(source, partial), self.work)
