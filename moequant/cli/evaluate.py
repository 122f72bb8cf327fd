from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import moequant
from moequant.cli.options import Data, Device, JsonFile, Model, TrustRemoteCode
from moequant.cli.terminal import TerminalProgress, err, print_table, require_writable, write_json
from moequant.sizes import format_size

_LIMIT_EXCEEDED = 3  # 1 is bad input, and 2 a bad command line


def evaluate(
    model: Model,
    outputs: Annotated[list[str], Argument(metavar="OUT...", help="Quantized copies of MODEL.", show_default=False)],
    data: Data = None,
    samples: Annotated[int | None, Option(metavar="N", help="Windows of each data source. Default: 16.")] = None,
    seq_len: Annotated[int | None, Option(metavar="L", help="Tokens in a window. Default: 512.")] = None,
    tasks: Annotated[str | None, Option(metavar="A,B", help="lm-eval tasks, such as mmlu,gsm8k.")] = None,
    suite: Annotated[str | None, Option(metavar="NAME|FILE", help="A list of tasks: quick, standard, full.")] = None,
    num_fewshot: Annotated[int | None, Option(metavar="N", help="Examples in a prompt. Default: the task's.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Questions of each task, or of each subject.")] = None,
    task_data: Annotated[Path | None, Option(metavar="DIR", help="Read rows from DIR/SET/SPLIT.jsonl.")] = None,
    backend: Annotated[str, Option(metavar="hf|vllm", help="What runs the tasks.")] = "hf",
    vllm_args: Annotated[str | None, Option(metavar="K=V,...", help="Such as tensor_parallel_size=4.")] = None,
    by_subject: Annotated[bool, Option("--by-subject", help="Print every subtask too.")] = False,
    fail_above_kl: Annotated[float | None, Option(metavar="NATS", help="Exit with 3 if a mean KL is higher.")] = None,
    fail_above_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Exit with 3 if a task loses more percentage points.")
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Neither use nor keep earlier results.")] = False,
    json_file: JsonFile = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare quantized checkpoints with their source. The same command resumes an interrupted run."""
    require_writable(json_file)
    result = moequant.evaluate(
        model,
        outputs,
        data=data,
        samples=samples,
        seq_len=seq_len,
        tasks=tasks,
        suite=suite,
        num_fewshot=num_fewshot,
        limit=limit,
        task_data=task_data,
        backend=backend,
        vllm_args=vllm_args,
        fail_above_kl=fail_above_kl,
        fail_above_drop=fail_above_drop,
        cache=not no_cache,
        device=device,
        trust_remote_code=trust_remote_code,
        progress=TerminalProgress(),
    )
    models = [result["baseline"], *result["candidates"]]
    print_table(["", *(each["name"] for each in models)], _rows(models, by_subject))
    write_json(json_file, result)
    for message in result["warnings"]:
        err.print(f"warning: {message}")
    for message in result["failures"]:
        err.print(f"failed: {message}")
    if result["failures"]:
        raise Exit(_LIMIT_EXCEEDED)


def _rows(models: list[dict[str, Any]], by_subject: bool) -> Iterator[list[str]]:
    yield ["Size", *(format_size(each["size"]) for each in models)]
    for source in models[0]["fidelity"]:
        yield from _fidelity_rows(source, [each["fidelity"][source] for each in models])
    for task in models[0]["tasks"]:
        yield from _task_rows(task, [each["tasks"][task] for each in models], by_subject)


def _fidelity_rows(source: str, figures: list[dict[str, Any]]) -> Iterator[list[str]]:
    candidates = figures[1:]
    yield [f"{source}, {figures[0]['tokens']:,} tokens"]
    yield ["  Perplexity", *(f"{each['perplexity']:#.5g}" for each in figures)]
    yield ["  KL, mean", "", *(f"{each['kl']:.3g}" for each in candidates)]
    yield ["  KL, 99th percentile", "", *(f"{each['kl_p99']:.3g}" for each in candidates)]
    yield ["  Same top token", "", *(f"{each['top1_agreement']:.1%}" for each in candidates)]
    yield ["  Same experts", "", *(_routing(each["routing_agreement"]) for each in candidates)]


def _routing(by_layer: list[float]) -> str:
    return f"{sum(by_layer) / len(by_layer):.1%} (worst layer {min(by_layer):.1%})" if by_layer else "n/a"


def _task_rows(task: str, scores: list[dict[str, Any]], by_subject: bool) -> Iterator[list[str]]:
    baseline, *candidates = scores
    shots = f", {baseline['num_fewshot']}-shot" if baseline["num_fewshot"] is not None else ""
    yield [task + shots + (f", {baseline['questions']:,} questions" if baseline["metric"] else "")]
    if baseline["metric"]:
        yield [f"  {_metric_name(baseline['metric'])}", *map(_accuracy, scores)]
    if all("difference" in each for each in candidates):
        yield ["  Difference, points (95% interval)", "", *map(_difference, candidates)]
        yield ["  Answers flipped", "", *("{flipped} ({lost} lost, {gained} gained)".format(**c) for c in candidates)]
    for key in baseline["metrics"]:
        if key != baseline["metric"]:
            values = (each["metrics"].get(key) for each in scores)
            yield [f"  {_metric_name(key)}", *("n/a" if value is None else f"{value:.4g}" for value in values)]
    for name in baseline["subtasks"] if by_subject else ():
        yield [f"    {name}", *(_accuracy(each["subtasks"][name]) for each in scores)]


def _metric_name(key: str) -> str:
    return key.removesuffix(",none").replace(",", ", ")


def _accuracy(score: dict[str, Any]) -> str:
    return "n/a" if score["acc"] is None else f"{'(chance) ' if score['at_chance'] else ''}{score['acc']:.1%}"


def _difference(score: dict[str, Any]) -> str:
    low, high = score["interval"]
    return f"{100 * score['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
