"""Reading documents from a data file or a Hub data set."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moequant.errors import MoequantError, brief
from moequant.system.json_lines import open_text, parse_json, read_json_lines

_WHOLE_FILE_LIMIT = 256_000_000  # bytes of a file that must be read at once
_HUB_ROW_LIMIT = 1_000_000
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROW_KEYS = "`text`, `messages` or `input_ids`"
_UNPACK, _EXPORT = "unpack it first", "export it as JSON Lines, as the datasets library's to_json does"
_BINARY_FORMATS = {  # by their first bytes
    rb"\x1f\x8b": ("a gzip file", _UNPACK),
    rb"BZh\d1AY&SY": ("a bzip2 file", _UNPACK),
    rb"\xfd7zXZ": ("an xz file", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("a zstd file", _UNPACK),
    rb"PK\x03\x04": ("a zip archive", _UNPACK),
    rb"PAR1\x15": ("a Parquet file", _EXPORT),
    rb"ARROW1\0|\xff{4}": ("an Arrow file", _EXPORT),
}


@dataclass(frozen=True)
class Document:
    """Exactly one of `text`, `messages` and `input_ids` is set."""

    place: str  # for error messages: "data.jsonl, line 7"
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    input_ids: list[int] | None = None


def read_documents(source: str) -> Iterator[Document]:
    """The documents of a text file (one), a JSON Lines file, a JSON array, or a Hub data set NAME[:CONFIG[:SPLIT]]."""
    path = Path(source).expanduser()
    if path.is_dir():
        raise MoequantError(
            f"{source} is a folder; give --data a text or JSON Lines file, such as `cat *.py > code.txt` makes"
        )
    if path.exists() and not path.is_file():
        raise MoequantError(f"{source} is a pipe or a device, which cannot be read twice; save it to a file")
    if path.exists():
        rows = _file_rows(path)
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", source) and not _names_a_file(path):
        rows = _hub_rows(source)
    else:
        raise MoequantError(f"no such data file: {source}")
    for place, row in rows:
        if document := _document(place, row):
            yield document


def _names_a_file(path: Path) -> bool:
    return path.parent.is_dir() or path.suffix.lower() in (".txt", ".json", ".jsonl", ".md", ".csv")


def _file_rows(path: Path) -> Iterator[tuple[str, Any]]:
    _require_uncompressed(path)
    with open_text(path) as file:
        text = file.read(4096)
        start = text.lstrip()
        if "\0" in start:
            raise MoequantError(f"{path} is not UTF-8 text: it holds null bytes")
        is_array = re.match(r'\[\s*(\{\s*["}]|"|\]\s*$)', start) and path.suffix.lower() not in (".txt", ".md")
        # An indented object: a line of JSON Lines cannot end after its opening brace.
        is_spread = re.match(r'\{[ \t]*\n\s*"', start) and path.suffix.lower() not in (".txt", ".md")
        if (
            not is_array
            and not is_spread
            and (path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"', start))
        ):
            yield from read_json_lines(path)
        elif path.stat().st_size > _WHOLE_FILE_LIMIT:
            raise MoequantError(f"{path} is over 256 MB; use a part of it, or JSON Lines, which may be any size")
        elif is_array:
            yield from ((f"{path}, item {n}", row) for n, row in enumerate(parse_json(text + file.read(), path), 1))
        elif is_spread:
            yield from _indented_objects(text + file.read(), path)
        else:
            yield str(path), text + file.read()


def _indented_objects(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """One, or several in a row as jq prints them."""
    line = 1
    for item in re.split(r"(?m)(?<=^\})(?=\s*^\{)", text):
        first = line + item.count("\n", 0, item.index("{"))
        yield f"{path}, line {first}", parse_json(item, path, line)
        line += item.count("\n")


def _require_uncompressed(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(16)
    for signature, (kind, remedy) in _BINARY_FORMATS.items():
        if re.match(signature, start):
            raise MoequantError(f"{path} is {kind}, which --data does not read; {remedy}")


def _hub_rows(source: str) -> Iterator[tuple[str, Any]]:
    name, config, split = [*source.split(":"), "", ""][:3]
    try:
        import datasets

        splits = datasets.load_dataset(name, config or None, streaming=True)
        # Never a test split unless it is asked for by name: scores are measured on those.
        split = split or next((candidate for candidate in splits if candidate.startswith("train")), "train")
        if split not in splits:
            raise MoequantError(
                f"{name} has no split {split}; choose from {', '.join(splits)} as {name}:{config}:SPLIT"
            )
        rows: Iterable[Any] = splits[split].take(_HUB_ROW_LIMIT)
        yield from ((f"{source}, row {n}", row) for n, row in enumerate(rows, 1))
    except MoequantError:
        raise
    except Exception as error:  # those of its HTTP library and of its readers share no narrower class
        reason = brief(error)
        raise MoequantError(f"{source} is not a file, and cannot be read as a Hub data set: {reason}") from error


def _document(place: str, row: Any) -> Document | None:
    """None for a row that is well formed but empty."""
    if isinstance(row, str):
        row = {"text": row}
    if not isinstance(row, dict):
        raise MoequantError(f"{place}: expected an object with {_ROW_KEYS}")
    if (ids := row.get("input_ids")) is not None:
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise MoequantError(f"{place}: `input_ids` must be a list of whole numbers")
        if (mask := row.get("attention_mask")) is not None:  # padding is not text
            if not isinstance(mask, list) or len(mask) != len(ids):
                raise MoequantError(f"{place}: `attention_mask` must be as long as `input_ids`")
            ids = list(itertools.compress(ids, mask))
        return Document(place, input_ids=ids) if ids else None
    if (turns := row.get("messages") or row.get("conversations")) is not None:
        if not isinstance(turns, list):
            raise MoequantError(f"{place}: `messages` must be a list of turns")
        return Document(place, messages=[_turn(place, turn) for turn in turns]) if turns else None
    if isinstance(text := row.get("text"), str):
        return Document(place, text=text.replace("\r\n", "\n").strip("\n")) if text.strip() else None
    if text is not None:
        raise MoequantError(f"{place}: `text` must be a string")
    if row.keys() & {"text", "messages", "input_ids"}:
        return None
    raise MoequantError(f"{place}: expected {_ROW_KEYS}, but found the keys {', '.join(list(row)[:8]) or 'none'}")


def _turn(place: str, turn: Any) -> dict[str, Any]:
    """A turn in the OpenAI or the ShareGPT spelling."""
    if isinstance(turn, dict):
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(str(part.get("text", "")) for part in content)
        if content is None and turn.get("tool_calls"):
            content = ""
        if isinstance(role, str) and isinstance(content, str):
            rest = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
            return rest | {"role": _SHAREGPT_ROLES.get(role.lower(), role.lower()), "content": content}
    raise MoequantError(f"{place}: each turn needs a `role` and a text `content`")
