"""Which tasks to run, and how: from names, or from a suite's YAML file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from moequant.errors import MoequantError, nearest

_PACKAGE = Path(__file__).parents[1]
_BUILT_IN = (_PACKAGE / "suites", _PACKAGE.parent / "eval" / "suites")  # in a wheel, and in a checkout
_FILE_LIMIT = 64_000  # bytes
_LEAST = {"num_fewshot": 0, "limit": 1}


@dataclass(frozen=True)
class TaskChoice:
    name: str  # in the results
    task: str  # to lm-eval: a task, a group, a tag, or a YAML file
    num_fewshot: int | None = None  # None is the task's own
    limit: int | None = None  # questions of each subtask

    def __post_init__(self) -> None:
        for key, least in _LEAST.items():
            if (value := getattr(self, key)) is not None and (type(value) is not int or value < least):
                raise MoequantError(f"{key} of {self.name} must be a whole number from {least} up, not {value!r}")


def choose_tasks(
    tasks: str | Sequence[str], suite: str | Path | None, num_fewshot: int | None, limit: int | None
) -> list[TaskChoice]:
    """`num_fewshot` is for the tasks that a suite gives none, and `limit` caps them all."""
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    choices = {choice.name: choice for choice in (_read_suite(suite) if suite else ())}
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


def _read_suite(suite: str | Path) -> list[TaskChoice]:
    built_in = {path.stem: path for folder in _BUILT_IN for path in sorted(folder.glob("*.yaml"))}
    path = built_in.get(str(suite), Path(suite).expanduser())
    if not path.is_file():
        raise MoequantError(f"no such suite: {suite} is not a file, and not one of {', '.join(built_in)}")
    if path.stat().st_size > _FILE_LIMIT:
        raise MoequantError(f"{path} is too large to be a suite (over 64 kB)")
    try:
        content = yaml.safe_load(path.read_bytes())
        if not isinstance(content, dict) or not content:
            raise MoequantError("a suite holds lines of the form `mmlu: {num_fewshot: 5}`")
        return [_entry(str(name), settings or {}) for name, settings in content.items()]
    except (yaml.YAMLError, RecursionError, ValueError, MoequantError) as error:
        raise MoequantError(f"{path}: {' '.join(str(error).split())}") from error


def _entry(name: str, settings: Any) -> TaskChoice:
    keys = ("task", *_LEAST)
    if not isinstance(settings, dict):
        raise MoequantError(f"`{name}` must hold a mapping with any of {', '.join(keys)}")
    for key in settings.keys() - set(keys):
        raise MoequantError(f"unknown key `{name}.{key}`; did you mean `{nearest(str(key), keys)}`?")
    return TaskChoice(name, str(settings.get("task", name)), settings.get("num_fewshot"), settings.get("limit"))
