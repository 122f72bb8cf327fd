"""The manifest: how a checkpoint was made, and what it holds. docs/outputs.md describes its keys."""

import hashlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from moequant import __version__
from moequant.checkpoint.hub import read_json
from moequant.errors import MoequantError
from moequant.system.validation import Count, Positive, Text, by_name, described, json_object, list_of, validate

MANIFEST = "moequant.json"
FORMAT_VERSION = 1
_HASHING_THREADS = 8
_Error = Annotated[float, Field(ge=0, lt=1e38), described("a finite number from 0 up")]  # so that sums stay finite
_SCHEME = json_object(bits=Positive, group_size=Positive) | None
_EXPERTS = json_object(error=by_name(list[_Error]), tokens=(list[Count], None), starved=(list[Count], None))
_LAYER = json_object(index=Count, experts=(_EXPERTS, None), pruning=(json_object(kept=list[Count]), None))
# The keys that may be absent came after the first release, or come only with some options.
_MANIFEST = json_object(
    format_version=Positive,
    source=json_object(name=Text),
    recipe_name=Text,
    recipe=json_object(stages=by_name(Any)),
    schemes=json_object(experts=_SCHEME, dense=_SCHEME, parts=(by_name(_SCHEME), None)),
    pruned_experts=(Count, None),
    tensor_parallel=Positive,
    rotation_seed=Count | None,
    rotation_order=(list[Count] | None, None),
    data=list_of(json_object(source=Text, rows=Positive, tokens=Positive, sha256=Text)),
    layers=list_of(_LAYER),
    sha256=(by_name(Text), None),
    quantization_sha256=(Text, None),
    source_checksums=(list[Text], None),
)


def library_versions() -> dict[str, str]:
    return {"moequant": __version__, **{name: version(name) for name in ("torch", "transformers", "safetensors")}}


def file_hashes(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Several files at once: one thread would take minutes for a large model."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return dict(zip(names, pool.map(_sha256, (folder / name for name in names)), strict=True))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a checkpoint that another tool made."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = read_json(folder / MANIFEST)
    if type(found := manifest.get("format_version")) is int and found > FORMAT_VERSION:
        raise MoequantError(
            f"{folder / MANIFEST} has format version {found}, and this release reads version {FORMAT_VERSION}; "
            "upgrade moequant"
        )
    try:
        validate(_MANIFEST, manifest)
        _require_consistent(manifest)
    except MoequantError as error:
        raise MoequantError(f"{folder / MANIFEST} is damaged: {error}") from error
    return manifest


def _require_consistent(manifest: dict[str, Any]) -> None:
    if [layer["index"] for layer in manifest["layers"]] != list(range(len(manifest["layers"]))):
        raise MoequantError("its layers are not numbered in order")
    reports = [layer["experts"] for layer in manifest["layers"] if "experts" in layer]
    counts = {len(errors) for report in reports for errors in report["error"].values() or [()]}
    counts |= {len(report["tokens"]) for report in reports if "tokens" in report}
    if len(counts) != bool(manifest["schemes"]["experts"]) or 0 in counts:
        raise MoequantError("its layers do not each report on every expert")
    if any(expert >= len(report.get("tokens", ())) for report in reports for expert in report.get("starved", ())):
        raise MoequantError("`starved` lists an expert that does not exist")
    if any(each["tokens"] < each["rows"] for each in manifest["data"]):
        raise MoequantError("its data has fewer tokens than rows")
    for name in manifest.get("sha256", ()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise MoequantError(f"it names a file outside its folder, {name}")


def is_calibrated(manifest: dict[str, Any]) -> bool:
    """Whether the experts' errors are those of their outputs. Pruning and a budget use data even with `rtn`."""
    return bool({"gptq", "awq"} & manifest["recipe"]["stages"].keys())


def error_meaning(manifest: dict[str, Any]) -> str:
    return "outputs on the calibration tokens" if is_calibrated(manifest) else "weights"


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
