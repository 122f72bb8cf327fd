"""The manifest: how a checkpoint was made, and what it holds. docs/format.md describes its keys."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from moequant import __version__
from moequant.checkpoint.hub import read_json
from moequant.errors import MoequantError

MANIFEST = "moequant.json"
FORMAT_VERSION = 1


def library_versions() -> dict[str, str]:
    return {"moequant": __version__, **{name: version(name) for name in ("torch", "transformers", "safetensors")}}


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a checkpoint that another tool made."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise MoequantError(
            f"{folder / MANIFEST} has format version {manifest.get('format_version')}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade moequant"
        )
    return manifest


def is_calibrated(manifest: dict[str, Any]) -> bool:
    """Whether the experts' errors are those of their outputs. Pruning and a budget use data even with `rtn`."""
    return bool({"gptq", "awq"} & manifest["recipe"]["stages"].keys())


def starved_experts(manifest: dict[str, Any]) -> list[tuple[int, int, int]]:
    """(layer, expert, tokens) of each expert that calibration gave too few tokens."""
    return [
        (layer["index"], expert, layer["experts"]["tokens"][expert])
        for layer in manifest["layers"]
        for expert in layer.get("experts", {}).get("starved", ())
    ]


def mean_expert_error(manifest: dict[str, Any]) -> float | None:
    """None if the experts are not quantized."""
    errors = [
        error
        for layer in manifest["layers"]
        for matrix in layer.get("experts", {}).get("error", {}).values()
        for error in matrix
    ]
    return sum(errors) / len(errors) if errors else None
