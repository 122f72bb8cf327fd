"""Which tasks to run, and how: from names, or from a suite's YAML file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import with_config

from moequant.errors import MoequantError
from moequant.system.validation import Count, Positive, validate
from moequant.system.yaml_files import YamlFiles

_SUITES = YamlFiles("suite", "eval/suites")


@dataclass(frozen=True)
class TaskChoice:
    name: str  # in the results
    task: str  # to lm-eval: a task, a group, a tag, or a YAML file
    num_fewshot: int | None = None  # None is the task's own
    limit: int | None = None  # questions of each subtask


@with_config(extra="forbid", coerce_numbers_to_str=True)
@dataclass
class _Entry:
    task: str | None = None
    num_fewshot: Count | None = None
    limit: Positive | None = None


def choose_tasks(
    tasks: str | Sequence[str], suite: str | Path | None, num_fewshot: int | None, limit: int | None
) -> list[TaskChoice]:
    """`num_fewshot` is for the tasks that a suite gives none, and `limit` caps them all."""
    validate(Count | None, num_fewshot, "--num-fewshot")
    validate(Positive | None, limit, "--limit")
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    choices = {choice.name: choice for choice in (_SUITES.load(suite, _parse_suite) if suite else ())}
    for name in names:
        choices.setdefault(name, TaskChoice(name, name))
    return [
        replace(
            choice,
            num_fewshot=num_fewshot if choice.num_fewshot is None else choice.num_fewshot,
            limit=min((each for each in (limit, choice.limit) if each is not None), default=None),
        )
        for choice in choices.values()
    ]


def _parse_suite(content: Any) -> list[TaskChoice]:
    if not isinstance(content, dict) or not content:
        raise MoequantError("a suite holds lines of the form `mmlu: {num_fewshot: 5}`")
    entries = validate(dict[str, _Entry], {str(name): settings or {} for name, settings in content.items()})
    return [TaskChoice(name, each.task or name, each.num_fewshot, each.limit) for name, each in entries.items()]
