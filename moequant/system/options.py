"""How a keyword of the Python API and a flag of the command line stand for each other."""

from collections.abc import Sequence
from pathlib import Path

DEFAULT_RECIPE = "per-expert-awq"  # not in recipe.py, so that --help need not import pydantic


def flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def listed(names: str | Path | Sequence[str | Path] | None) -> list[str]:
    """What a flag that may be repeated gives. Python callers may pass a single name."""
    return [str(names)] if isinstance(names, str | Path) else [str(name) for name in names or ()]
