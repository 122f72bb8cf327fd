from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import moequant
from moequant.cli.options import Data, Device, HtmlFile, JsonFile, Model, SeqLen, TrustRemoteCode, VllmArgs
from moequant.cli.terminal import TerminalProgress, err, print_table, require_writable, write_json
from moequant.errors import MoequantError

_LIMIT_EXCEEDED = 3  # 1 is bad input, and 2 a bad command line


def evaluate(
    model: Model,
    outputs: Annotated[list[str], Argument(metavar="OUT...", help="Quantized copies of MODEL.", show_default=False)],
    data: Data = None,
    samples: Annotated[int | None, Option(metavar="N", help="Samples of each data source. Default: 16.")] = None,
    seq_len: SeqLen = None,
    tasks: Annotated[str | None, Option(metavar="A,B", help="lm-eval tasks, such as mmlu,gsm8k.")] = None,
    suite: Annotated[str | None, Option(metavar="NAME|FILE", help="A list of tasks: quick, standard, full.")] = None,
    num_fewshot: Annotated[int | None, Option(metavar="N", help="Examples in a prompt. Default: the task's.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Questions of each task, or of each subject.")] = None,
    task_data: Annotated[Path | None, Option(metavar="DIR", help="Read rows from DIR/SET/SPLIT.jsonl.")] = None,
    backend: Annotated[str, Option(metavar="hf|vllm", help="What runs the tasks.")] = "hf",
    vllm_args: VllmArgs = None,
    by_subject: Annotated[bool, Option("--by-subject", help="Print every subtask too.")] = False,
    fail_above_kl: Annotated[float | None, Option(metavar="NATS", help="Exit with 3 if a mean KL is higher.")] = None,
    fail_above_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Exit with 3 if a task loses more percentage points.")
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Neither use nor keep earlier results.")] = False,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    bench: Annotated[
        Path | None, Option(metavar="FILE", help="Add to the page the speeds that `bench --json` wrote.")
    ] = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare quantized checkpoints with their source. The same command resumes an interrupted run."""
    from moequant.report.comparison import comparison_page, comparison_rows

    require_writable(json_file, html_file)
    if bench and not html_file:
        raise MoequantError("--bench concerns the page; add --html")
    speeds = _read_bench(bench, [model, *outputs]) if bench else None
    provenances = _provenances(outputs) if html_file else {}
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
    print_table(["", *(each["name"] for each in models)], comparison_rows(models, by_subject))
    write_json(json_file, result)
    if html_file:
        comparison_page(result, provenances, speeds, by_subject).write(html_file)
    for message in result["warnings"]:
        err.print(f"warning: {message}")
    for message in result["failures"]:
        err.print(f"failed: {message}")
    if result["failures"]:
        raise Exit(_LIMIT_EXCEEDED)


def _read_bench(path: Path, names: list[str]) -> dict[str, Any]:
    from moequant.checkpoint.hub import read_json
    from moequant.report.comparison import timing_of
    from moequant.report.latency import bench_page

    bench = read_json(path)
    try:
        bench_page(bench).html()  # so that a wrong file shows now, not after the run
        is_relevant = any(timing_of(name, bench) for name in names)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MoequantError(f"{path} was not written by `moequant bench MODEL OUT --json`") from error
    if not is_relevant:
        raise MoequantError(f"{path} times none of these models; name them as you did for `moequant bench`")
    return bench


def _provenances(outputs: list[str]) -> dict[str, dict[str, Any]]:
    from moequant.inspection.provenance import read_provenance

    return {name: provenance for name in outputs if (provenance := read_provenance(name))}
