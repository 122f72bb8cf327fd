"""A task's rows from local JSON Lines files, in place of the Hub's."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from moequant.errors import MoequantError
from moequant.system.json_lines import read_json_lines

_WHOLE_SET = (None, "main", "default", "all")  # the names that the Hub gives a data set's only part
_OWN_FILES = ("json", "csv", "parquet", "text", "arrow")  # loaders of a task that names its files itself


@contextlib.contextmanager
def local_rows(root: Path) -> Iterator[None]:
    """Meanwhile `datasets.load_dataset` reads ORG/SET's part PART from root/SET[/PART]/SPLIT.jsonl.

    lm-eval's own `custom_dataset` would not do: it is not told which data set a member of a group wants.
    """
    load_dataset, read_rows = datasets.load_dataset, functools.cache(_read_rows)

    def load(path: str, name: str | None = None, **options: Any) -> Any:
        if path in _OWN_FILES:
            return load_dataset(path, name, **options)
        folder = root / Path(path).name
        if name and (folder / name).is_dir():
            folder, name = folder / name, None
        splits = _Splits(folder)
        for file in sorted(folder.glob("*.jsonl")):
            rows = read_rows(file)
            if name not in _WHOLE_SET:
                if "subject" not in rows[0]:
                    raise MoequantError(f"{path} has parts, and {file} does not say which; use {folder / str(name)}")
                rows = [row for row in rows if row["subject"] == name]
            splits.add(file.stem, rows, name)
        return splits[options["split"]] if options.get("split") else splits

    datasets.load_dataset = load
    try:
        yield
    finally:
        datasets.load_dataset = load_dataset


class _Splits(dict[str, Any]):
    """Names the file when a task asks for a split that is not there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._absent_subject: dict[str, str | None] = {}

    def add(self, split: str, rows: list[dict[str, Any]], subject: str | None) -> None:
        if rows:
            self[split] = datasets.Dataset.from_list(rows)
        else:
            self._absent_subject[split] = subject

    def __missing__(self, split: str) -> Any:
        file = self._folder / f"{split}.jsonl"
        if split in self._absent_subject:
            raise MoequantError(f"{file} has no rows with the subject {self._absent_subject[split]}")
        raise MoequantError(f"--task-data lacks {file}")


def _read_rows(file: Path) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for place, row in read_json_lines(file):
        # `datasets` would fill a missing key with None, and the question would count as answered wrongly.
        if not isinstance(row, dict) or (rows and row.keys() != rows[0].keys()):
            raise MoequantError(f"{place}: every row must be an object with the same keys")
        rows.append(row)
    if not rows:
        raise MoequantError(f"{file} is empty")
    return rows
