"""Rows of JSON from a user's file. Every error names the file and the line."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from moequant.errors import MoequantError

_LINE_LIMIT = 256_000_000  # characters
# The parser goes as deep as the C stack allows, but what copies, prints or renders its result stops at 1,000 frames.
_DEPTH_LIMIT = 100
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?P<opening>[\[{])|(?P<closing>[\]}])')


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise MoequantError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row after its place, such as "data.jsonl, line 7". Blank lines are passed over."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LINE_LIMIT + 1), ""), 1):
            if len(line) > _LINE_LIMIT:
                raise MoequantError(f"{path}, line {number}: longer than the limit of {_LINE_LIMIT:,} characters")
            if line.strip():
                yield f"{path}, line {number}", parse_json(line, path, number)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    if (position := _first_too_deep(text)) is not None:
        line = first_line + text.count("\n", 0, position)
        raise MoequantError(f"{path}, line {line}: the JSON is nested too deeply, past {_DEPTH_LIMIT} levels")
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise MoequantError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg}") from error
    except ValueError as error:
        raise MoequantError(f"{path}, line {first_line}: a number has too many digits") from error


def _first_too_deep(text: str) -> int | None:
    """The position of the first bracket past the limit. Those inside strings do not count."""
    if text.count("[") + text.count("{") <= _DEPTH_LIMIT:
        return None
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token.lastgroup == "opening") - (token.lastgroup == "closing")
        if depth > _DEPTH_LIMIT:
            return token.start()
    return None
