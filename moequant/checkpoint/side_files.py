"""The files that travel with a model's weights: tokenizer, chat template, licence, code."""

from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from moequant.checkpoint.hub import OTHER_WEIGHTS
from moequant.checkpoint.manifest import MANIFEST
from moequant.checkpoint.output import WORK
from moequant.checkpoint.reader import Checkpoint
from moequant.checkpoint.tensor_files import INDEX
from moequant.errors import MoequantError

_REPLACED = ("config.json", INDEX, MANIFEST, "model*.safetensors", "hf_quant_config.json", "quantize_config.json")
_RENAMED = {"README.md": "SOURCE_README.md"}


def side_files(source: Checkpoint) -> dict[str, Path]:
    """Each one's name in the output, and where it lies now."""
    # A link is followed only to where the model itself lives, so that a stranger's folder cannot pull a private
    # file into an output that may be published.
    homes = {(source.folder / file).resolve().parent for file in ("config.json", *source.tensors.files)}
    homes.add(source.folder.resolve())
    files = {}
    for path in _files(source.folder):
        name = path.relative_to(source.folder).as_posix()
        if name in source.tensors.files or any(fnmatch(name, pattern) for pattern in (*_REPLACED, *OTHER_WEIGHTS)):
            continue
        target = path.resolve()
        if not (homes.intersection(target.parents) or "blobs" in target.parts) or not target.is_file():
            raise MoequantError(f"{path} links to {target}, which is no file of the model; replace it with a copy")
        files[_RENAMED.get(name, name)] = path
    return files


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if not path.is_dir():
            yield path
        elif not (path.is_symlink() or (path / WORK).exists() or any(path.glob("model*.safetensors"))):
            yield from _files(path)  # but not into another checkpoint, such as an earlier output
