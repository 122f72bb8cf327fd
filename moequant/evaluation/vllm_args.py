"""`--backend vllm` and `--vllm-args`, for `eval` and `bench`. Not lm-eval's parser: `bench` runs without it."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import yaml

from moequant.errors import MoequantError


def require_backend(name: str, vllm_args: object) -> None:
    if name not in ("hf", "vllm"):
        raise MoequantError(f"--backend must be hf or vllm, not {name}")
    if name == "hf" and vllm_args:
        raise MoequantError("--vllm-args needs --backend vllm")


def missing_vllm() -> MoequantError:
    remedy = "pip install vllm"
    if sys.version_info >= (3, 15):
        remedy = "it has no build for Python 3.15 or later, so install vllm and moequant on Python 3.14"
    return MoequantError(f"--backend vllm needs vLLM in this environment: {remedy}")


def parse_vllm_args(arguments: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """From "KEY=VALUE,KEY=VALUE". A mapping is taken as it is."""
    parsed = _pairs(arguments) if isinstance(arguments, str) else dict(arguments or {})
    if "model" in parsed:  # lm-eval would pass it on, and score that one model under every name
        raise MoequantError("--vllm-args cannot set model: the models are the command's arguments")
    return parsed


def _pairs(arguments: str) -> dict[str, Any]:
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
