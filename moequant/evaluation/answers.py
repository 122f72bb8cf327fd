"""Getting a model's answers to lm-eval's requests, a part at a time, and keeping each part."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from moequant.errors import MoequantError
from moequant.evaluation.backends import Backend
from moequant.evaluation.cache import ResultCache, digest
from moequant.models.stored import StoredModel
from moequant.progress import Progress


def request_keys(requests: Sequence[Any]) -> list[str]:
    """By all that is asked, so that other data or prompts never meet an old answer. Repeats are told apart."""
    seen: Counter[str] = Counter()
    keys = []
    for request in requests:
        key = digest([request.request_type, request.args])
        keys.append(f"{key}-{seen[key]}")
        seen[key] += 1
    return keys


def collect_answers(
    model: StoredModel, backend: Backend, requests: dict[str, list[Any]], cache: ResultCache, progress: Progress
) -> None:
    """Put into the cache what it lacks of each task's requests. The model is loaded only if there is any."""
    name, everything = model.checkpoint.name, list(itertools.chain(*requests.values()))
    missing = {task: _missing(requests[task], cache) for task in requests}
    if kept := len(everything) - sum(map(len, missing.values())):
        progress.note(f"{name}: {kept:,} of {len(everything):,} answers are in the cache")
    if not any(missing.values()):
        return
    with backend.open(model, everything) as language_model:
        for task, pending in missing.items():
            for part in progress.track(_parts(pending, backend.loads_for_each_call), f"{task} on {name}"):
                keys, asked = zip(*part, strict=True)
                torch.manual_seed(int(keys[0][:8], 16))  # for tasks that sample
                answers = getattr(language_model, asked[0].request_type)(list(asked), disable_tqdm=True)
                if any(map(_is_nan, answers)):
                    raise MoequantError(f"{name} is broken: its probabilities on {task} are not numbers")
                cache.update(dict(zip(keys, answers, strict=True)))


def _missing(requests: Sequence[Any], cache: ResultCache) -> list[tuple[str, Any]]:
    return [pair for pair in zip(request_keys(requests), requests, strict=True) if pair[0] not in cache.values]


def _parts(pending: list[tuple[str, Any]], at_once: bool) -> list[list[tuple[str, Any]]]:
    """Whole questions of one request type, in order. Larger parts share more, and smaller ones lose less."""
    parts = []
    for kind in dict.fromkeys(request.request_type for _, request in pending):
        of_kind = (pair for pair in pending if pair[1].request_type == kind)
        questions = [list(each) for _, each in itertools.groupby(of_kind, lambda p: (p[1].task_name, p[1].doc_id))]
        size = len(questions) if at_once else 32 * min(max(len(questions) // 512, 1), 8)
        parts += [list(itertools.chain(*part)) for part in itertools.batched(questions, size)]
    return parts


def _is_nan(answer: Any) -> bool:
    """An answer is a text, a log-likelihood, or one paired with whether it is the greedy choice."""
    return not isinstance(answer, str) and math.isnan(answer[0] if isinstance(answer, tuple) else answer)
