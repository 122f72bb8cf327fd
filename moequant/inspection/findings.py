"""What the figures mean, in plain words, and what to do about it."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any

from moequant.calibration.statistics import SUPER_PEAK

_FEW_TOKENS = 20  # for the mean expert; below this, one that is merely rare often gets none
_HOT = 4.0  # times the mean load
_OVERFLOW = 0.05
_IMBALANCE = 1.2
_WORTHWHILE_GAIN = 0.05
_OUTLYING_ERROR = 2.0  # times the median expert's
_SHOWN = 4


def routing_findings(routing: dict[str, Any], top_k: int) -> Iterator[dict[str, str]]:
    layers = routing["layers"]
    experts = len(layers[0]["tokens"])
    if (expected := routing["tokens"] * top_k / experts) < _FEW_TOKENS:
        yield _finding(
            "few_tokens",
            f"The mean expert got only {expected:.3g} tokens, so these figures are mostly chance.",
            "Raise --samples, or add more --data.",
        )
    if dead := _marked(layers, "dead"):
        yield _finding(
            "dead",
            f"{len(dead):,} of {experts * len(layers):,} experts got no token: {_listed(dead)}.",
            "They may serve text that this data lacks. If you will serve such text, add it to --data for quantize.",
        )
    if outliers := _marked(layers, "super"):
        yield _finding(
            "super",
            f"Super experts, with activations over {SUPER_PEAK} times the median expert's: {_listed(outliers)}.",
            "Never prune them, however few tokens they get. Serve in bf16, as fp16 could overflow.",
        )
    worst = max(layers, key=lambda layer: layer["hottest_to_mean"])
    ratio, ceiling = worst["hottest_to_mean"], experts / top_k  # an expert gets each token once at most
    if ratio > min(_HOT, (1 + ceiling) / 2):
        yield _finding(
            "hot",
            f"Expert {worst['hottest']} of layer {worst['index']} gets {ratio / ceiling:.0%} of the tokens, "
            f"{ratio:.1f} times the mean load.",
            "On one GPU that costs nothing. Calibrate on more tokens than usual, so that rare experts get enough.",
        )
    if (overflow := fmean(layer["overflow"] for layer in layers)) > _OVERFLOW:
        yield _finding(
            "overflow",
            f"A capacity factor of {routing['capacity_factor']:g} would drop {overflow:.1%} of the routing choices.",
            "vLLM and transformers drop none. In a system that does, such as many trainers, a factor of "
            f"{math.ceil(10 * ratio) / 10:g} keeps them all on this data.",
        )
    yield from _imbalance_findings(layers, routing["gpus"])


def provenance_findings(provenance: dict[str, Any]) -> Iterator[dict[str, str]]:
    layers = provenance["layers"]
    if starved := _marked(layers, "starved"):
        yield _finding(
            "starved",
            f"Experts that calibration gave too few tokens ({len(starved):,}): {_listed(starved)}.",
            "Quantize again with more --samples, or with --data that reaches them.",
        )
    errors = [(error, layer["index"], expert) for layer in layers for expert, error in enumerate(layer["error"])]
    limit = _OUTLYING_ERROR * median(error for error, _, _ in errors)
    if outliers := [(layer, expert) for error, layer, expert in sorted(errors, reverse=True) if error > limit]:
        yield _finding(
            "error",
            f"Experts with over {_OUTLYING_ERROR:g} times the median error ({len(outliers):,}): {_listed(outliers)}.",
            "Check the 99th percentile of KL with `moequant eval`. A smaller --group-size lowers the error.",
        )


def _imbalance_findings(layers: Sequence[dict[str, Any]], gpus: int) -> Iterator[dict[str, str]]:
    if (imbalance := fmean(layer["imbalance"] for layer in layers)) <= _IMBALANCE:
        return
    default, placed = (fmean(layer["half_imbalance"][key] for layer in layers) for key in ("default", "placed"))
    advice = "Moving experts does not help on this data. Tensor parallelism loads all GPUs alike."
    if placed < default - _WORTHWHILE_GAIN:
        advice = (
            f"A placement fitted to half of the data takes the other half from {default:.2f} to {placed:.2f}; --json "
            "lists one. In vLLM, add --enable-eplb, or use tensor parallelism, which loads all GPUs alike."
        )
    yield _finding(
        "imbalance",
        f"With the experts spread over {gpus} GPUs, the busiest does {imbalance:.2f} times the mean work.",
        advice,
    )


def _finding(kind: str, text: str, advice: str) -> dict[str, str]:
    return {"kind": kind, "text": text, "advice": advice}


def _marked(layers: Sequence[dict[str, Any]], key: str) -> list[tuple[int, int]]:
    return [(layer["index"], expert) for layer in layers for expert in layer[key]]


def _listed(experts: Sequence[tuple[int, int]]) -> str:
    named = ", ".join(f"layer {layer} expert {expert}" for layer, expert in experts[:_SHOWN])
    return named + (f" and {len(experts) - _SHOWN:,} more" if len(experts) > _SHOWN else "")
