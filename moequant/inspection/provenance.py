"""How a quantized checkpoint was made and how each expert fared, from its manifest."""

from pathlib import Path
from typing import Any

from moequant.checkpoint.hub import fetch_file
from moequant.checkpoint.manifest import MANIFEST, mean_expert_error, read_manifest

_COPIED = ("recipe_name", "recipe", "schemes", "data", "source", "tensor_parallel")


def read_provenance(model: str) -> dict[str, Any] | None:
    """None for a bare config, and for a checkpoint that moequant did not make. No weight is downloaded."""
    folder = Path(model).expanduser()
    if not folder.exists():
        if not (file := fetch_file(model, MANIFEST)):
            return None
        folder = file.parent
    manifest = read_manifest(folder)
    if not manifest or not manifest["schemes"]["experts"]:  # the latter is only pruned
        return None
    layers = [_layer(layer["index"], layer["experts"]) for layer in manifest["layers"] if "experts" in layer]
    return {key: manifest[key] for key in _COPIED} | {"mean_error": mean_expert_error(manifest), "layers": layers}


def _layer(index: int, experts: dict[str, Any]) -> dict[str, Any]:
    by_matrix = experts["error"]
    return {
        "index": index,
        "error": [round(sum(errors) / len(errors), 5) for errors in zip(*by_matrix.values(), strict=True)],
        "error_by_matrix": by_matrix,
        "tokens": experts.get("tokens"),
        "starved": experts.get("starved", []),
    }
