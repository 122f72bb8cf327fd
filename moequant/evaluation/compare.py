"""A source beside its quantized copies: size, fidelity and task scores. docs/outputs.md describes the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from moequant.checkpoint.manifest import library_versions, read_manifest
from moequant.checkpoint.reader import Checkpoint
from moequant.data.windows import HELD_OUT, WindowReader, Windows, window_length
from moequant.errors import MoequantError
from moequant.evaluation.backends import choose_backend
from moequant.evaluation.cache import ResultCache, file_stamps
from moequant.evaluation.fidelity import measure_fidelity, require_comparable
from moequant.evaluation.suites import choose_tasks
from moequant.evaluation.texts import read_unseen
from moequant.evaluation.verdict import chance_warnings, exceeded_limits, pruning_warnings, unsimulated_rounding
from moequant.models.stored import StoredModel
from moequant.progress import SILENT, Progress
from moequant.system.devices import choose_device, compute_dtype
from moequant.system.options import flag, listed

_SAMPLES = 16
_SHORTEST = 3  # the first position is left out, and the last has no next token


def evaluate(
    model: str | Path,
    candidates: str | Path | Sequence[str | Path],
    *more_candidates: str | Path,
    data: str | Path | Sequence[str | Path] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    tasks: str | Sequence[str] | None = None,
    suite: str | Path | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    task_data: str | Path | None = None,
    backend: str = "hf",
    vllm_args: str | Mapping[str, Any] | None = None,
    fail_above_kl: float | None = None,
    fail_above_drop: float | None = None,
    cache: bool = True,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Compare checkpoints with their source. Returns what `moequant eval --json` writes.

    A limit that is exceeded raises nothing: it is listed under "failures".
    """
    choices = choose_tasks(tasks or (), suite, num_fewshot, limit)
    _require_limits(fail_above_kl=fail_above_kl, fail_above_drop=fail_above_drop)
    if not choices:
        _refuse_without_tasks(
            num_fewshot=num_fewshot,
            limit=limit,
            task_data=task_data,
            backend=None if backend == "hf" else backend,
            vllm_args=vllm_args,
            fail_above_drop=fail_above_drop,
        )
    elif not find_spec("lm_eval"):
        raise MoequantError("task scores need lm-eval: pip install lm-eval accelerate")
    if (rows := _SAMPLES if samples is None else samples) < 1:
        raise MoequantError(f"--samples must be at least 1, not {rows}")
    device = choose_device(device)
    source, *others = models = _open_models(model, [*listed(candidates), *map(str, more_candidates)])
    length = window_length(source.architecture, seq_len, _SHORTEST)
    settings: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "dtype": str(compute_dtype(source.checkpoint.dtype, device)).removeprefix("torch."),
        "versions": library_versions(),
    }

    def caches(*purpose: Any) -> list[ResultCache]:
        # The source is part of every identity: it lends its tokenizer, and fidelity is measured against it.
        return [ResultCache([stamps[0], stamp, settings, *purpose], cache) for stamp in stamps]

    stamps = [file_stamps(each.checkpoint) for each in models]
    if choices:
        from moequant.evaluation.task_scores import prepare_tasks, score_tasks

        engine = choose_backend(backend, source, device, vllm_args, trust_remote_code)
        prepared = prepare_tasks(choices, task_data, progress)
    reader = WindowReader(source, device, trust_remote_code)
    read = [
        read_unseen(reader, name, others, rows, length, progress) for name in dict.fromkeys(listed(data or HELD_OUT))
    ]
    texts, warnings = [text for text, _ in read], [message for _, messages in read for message in messages]
    warnings += [message for each in others for message in unsimulated_rounding(each, backend)]

    fidelity = _fidelity(source, others, texts, caches("fidelity")[1:], device, progress)
    scores: list[dict[str, Any]] = [{} for _ in models]
    if choices:
        scores = score_tasks(models, caches(engine.settings), prepared, engine, progress)
        settings |= engine.settings | {"tasks": [asdict(choice) for choice in choices]}
        settings["task_data"] = task_data and str(task_data)
    baseline, *compared = [
        _described(each, source) | {"fidelity": own, "tasks": by_task}
        for each, own, by_task in zip(models, fidelity, scores, strict=True)
    ]
    settings["data"] = [
        {"source": text.source, "rows": len(text.ids), "tokens": text.ids.numel(), "sha256": text.sha256}
        for text in texts
    ]
    return {
        "baseline": baseline,
        "candidates": compared,
        "settings": settings,
        "warnings": pruning_warnings([baseline, *compared]) + warnings + chance_warnings(baseline, compared),
        "failures": exceeded_limits(compared, fail_above_kl, fail_above_drop),
    }


def _described(model: StoredModel, source: StoredModel) -> dict[str, Any]:
    """The configs show pruning by any tool, and a manifest shows it where the source is pruned too."""
    checkpoint, experts = model.checkpoint, model.architecture.num_experts
    recorded = (read_manifest(checkpoint.folder) or {}).get("pruned_experts", 0)
    pruned = max(source.architecture.num_experts - experts, recorded)
    return {"name": checkpoint.name, "size": checkpoint.tensors.size, "experts": experts, "pruned_experts": pruned}


def _require_limits(**limits: float | None) -> None:
    for option, value in limits.items():
        if value is not None and not 0 <= value < math.inf:  # nothing is ever above NaN
            raise MoequantError(f"{flag(option)} must be a number from 0 up, not {value}")


def _refuse_without_tasks(**options: Any) -> None:
    for option, value in options.items():
        if value is not None:
            raise MoequantError(f"{flag(option)} concerns task scores; add --tasks or --suite")


def _open_models(model: str | Path, candidates: list[str]) -> list[StoredModel]:
    if not candidates:
        raise MoequantError("name at least one checkpoint to compare with the source")
    models = [StoredModel(Checkpoint(name)) for name in (model, *candidates)]
    for each in models:
        require_comparable(models[0], each)
    for each in models:
        each.used_tensors()  # an unreadable format or a missing tensor shows now, not after the source has run
    return models


def _fidelity(
    source: StoredModel,
    candidates: list[StoredModel],
    texts: list[Windows],
    caches: list[ResultCache],
    device: torch.device,
    progress: Progress,
) -> list[dict[str, Any]]:
    """For the source and then each candidate, its figures by data source."""
    keys = {text.source: f"{text.sha256}-{len(text.ids)}" for text in texts}
    pending = [pair for pair in zip(candidates, caches, strict=True) if set(keys.values()) - pair[1].values.keys()]
    if pending:
        measured = measure_fidelity(source, [candidate for candidate, _ in pending], texts, device, progress)
        for (candidate, cache), by_source in zip(pending, measured, strict=True):
            for name, fidelity in by_source.items():
                if not math.isfinite(fidelity.kl + fidelity.perplexity + fidelity.source_perplexity):
                    broken = candidate if math.isfinite(fidelity.source_perplexity) else source
                    raise MoequantError(f"{broken.checkpoint.name} is broken: its output on {name} is not finite")
            cache.update({keys[name]: asdict(fidelity) for name, fidelity in by_source.items()})
    figures = [{name: cache.values[key] for name, key in keys.items()} for cache in caches]
    own = {name: {"tokens": f["tokens"], "perplexity": f["source_perplexity"]} for name, f in figures[0].items()}
    return [own, *figures]
