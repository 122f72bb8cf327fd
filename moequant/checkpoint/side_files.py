"""The files that travel with a model's weights: tokenizer, chat template, licence, code.

An output may be published, and a model's folder often holds training data, logs or keys as well. So only files of
known kinds are taken, and links are followed only to where the model itself lives.
"""

from fnmatch import fnmatch
from pathlib import Path

from moequant.checkpoint.reader import TOKENIZER_FILES, Checkpoint
from moequant.checkpoint.tensor_files import INDEX
from moequant.errors import MoequantError

_CARRIED = (
    *TOKENIZER_FILES,
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("generation_config.json", "*processor_config.json", "*mtp*.safetensors"),
    *("licen[cs]e*", "*-licen[cs]e*", "notice*", "copying*", "*use_policy*", "readme*.md"),
)
_CARRIED_FROM_SUBFOLDERS_TOO = ("*.py", "*.jinja")
_RENAMED = {"README.md": "SOURCE_README.md"}


def side_files(source: Checkpoint) -> tuple[dict[str, Path], list[str]]:
    """Each carried file's name in the output and its path now; and the names of what is left behind."""
    folder, replaced = source.folder, {"config.json", INDEX, *source.tensors.files}
    homes = {folder.resolve(), *((folder / file).resolve().parent for file in replaced)}
    if source.revision:
        homes.add(folder.resolve().parents[2])  # the Hub's cache
    carried, left = {}, []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name in replaced:
            continue
        paths = _carried_within(entry)
        left += [] if paths else [entry.name]
        for path in paths:
            target, name = path.resolve(), path.relative_to(folder).as_posix()
            if not homes.intersection(target.parents) or not target.is_file():
                raise MoequantError(f"{path} links to {target}, which is no file of the model; replace it with a copy")
            carried[_RENAMED.get(name, name)] = path
    return carried, left


def _carried_within(entry: Path) -> list[Path]:
    if not entry.is_dir():
        is_carried = any(fnmatch(entry.name.lower(), each) for each in (*_CARRIED, *_CARRIED_FROM_SUBFOLDERS_TOO))
        return [entry] if is_carried else []
    if any(entry.glob("model*.safetensors")):  # another checkpoint, such as an earlier output
        return []
    return sorted(path for pattern in _CARRIED_FROM_SUBFOLDERS_TOO for path in entry.glob(pattern))
