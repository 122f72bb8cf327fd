"""Results go to standard output, progress and errors to standard error. Nothing is read as markup."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from moequant.errors import MoequantError
from moequant.system.progress import Progress

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class TerminalProgress(Progress):
    """A bar with the time left. In a log file, a line now and then."""

    def track[Step](self, steps: Sequence[Step], description: str) -> Iterable[Step]:
        from tqdm import tqdm

        layout = "{desc} {bar:24} {n}/{total}, {elapsed} so far, {remaining} left"
        if err.is_terminal:
            return tqdm(steps, description, bar_format=layout, leave=False)  # type: ignore[no-any-return]
        return tqdm(steps, description, bar_format=layout, mininterval=15, miniters=1, delay=3, file=_Lines())  # type: ignore[no-any-return]

    def note(self, message: str) -> None:
        err.print(message)

    def warn(self, message: str) -> None:
        err.print(f"warning: {message}")


class _Lines:
    """Takes what would redraw a bar, and prints it as lines."""

    _last = ""

    def write(self, text: str) -> None:
        if (line := text.strip()) and line != self._last:
            err.print(line)
            self._last = line

    def flush(self) -> None:
        err.file.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is aligned left and the others right. No cell is ever cut short."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(Text(title), justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if out.is_terminal else 1000, highlight=False).print(table)


def require_writable(*paths: Path | None) -> None:
    """Called before a long job, so that its result is not lost to a mistyped path."""
    for path in filter(None, paths):
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise MoequantError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))


def write_json(path: Path | None, content: Any) -> None:
    if path:
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
