"""The files that travel with a model's weights: tokenizer, chat template, licence, code.

An output may be published, and a model's folder often holds training data, logs or keys as well. So only files of
known kinds are taken, and links are followed only to where this model or another lives.
"""

from fnmatch import fnmatch
from pathlib import Path

from moequant.checkpoint.hub import is_at_hand
from moequant.checkpoint.reader import TOKENIZER_FILES, Checkpoint
from moequant.checkpoint.tensor_files import INDEX
from moequant.errors import MoequantError

_DRAFTS = "*mtp*.safetensors"
_SETTINGS = (
    *TOKENIZER_FILES,
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("generation_config.json", "*processor_config.json"),
)
_CARRIED = (
    *_SETTINGS,
    *("licen[cs]e*", "*-licen[cs]e*", "notice*", "copying*", "*use_policy*", "readme*.md"),
)
_CARRIED_FROM_SUBFOLDERS_TOO = ("*.py", "*.jinja")
_RENAMED = {"README.md": "SOURCE_README.md"}


def side_files(source: Checkpoint) -> tuple[dict[str, Path], list[str]]:
    """Each carried file's name in the output and its path now; and the names of what is left behind."""
    folder, replaced = source.folder, {"config.json", INDEX, str(source.tensors.entry_point), *source.tensors.files}
    homes = {folder.resolve(), *((folder / file).resolve().parent for file in replaced)}
    if source.revision:
        homes.add(folder.resolve().parents[2])  # the Hub's cache
    passthrough, left, drafts = {}, [], unread_drafts(source)
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name in (file.partition("/")[0] for file in replaced):
            continue
        paths = [path for path in ([entry] if entry.name in drafts else _passthrough_within(entry)) if path.exists()]
        left += [] if paths else [entry.name]
        for path in paths:
            target, name = path.resolve(), path.relative_to(folder).as_posix()
            if not (homes.intersection(target.parents) or _is_borrowed(path, target)) or not target.is_file():
                raise MoequantError(f"{path} links to {target}, which is no file of the model; replace it with a copy")
            passthrough[_RENAMED.get(name, name)] = path
    return passthrough, left


def unread_drafts(source: Checkpoint) -> list[str]:
    """Draft models at hand whose tensors are not named as a part of this one, so that their files are copied whole."""
    if not is_at_hand(source.name):
        return []
    known, files = source.tensors.entries.keys(), source.tensors.unread_files().items()
    return [file for file, entries in files if fnmatch(file.lower(), _DRAFTS) and entries.keys() - known]


def _is_borrowed(link: Path, target: Path) -> bool:
    """Whether it stands for the same file of another model, as a fine-tune's tokenizer may for its base model's."""
    is_cached = target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
    is_setting = any(fnmatch(link.name, each) for each in _SETTINGS)  # these are often kept in a folder of their own
    return is_cached or (target.name == link.name and (is_setting or target.with_name("config.json").is_file()))


def _passthrough_within(entry: Path) -> list[Path]:
    if not entry.is_dir():
        is_passthrough = any(fnmatch(entry.name.lower(), each) for each in (*_CARRIED, *_CARRIED_FROM_SUBFOLDERS_TOO))
        return [entry] if is_passthrough else []
    if any(entry.glob("model*.safetensors")):  # another checkpoint, such as an earlier output
        return []
    return sorted(path for pattern in _CARRIED_FROM_SUBFOLDERS_TOO for path in entry.glob(pattern))
