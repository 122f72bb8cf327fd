"""What a reader of a comparison must be told, and whether it stays within the limits that were set."""

from collections.abc import Sequence
from typing import Any

from moequant.formats.quantization_config import quantized_at_run_time
from moequant.models.stored import StoredModel

_ROUNDING = 1e-9  # so that a drop of exactly the limit passes


def unsimulated_rounding(candidate: StoredModel, backend: str) -> list[str]:
    if not (rounded := " and ".join(quantized_at_run_time(candidate.checkpoint.quantization))):
        return []
    figures = "fidelity is that" if backend == "vllm" else "figures are those"
    return [
        f"{candidate.checkpoint.name} also quantizes its {rounded} when it is served, which is not simulated, so its "
        f"{figures} of its weights alone, and flattering; --backend vllm scores tasks as served"
    ]


def pruning_in_words(model: dict[str, Any]) -> str:
    return f"{model['pruned_experts']} of each layer's {model['experts'] + model['pruned_experts']} experts"


def pruning_warnings(models: Sequence[dict[str, Any]]) -> list[str]:
    return [
        f"{model['name']} has {pruning_in_words(model)} pruned, so languages and kinds of text that were not scored "
        "here may have lost far more; add each that you will serve with --data"
        for model in models
        if model["pruned_experts"]
    ]


def chance_warnings(baseline: dict[str, Any], candidates: Sequence[dict[str, Any]]) -> list[str]:
    messages = []
    for task, score in baseline["tasks"].items():
        if score.get("at_chance"):
            messages.append(
                f"{task}: the source's {score['acc']:.1%} on {score['questions']:,} questions is no better than "
                f"chance ({score['chance']:.0%}), so a change there is neither a gain nor a loss"
            )
        else:
            fallen = (each["name"] for each in candidates if each["tasks"][task].get("at_chance"))
            messages += [f"{task}: {name} scores at chance level, and its source does not" for name in fallen]
    return messages


def exceeded_limits(candidates: Sequence[dict[str, Any]], most_kl: float | None, most_drop: float | None) -> list[str]:
    """`most_drop` is in percentage points."""
    failures = []
    for candidate in candidates:
        name = candidate["name"]
        for source, fidelity in candidate["fidelity"].items():
            if most_kl is not None and fidelity["kl"] > most_kl:
                failures.append(f"{name}: KL on {source} is {fidelity['kl']:.3g}, above {most_kl:g}")
        if most_drop is None:
            continue
        drops = {
            task: -100 * score["difference"] for task, score in candidate["tasks"].items() if "difference" in score
        }
        if not drops:
            failures.append(f"{name}: no task has an accuracy, so --fail-above-drop has nothing to judge")
        for task, drop in drops.items():
            if drop > most_drop + _ROUNDING:
                failures.append(f"{name}: {task} drops by {drop:.2f} points, above {most_drop:g}")
    return failures
