"""Results go to standard output, progress and errors to standard error. Nothing is read as markup."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from rich.console import Console

from moequant.errors import MoequantError
from moequant.progress import Progress

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class TerminalProgress(Progress):
    """A bar with the time left, of all the passes that are expected. In a log file, a line now and then."""

    def __init__(self) -> None:
        self._passes: list[tuple[str, float]] = []  # those yet to start
        self._steps, self._left = 0, ""
        self._later_seconds = 0.0  # for those passes

    def expect(self, passes: Sequence[tuple[str, float]], steps: int) -> None:
        self._passes, self._steps = list(passes), steps

    def track[Step](self, steps: Sequence[Step], description: str) -> Iterator[Step]:
        from tqdm import tqdm

        cost, began = self._start(description), monotonic()
        layout = "{desc} {bar:24} {n}/{total}, {elapsed} so far{postfix}"
        in_log = {"mininterval": 15, "miniters": 1, "delay": 3, "file": _Lines()}
        options: dict[str, Any] = {"leave": False} if err.is_terminal else in_log
        with tqdm(total=len(steps), desc=description, bar_format=layout, postfix=self._left, **options) as bar:
            for done, step in enumerate(steps, 1):
                yield step
                pace = (monotonic() - began) / done
                if cost:
                    self._later_seconds = pace / cost * self._steps * sum(later for _, later in self._passes)
                left = tqdm.format_interval(pace * (len(steps) - done) + self._later_seconds)
                self._left = f"about {left} left in all" if self._passes else ""
                bar.set_postfix_str(self._left or f"{left} left", refresh=False)
                bar.update()

    def _start(self, description: str) -> float:
        """The cost of this pass, or 0 if it was not expected. Any before it were done by an earlier run."""
        for index, (expected, cost) in enumerate(self._passes):
            if expected == description:
                del self._passes[: index + 1]
                return cost
        return 0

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
