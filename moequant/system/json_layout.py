"""Checking JSON that anyone may have written, so that the code which reads it can take its shape for granted.

A layout looks like the value that it describes:

    {"a": X, "b?": X}   an object; `b` may be absent, and other keys are not looked at
    {str: X}            an object with any keys
    [X]                 a list
    (X, None)           X or null
    range(1, 9)         a whole number in that range
    float               a finite number from 0 up
    str, bool, object   text, true or false, anything
"""

from typing import Any

from moequant.errors import MoequantError

COUNT = range(1 << 63)
POSITIVE = range(1, 1 << 63)
_LARGEST = 1e38  # so that sums and squares stay finite


def require_layout(value: Any, layout: Any, place: str = "") -> None:
    """The error names the first value that is not as it should be, as `layers[3].index`."""
    if isinstance(layout, tuple):
        if value is not None:
            require_layout(value, layout[0], place)
    elif wanted := _unmet(value, layout):
        raise MoequantError(f"`{place}` must be {wanted}")
    elif isinstance(layout, list):
        for index, item in enumerate(value):
            require_layout(item, layout[0], f"{place}[{index}]")
    elif isinstance(layout, dict) and str in layout:
        for key, item in value.items():
            require_layout(key, str, f"the keys of {place}")
            require_layout(item, layout[str], f"{place}.{key}")
    elif isinstance(layout, dict):
        for marked, inner in layout.items():
            key = marked.removesuffix("?")
            if key in value:
                require_layout(value[key], inner, f"{place}.{key}".lstrip("."))
            elif key == marked:
                raise MoequantError(f"`{f'{place}.{key}'.lstrip('.')}` is missing")


def _unmet(value: Any, layout: Any) -> str | None:
    """What the value itself should be, if it is not."""
    if isinstance(layout, range):
        upper = "up" if layout.stop == COUNT.stop else f"to {layout[-1]:,}"
        return None if type(value) is int and value in layout else f"a whole number from {layout.start} {upper}"
    if layout is float:
        return None if type(value) in (int, float) and 0 <= value < _LARGEST else "a finite number from 0 up"
    if layout is str:  # JSON can hold half of a surrogate pair, which cannot be printed
        return None if isinstance(value, str) and value.encode(errors="replace").decode() == value else "text"
    kind = layout if isinstance(layout, type) else type(layout)
    return None if isinstance(value, kind) else {dict: "an object", list: "a list", bool: "true or false"}[kind]
