"""Every model's task scores, each candidate's paired with its source's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moequant.errors import MoequantError
from moequant.evaluation.answers import collect_answers
from moequant.evaluation.backends import Backend, release_memory
from moequant.evaluation.cache import ResultCache
from moequant.evaluation.outcomes import Outcome, read_outcomes
from moequant.evaluation.paired import accuracy, paired_difference
from moequant.evaluation.suites import TaskChoice
from moequant.evaluation.tasks import PreparedTask, prepare_task
from moequant.models.stored import StoredModel
from moequant.progress import Progress


def prepare_tasks(
    choices: Sequence[TaskChoice], task_data: str | Path | None, progress: Progress
) -> list[PreparedTask]:
    folder = Path(task_data).expanduser() if task_data else None
    if folder and not folder.is_dir():
        raise MoequantError(f"--task-data must be a folder, and {task_data} is not")
    progress.note(f"Preparing {', '.join(choice.name for choice in choices)}")
    return [prepare_task(choice, folder) for choice in choices]


def score_tasks(
    models: Sequence[StoredModel],
    caches: Sequence[ResultCache],
    tasks: Sequence[PreparedTask],
    backend: Backend,
    progress: Progress,
) -> list[dict[str, Any]]:
    """For each model, its report by task. The first is the baseline."""
    requests = {task.choice.name: task.requests for task in tasks}
    outcomes: list[dict[str, Outcome]] = []
    for model, cache in zip(models, caches, strict=True):
        release_memory()
        collect_answers(model, backend, requests, cache, progress)
        outcomes.append({})
        for task in tasks:
            outcomes[-1] |= read_outcomes(task, task.score(cache.values))
    return [_reports(own, outcomes[0] if number else {}) for number, own in enumerate(outcomes)]


def _reports(outcomes: dict[str, Outcome], baselines: dict[str, Outcome]) -> dict[str, Any]:
    reports = {}
    for name, outcome in outcomes.items():
        baseline = baselines.get(name)
        report: dict[str, Any] = {"acc": None, "metric": outcome.metric, "num_fewshot": outcome.num_fewshot}
        if outcome.questions:
            report |= accuracy(outcome.questions)
            if baseline and baseline.questions and baseline.metric == outcome.metric:
                report |= paired_difference(baseline.questions, outcome.questions)
        subtasks = _reports(outcome.subtasks, baseline.subtasks if baseline else {})
        reports[name] = report | {"metrics": outcome.metrics, "subtasks": subtasks}
    return reports
