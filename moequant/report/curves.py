"""The geometry of a line chart, in the units of its SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

Series = tuple[str, Sequence[tuple[float, float]]]  # a name and its points
_TICKS = 5


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]  # the first and the last are its ends
    start: float
    end: float
    is_log: bool = False

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(each) if self.is_log else each for each in (self.ticks[0], self.ticks[-1], value))
        return round(self.start + (self.end - self.start) * ((at - low) / (high - low) if high > low else 0.5), 1)

    def label(self, tick: float) -> str:
        return f"{tick:,.10g}"


@dataclass(frozen=True)
class Curves:
    title: str
    x_title: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False

    width: ClassVar[int] = 500
    height: ClassVar[int] = 260

    @cached_property
    def x(self) -> Axis:
        values = sorted({x for _, points in self.series for x, _ in points})
        every = math.ceil(len(values) / (2 * _TICKS))
        inner = values[: max(1, len(values) - every) : every]  # none so near the last that their labels would meet
        return Axis(sorted({*inner, values[-1]}), 68, self.width - 24, self.log_x)

    @cached_property
    def y(self) -> Axis:
        values = [y for _, points in self.series for _, y in points]
        return Axis(_decades(values) if self.log_y else _from_zero(max(values)), self.height - 44, 10, self.log_y)


def _from_zero(highest: float) -> list[float]:
    rough = (highest or 1) / _TICKS
    unit = 10 ** math.floor(math.log10(rough))
    step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    return [step * number for number in range(max(1, math.ceil(highest / step)) + 1)]


def _decades(values: Sequence[float]) -> list[float]:
    first, last = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    return [10.0**power for power in range(first, last + 1)]
