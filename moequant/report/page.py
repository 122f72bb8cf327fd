"""A page and its parts. Every string in them is text: only the template holds markup."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moequant import __version__
from moequant.report.curves import Curves
from moequant.report.heat_maps import HeatMap


@dataclass(frozen=True)
class Table:
    """A row of one cell is a heading for the rows below it."""

    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Commands:
    lines: Sequence[str]


Block = str | Table | Commands | HeatMap | Curves


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Remark:
    text: str
    advice: str = ""
    tone: Literal["plain", "warning", "bad"] = "plain"


@dataclass(frozen=True)
class Page:
    command: str
    subject: str
    verdict: str
    remarks: Sequence[Remark] = ()
    sections: Sequence[Section] = field(default_factory=list)

    def html(self) -> str:
        import jinja2

        environment = jinja2.Environment(
            autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
        )
        environment.filters["kind"] = lambda block: type(block).__name__
        template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
        return template.render(page=self, version=__version__)

    def write(self, path: Path) -> None:
        path.write_text(self.html(), encoding="utf-8", errors="replace")  # a file name need not be valid Unicode
