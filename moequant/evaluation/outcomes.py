"""From lm-eval's results to how a model did on each question."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from moequant.evaluation.paired import Questions
from moequant.evaluation.tasks import PreparedTask


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float]  # all of lm-eval's, by its own "metric,filter"
    num_fewshot: int | None  # None if the subtasks differ
    metric: str | None  # the first that is a mean of scores from 0 to 1; perplexity and BLEU are not
    questions: Questions | None
    subtasks: dict[str, "Outcome"] = field(default_factory=dict)


def read_outcomes(prepared: PreparedTask, results: dict[str, Any]) -> dict[str, Outcome]:
    """One outcome; or one for each member, if lm-eval gives the tag or group no score of its own."""
    choice, groups = prepared.choice, prepared.loaded["groups"]
    subtasks = {name: _of_subtask(name, task, results) for name, task in prepared.loaded["tasks"].items()}
    root = next(iter(groups.values()), None)
    if root is not None and root.has_aggregation:
        outcomes = {root.name: _of_group(root, subtasks, results)}
    else:
        outcomes = subtasks
    if choice.name == choice.task:
        return outcomes
    return {choice.name if len(outcomes) == 1 else f"{choice.name}/{name}": each for name, each in outcomes.items()}


def _metrics(name: str, results: dict[str, Any]) -> dict[str, float]:
    values = results["results"][name].items()
    return {
        key: float(value) for key, value in values if "," in key and isinstance(value, Real) and math.isfinite(value)
    }


def _of_subtask(name: str, task: Any, results: dict[str, Any]) -> Outcome:
    metrics = _metrics(name, results)
    for key in metrics:
        if questions := _questions(name, task, key, results):
            return Outcome(metrics, results["n-shot"][name], key, questions)
    return Outcome(metrics, results["n-shot"][name], None, None)


def _of_group(group: Any, subtasks: dict[str, Outcome], results: dict[str, Any]) -> Outcome:
    metrics, all_shots = _metrics(group.name, results), {each.num_fewshot for each in subtasks.values()}
    shots = all_shots.pop() if len(all_shots) == 1 else None
    by_size = {each.metric: each.weight_by_size for each in group.aggregate_metric_list}
    for key in metrics:
        members = [task for task in group.get_all_tasks() if key in subtasks[task.task_name].metrics]
        parts = [questions for task in members if (questions := _questions(task.task_name, task, key, results))]
        if len(parts) == len(members):
            return Outcome(metrics, shots, key, Questions.join(parts, by_size[key.partition(",")[0]]), subtasks)
    return Outcome(metrics, shots, None, None, subtasks)


def _questions(name: str, task: Any, key: str, results: dict[str, Any]) -> Questions | None:
    metric, _, answer_filter = key.partition(",")
    samples = [sample for sample in results["samples"][name] if sample["filter"] == answer_filter]
    scores: list[Any] = [sample.get(metric) for sample in samples]
    is_mean = getattr(task.aggregation().get(metric), "__name__", "mean") in ("mean", "nanmean")
    is_share = all(isinstance(score, Real | np.bool_) and 0 <= float(score) <= 1 for score in scores)
    if not (is_mean and is_share and task.higher_is_better().get(metric, True)):
        return None
    responses = [sample["filtered_resps"] for sample in samples]
    if task.OUTPUT_TYPE == "multiple_choice":
        # Some metrics ask for each choice again, without the question.
        counts = [len(task.doc_to_choice(s["doc"])) if "acc_mutual_info" in s else len(s["resps"]) for s in samples]
        answers: list[Any] = [np.argmax([r[0] for r in each[:n]]) for each, n in zip(responses, counts, strict=True)]
        chance = [1 / count for count in counts]
    else:
        answers = responses if task.OUTPUT_TYPE == "generate_until" else scores
        chance = [0.0] * len(samples)
    return Questions(np.array(scores, float), np.array(list(map(str, answers))), np.array(chance), np.ones(len(scores)))
