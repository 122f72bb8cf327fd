"""Byte counts as people write them."""

import re
from decimal import Decimal

from moequant.errors import MoequantError

_DECIMAL_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
_BINARY_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_FACTORS = {unit.lower(): factor for unit, factor in (_DECIMAL_UNITS | _BINARY_UNITS).items()}


def parse_size(size: str | int, option: str) -> int:
    """Bytes, from "8GB", "1.5 GiB" or an integer count. A string needs its unit. The error names `option`."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([kmgt]i?b)", str(size).strip().lower())
    count = int(Decimal(found[1]) * _FACTORS[found[2]]) if found else size
    if type(count) is not int or count <= 0:
        raise MoequantError(f"{option} must be a size such as 800MB, 16GB or 24GiB, not {size!r}")
    return count


def format_size(size: float) -> str:
    """Decimal units: 765 MB, 2.67 GB."""
    for unit, factor in _DECIMAL_UNITS.items():
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return f"{size:.0f} B"


def format_minimum(size: int) -> str:
    """Rounded up and with no space, so that it can be typed back as a size of at least `size`."""
    step = 10 ** max(0, len(str(size)) - 3)
    return format_size(max(size + -size % step, _DECIMAL_UNITS["kB"])).replace(" ", "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
