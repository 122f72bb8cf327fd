"""One figure for each layer and expert, as colours."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_LOAD_EDGES = (1 / 8, 1 / 4, 1 / 2, 0.8, 1.25, 2, 4, 8)  # times the mean
_ERROR_LEVELS = 8
_TALLEST_ROW, _SHORTEST_ROW, _HEIGHT = 22, 6, 420  # pixels
_LABEL_HEIGHT, _MOST_COLUMN_LABELS = 14, 16


class Cell(NamedTuple):
    colour: str  # a class in the template's style sheet
    text: str


@dataclass(frozen=True)
class HeatMap:
    title: str
    rows: Mapping[int, Sequence[Cell]]  # by layer
    legend: Sequence[Cell]

    @property
    def columns(self) -> int:
        return max(map(len, self.rows.values()))

    @property
    def row_height(self) -> int:
        return max(_SHORTEST_ROW, min(_TALLEST_ROW, _HEIGHT // len(self.rows)))

    @property
    def rows_per_label(self) -> int:
        return -(-_LABEL_HEIGHT // self.row_height)

    @property
    def columns_per_label(self) -> int:
        return 1 << ((self.columns - 1) // _MOST_COLUMN_LABELS).bit_length()


def load_map(title: str, tokens: Mapping[int, Sequence[int]]) -> HeatMap:
    def cell(count: int, mean: float) -> Cell:
        return Cell(f"load{bisect.bisect(_LOAD_EDGES, count / mean)}" if count else "none", f"{count:,} tokens")

    means = {layer: sum(counts) / len(counts) for layer, counts in tokens.items()}
    rows = {layer: [cell(count, means[layer]) for count in counts] for layer, counts in tokens.items()}
    labels = [f"under {_LOAD_EDGES[0]:g}×", *(f"≥ {edge:g}×" for edge in _LOAD_EDGES)]
    labels[-1] += " the mean"
    return HeatMap(title, rows, [Cell("none", "no tokens"), *(Cell(f"load{n}", text) for n, text in enumerate(labels))])


def error_edges(errors: Iterable[float]) -> list[float]:
    """Where each colour starts. The outer hundredths are left out, or one outlier would wash out the rest."""
    ordered = sorted(errors)
    low, high = ordered[len(ordered) // 100], ordered[-1 - len(ordered) // 100]
    return sorted({low + (high - low) * level / _ERROR_LEVELS for level in range(1, _ERROR_LEVELS)})


def error_map(title: str, errors: Mapping[int, Sequence[float]], edges: Sequence[float]) -> HeatMap:
    rows = {
        layer: [Cell(f"error{bisect.bisect(edges, error)}", f"{error:.4f}") for error in each]
        for layer, each in errors.items()
    }
    labels = [f"under {edges[0]:.3f}", *(f"≥ {edge:.3f}" for edge in edges)]
    return HeatMap(title, rows, [Cell(f"error{level}", text) for level, text in enumerate(labels)])
