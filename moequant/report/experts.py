"""What quantized checkpoints' manifests say of their experts."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from moequant.checkpoint.manifest import error_meaning
from moequant.formats.targets import describe_schemes
from moequant.report.curves import Curves, Series
from moequant.report.heat_maps import error_edges, error_map, load_map
from moequant.report.page import Block


def recipe_summary(provenance: dict[str, Any]) -> str:
    tokens = sum(each["tokens"] for each in provenance["data"])
    sources = ", ".join(each["source"] for each in provenance["data"])
    return f"{provenance['recipe_name']}, " + (f"on {tokens:,} tokens of {sources}" if tokens else "with no data")


def schemes_summary(schemes: dict[str, Any]) -> str:
    return "; ".join(f"{part[0].lower()}{part[1:]}: {scheme}" for part, scheme in describe_schemes(schemes))


def expert_figures(checkpoints: Mapping[str, dict[str, Any]]) -> Iterator[Block]:
    """`checkpoints` has each one's provenance by its name. Their error maps share one scale."""
    errors = {name: _by_layer(provenance, "error") for name, provenance in checkpoints.items()}
    if not errors:
        return
    if len({error_meaning(provenance) for provenance in checkpoints.values()}) > 1:
        yield "An error of weights and an error of outputs cannot be compared with each other."
    for title, summary in (("Mean expert error by depth", fmean), ("Worst expert's error by depth", max)):
        series: list[Series] = [
            (name, [(layer, summary(each)) for layer, each in rows.items()]) for name, rows in errors.items()
        ]
        yield Curves(title, "Layer", series)
    edges = error_edges(error for rows in errors.values() for each in rows.values() for error in each)
    shown = []
    for name, provenance in checkpoints.items():
        yield error_map(f"{name}: relative error of each expert's {error_meaning(provenance)}", errors[name], edges)
        if (tokens := _by_layer(provenance, "tokens")) and tokens not in shown:
            shown.append(tokens)
            yield load_map(f"{name}: calibration tokens of each expert", tokens)


def _by_layer(provenance: dict[str, Any], key: str) -> dict[int, Any]:
    return {layer["index"]: layer[key] for layer in provenance["layers"] if layer[key]}
