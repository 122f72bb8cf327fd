"""The samples that fidelity is measured on. They come after any that a candidate was calibrated on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moequant.checkpoint.manifest import read_manifest
from moequant.data.windows import SELF, WindowReader, Windows
from moequant.errors import MoequantError
from moequant.models.stored import StoredModel
from moequant.progress import Progress


def read_unseen(
    reader: WindowReader, source: str, candidates: Sequence[StoredModel], rows: int, length: int, progress: Progress
) -> tuple[Windows, list[str]]:
    """Up to `rows` samples of a data source, and a warning for each candidate that may have seen them even so."""
    seen: dict[str, int] = {}  # by candidate, how many of the source's first tokens
    flattered = []
    for checkpoint in (candidate.checkpoint for candidate in candidates):
        used = (read_manifest(checkpoint.folder) or {}).get("data", ())
        if matches := [each for each in used if _opens_with(source, each, reader)]:
            seen[checkpoint.name] = max(each["tokens"] for each in matches)
            # Under another name, a file that opens with one of several sources may go on with the others.
            may_overlap = len(used) > 1 and not _has_namesake(source, matches)
        else:
            may_overlap = _has_namesake(source, used)
        if may_overlap:
            flattered.append(checkpoint.name)

    skipped = math.ceil(max(seen.values(), default=0) / (length - 1))  # a sample may spend a token on its start
    ids = reader.read(source, skipped + rows, length).ids
    if len(ids) <= skipped:
        flattered, skipped = list(dict.fromkeys([*flattered, *seen])), 0
    elif skipped:
        progress.note(f"{source}: measuring past the {max(seen.values()):,} tokens that calibration used")
    windows = Windows(source, ids[skipped : skipped + rows])
    if len(windows.ids) < rows:
        progress.note(f"{source} fills only {len(windows.ids)} of {rows} samples of {length} tokens")
    return windows, [f"{name} was calibrated on {source}, so its fidelity there is flattering" for name in flattered]


def _has_namesake(source: str, calibrations: Sequence[dict[str, Any]]) -> bool:
    return any(Path(each["source"]).name == Path(source).name for each in calibrations)


def _opens_with(source: str, calibration: dict[str, Any], reader: WindowReader) -> bool:
    """Whether it gives the same tokens when it is cut as calibration cut it. A file may have been renamed."""
    if source == SELF:  # which would have to be written anew
        return False
    try:
        windows = reader.read(source, calibration["rows"], calibration["tokens"] // calibration["rows"])
    except MoequantError:  # too short to be that text
        return False
    return bool(windows.sha256 == calibration["sha256"])
