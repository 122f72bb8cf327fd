"""`--vllm-args`, for `eval` and `bench`. lm-eval's parser is not used, since `bench` runs without lm-eval."""

import contextlib
from collections.abc import Mapping
from typing import Any

import yaml

from moequant.errors import MoequantError


def parse_vllm_args(arguments: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """From "KEY=VALUE,KEY=VALUE". A mapping is taken as it is."""
    if not isinstance(arguments, str):
        return dict(arguments or {})
    try:
        return {key.strip(): _value(value) for key, value in (each.split("=", 1) for each in arguments.split(","))}
    except (ValueError, yaml.YAMLError) as error:
        raise MoequantError(f"--vllm-args takes KEY=VALUE,KEY=VALUE, not {arguments!r}") from error


def _value(text: str) -> Any:
    """As YAML reads it, with Python's spellings too: None, and numbers such as 1e-3."""
    if text.strip().lower() == "none":
        return None
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return yaml.safe_load(text)
