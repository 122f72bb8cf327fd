"""Checking what anyone may have written, with pydantic, and naming the first mistake in one line."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError, WrapValidator, create_model

from moequant.errors import MoequantError, nearest

# By pydantic's type of error. For any other, its own message is used.
_COMPLAINTS = {
    "bool_type": "must be true or false",
    "dataclass_type": "must hold lines of the form `key: value`",
    "list_type": "must be a list",
    **dict.fromkeys(("dict_type", "model_type"), "must be an object"),
    **dict.fromkeys(("string_type", "string_unicode"), "must be text"),
}


def json_object(**keys: Any) -> Any:
    """A model of the keys that are read, which ignores any other. A key given as (type, None) may be absent."""
    return create_model("JsonObject", __config__={"strict": True, "defer_build": True}, **keys)


def list_of(kind: Any) -> Any:
    """For models made by `json_object`, which mypy does not take for types."""
    return list[kind]


def by_name(kind: Any) -> Any:
    return dict[Text, kind]


def described(words: str) -> WrapValidator:
    """Last in an annotation: whichever of its checks fails, the value is told that it must be `words`."""

    def check(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"must be {words}") from error

    return WrapValidator(check)


def whole_number(low: int, high: int | None = None) -> Any:
    """The metadata for an `Annotated[int, ...]`, to be unpacked. Both ends are included."""
    words = f"a whole number from {low} {f'to {high:,}' if high else 'up'}"
    return Field(ge=low, le=high or (1 << 63) - 1, strict=True), described(words)


Count = Annotated[int, *whole_number(0)]
Positive = Annotated[int, *whole_number(1)]
Text = Annotated[str, Field(min_length=0)]  # a constraint makes pydantic refuse half a surrogate pair, as print would


def validate(kind: Any, content: Any, label: str = "") -> Any:
    """`content` as a `kind`. An error names the place in it, as `layers[3].index`, or the whole of it by `label`."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as errors:
        error = errors.errors()[0]
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]]
    place, value = "".join(steps).removeprefix("."), error["input"]
    if error["type"] in ("unexpected_keyword_argument", "invalid_key"):
        raise MoequantError(f"unknown key `{place}`; did you mean `{_nearest_key(kind, place)}`?")
    if error["type"] == "missing":
        raise MoequantError(f"`{place}` is missing")
    complaint = _COMPLAINTS.get(error["type"], error["msg"].removeprefix("Value error, "))
    shown = "a list or mapping" if isinstance(value, list | dict | set) else f"{value!r:.80}"
    raise MoequantError(f"{f'`{place}`' if place else label} {complaint}, not {shown}")


def _nearest_key(kind: Any, place: str) -> str:
    """Searched at every level, since a right name at the wrong indentation is a common slip."""
    section, _, key = place.rpartition(".")
    paths = sorted(_all_keys(kind, ""), key=lambda path: path.startswith(section))
    by_key = {path.rpartition(".")[2]: path for path in paths}
    return by_key[nearest(key, by_key)]


def _all_keys(kind: Any, prefix: str) -> Iterator[str]:
    for inner in get_args(kind):
        yield from _all_keys(inner, prefix)
    for field in dataclasses.fields(kind) if isinstance(kind, type) and dataclasses.is_dataclass(kind) else ():
        yield prefix + field.name
        yield from _all_keys(field.type, f"{prefix}{field.name}.")
