"""Byte counts as people write them."""


def format_size(size: float) -> str:
    """Decimal units: 765 MB, 2.67 GB."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return f"{size:.0f} B"
