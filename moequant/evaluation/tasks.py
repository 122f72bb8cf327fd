"""lm-eval's tasks. Their requests are built once, so that every model is asked exactly the same."""

import contextlib
import functools
import io
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
import yaml
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from moequant.errors import MoequantError, nearest
from moequant.evaluation.answers import request_keys
from moequant.evaluation.suites import TaskChoice
from moequant.evaluation.task_data import local_rows

# lm-eval's whole index parses 14,000 files. These folders of it refer to nothing outside themselves.
_COMMON_FOLDERS = ("mmlu/default", "gsm8k")


@dataclass(frozen=True)
class PreparedTask:
    choice: TaskChoice
    loaded: dict[str, Any]  # as `TaskManager.load` gives it: the subtasks under "tasks", and their "groups"

    @property
    def requests(self) -> list[Any]:
        subtasks = self.loaded["tasks"].values()
        return [request for task in subtasks for request in task.instances for _ in range(request.repeats)]

    def score(self, answers: Mapping[str, Any]) -> dict[str, Any]:
        """lm-eval's results for a model whose answers, by `request_keys`, are all in hand."""
        for request in self.requests:
            request.resps = []
        results: dict[str, Any] = lm_eval.evaluate(
            lm=_Replay(answers), task_dict=self.loaded, limit=self.choice.limit, bootstrap_iters=0
        )
        return results


def prepare_task(choice: TaskChoice, task_data: Path | None) -> PreparedTask:
    """Does what `lm_eval.simple_evaluate` does before it asks the model, with the same seeds."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    rows = local_rows(task_data) if task_data else contextlib.nullcontext()
    no_bars = contextlib.redirect_stderr(io.StringIO())  # it draws one for each subtask
    with _explained(choice, task_data), rows, no_bars:
        loaded = _load(choice.task)
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise MoequantError(f"{name} runs the model's code or needs more than text; use lm-eval directly")
            own = task.get_config("num_fewshot")  # a task that says 0 allows no examples
            task.set_config("num_fewshot", (own or 0) if own == 0 or choice.num_fewshot is None else choice.num_fewshot)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            task.build_all_requests(limit=choice.limit)
            task.build_all_requests = lambda **_: None  # `lm_eval.evaluate` would draw new examples for each model
    return PreparedTask(choice, loaded)


def _load(task: str) -> dict[str, Any]:
    file = Path(task).expanduser()
    if file.suffix in (".yaml", ".yml") and file.is_file():
        # Given a group's path, lm-eval takes its list of members for its name. The members may lie beside it.
        group = yaml.load(file.read_bytes(), yaml.BaseLoader).get("group")
        index, task = (TaskManager(include_path=file.parent), group) if group else (_common_index(), str(file))
    elif task not in (index := _common_index()).task_index and task not in (index := _whole_index()).task_index:
        raise MoequantError(f"lm-eval has no task {task}; did you mean {nearest(task, index.task_index)}?")
    loaded: dict[str, Any] = index.load([task])
    return loaded


@functools.cache
def _whole_index() -> Any:
    return TaskManager()


@functools.cache
def _common_index() -> Any:
    folder = Path(lm_eval.__file__).with_name("tasks")
    return TaskManager(include_path=[folder / each for each in _COMMON_FOLDERS], include_defaults=False)


@contextlib.contextmanager
def _explained(choice: TaskChoice, task_data: Path | None) -> Iterator[None]:
    try:
        yield
    except MoequantError:
        raise
    except Exception as error:  # tasks bring their own templates and code, and the Hub its own errors
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        hint = "; --task-data reads its rows from local files" if isinstance(error, OSError) and not task_data else ""
        raise MoequantError(f"lm-eval cannot prepare {choice.task} ({reason}){hint}") from error


class _Replay(LM):
    def __init__(self, answers: Mapping[str, Any]) -> None:
        super().__init__()
        self._answers = answers

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        answers = (self._answers[key] for key in request_keys(requests))
        return [tuple(answer) if isinstance(answer, list) else answer for answer in answers]  # JSON has no tuples

    loglikelihood_rolling = generate_until = loglikelihood
