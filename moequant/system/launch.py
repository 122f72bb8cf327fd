"""This process's place among those that torchrun started. torch is not imported, so the command line can ask."""

import os
from dataclasses import dataclass

from moequant.errors import MoequantError


class ReportedByFirstRank(MoequantError):
    """The run has stopped on every rank, and rank 0 raises an error with the same message."""


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    count: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_count: int = 1


def current_launch() -> Launch:
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return Launch()
    launch = Launch(
        _number("RANK", 0), _number("WORLD_SIZE", 1), _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1)
    )
    if launch.rank >= launch.count:
        raise MoequantError(f"RANK is {launch.rank}, and must be less than WORLD_SIZE, which is {launch.count}")
    return launch


def _number(variable: str, least: int) -> int:
    value = os.environ.get(variable, str(least))
    if not value.isdecimal() or int(value) < least:
        raise MoequantError(f"{variable} must be a whole number of at least {least}, not {value!r}")
    return int(value)
