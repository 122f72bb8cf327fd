"""The result of `bench` as a page, and the parts of it that a comparison borrows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moequant.report.curves import Curves, Series
from moequant.report.page import Block, Page, Remark, Section, Table
from moequant.system.sizes import counted, format_size

Case = dict[str, Any]
_PHASES = (("token", "in inter-token latency"), ("first_token", "in TTFT"))
_BASELINES = {"": "", "_over_graph": " + CUDA graph"}  # by the suffix of their keys
CACHE_COLUMNS = ("Expert cache of", "Batch", "Prompt", "Size", "Hits", "Late", "Moved per request", "ITL ms P95")
ABBREVIATIONS = "TTFT is the time to first token, and ITL the inter-token latency."


def bench_page(result: dict[str, Any]) -> Page:
    if "models" not in result:
        return _kernel_page(result)
    models = result["models"]
    baseline, *others = (model for model in models if "graph_of" not in model)
    summary = Table(["", *(model["name"] for model in models)], list(speed_rows(models)))
    sections = [
        Section("Summary", [summary]),
        Section("Latency", list(latency_figures(result))),
        Section("Every case", [_cases(models)]),
    ]
    if rows := list(cache_rows(models)):
        sections.append(Section("Expert cache", [Table(list(CACHE_COLUMNS), rows)]))
    remarks = [speed_remark(model) for model in others]
    return Page("bench", baseline["name"], _verdict(baseline, others), remarks, sections)


def speed_rows(models: Sequence[dict[str, Any] | None]) -> Iterator[list[str]]:
    """One column for each model; None for one that was not timed."""

    def row(title: str, cell: Callable[[dict[str, Any]], str]) -> list[str]:
        return [f"  {title}", *(cell(model) if model else "n/a" for model in models)]

    def memory(key: str) -> Callable[[dict[str, Any]], str]:
        return lambda model: "n/a" if model[key] is None else format_size(model[key])

    cases = next(filter(None, models))["cases"]
    widest = max(range(len(cases)), key=lambda number: cases[number]["batch_size"])
    yield [f"Latency, {_shape(cases[0])}"]
    yield row("Time to first token (TTFT)", lambda model: f"{model['cases'][0]['first_token_ms']:,.1f} ms")
    yield row("Inter-token latency (ITL), median", lambda model: f"{model['cases'][0]['token_ms']['p50']:,.1f} ms")
    yield [f"Throughput, {_shape(cases[widest])}"]
    yield row("Tokens per second", lambda model: f"{model['cases'][widest]['tokens_per_second']:,.1f}")
    yield ["Memory"]
    yield row("Weights", memory("weight_bytes"))
    yield row("Peak", memory("peak_bytes"))
    yield row("Kernel", lambda model: str(model["kernel"]))


def cache_rows(models: Sequence[dict[str, Any]]) -> Iterator[list[str]]:
    """Under `CACHE_COLUMNS`: each case of each model that had an expert cache."""
    for model in models:
        for case in model["cases"]:
            if cache := case.get("expert_cache"):
                yield [
                    model["name"],
                    *(str(case[key]) for key in ("batch_size", "prompt_length")),
                    format_size(model["expert_cache_bytes"]),
                    *(f"{cache[key]:.1%}" for key in ("hit_rate", "late_rate")),
                    format_size(cache["bytes_moved_per_request"]),
                    f"{case['token_ms']['p95']:,.1f}",
                ]


def comparisons(models: Sequence[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each candidate with the name of a baseline, and the suffix of the keys that compare the two."""
    for model in models[1:]:
        for suffix, addition in _BASELINES.items():
            if f"not_faster{suffix}" in model and "graph_of" not in model:
                yield model, models[0]["name"] + addition, suffix


def speed_remark(model: dict[str, Any]) -> Remark:
    """Of a model that was timed beside a baseline, and perhaps beside that baseline with a CUDA graph."""

    def speeds(suffix: str) -> str:
        return " and ".join(f"{speedup_span(model, phase, suffix)} times as fast {words}" for phase, words in _PHASES)

    def losses(suffix: str) -> list[str]:
        return [
            f"Not faster {words} at {', '.join(f'batch {size} with prompt {length:,}' for size, length in cases)}."
            for phase, words in _PHASES
            if (cases := model[f"not_faster{suffix}"][phase])
        ]

    details = losses("")
    if "not_faster_over_graph" in model:
        details += [f"Beside the baseline with a CUDA graph it is {speeds('_over_graph')}.", *losses("_over_graph")]
    return Remark(f"{model['name']} is {speeds('')}.", " ".join(details), "warning" if losses("") else "plain")


def latency_figures(result: dict[str, Any]) -> Iterator[Block]:
    models = result["models"]
    order = "taking turns" if result["interleaved"] else "one after another"
    yield (
        f"Measured with {result['backend']} on {result['hardware']}: {result['new_tokens']} new tokens, "
        f"{counted(result['rounds'], 'round')}, the models {order}. {ABBREVIATIONS}"
    )

    def along(varied: str, fixed: str, value: Callable[[Case], float]) -> list[Series]:
        return [
            (model["name"], [(case[varied], value(case)) for case in model["cases"] if case[fixed] == first[fixed]])
            for model in models
        ]

    def median(case: Case) -> float:
        return float(case["token_ms"]["p50"])

    first = models[0]["cases"][0]
    by_length = (("TTFT, ms", lambda case: case["first_token_ms"]), ("Median ITL, ms", median))
    for title, value in by_length:
        series = along("prompt_length", "batch_size", value)
        yield Curves(f"{title}, at batch {first['batch_size']}", "Prompt tokens", series, log_x=True)
    by_batch = (("Tokens per second", lambda case: case["tokens_per_second"]), ("Median ITL, ms", median))
    for title, value in by_batch:
        series = along("batch_size", "prompt_length", value)
        if len(series[0][1]) > 1:
            yield Curves(f"{title}, with prompts of {first['prompt_length']:,}", "Batch size", series, log_x=True)


def _verdict(baseline: dict[str, Any], others: Sequence[dict[str, Any]]) -> str:
    if not others:
        case = baseline["cases"][0]
        return f"Inter-token latency is {case['token_ms']['p50']:,.1f} ms at {_shape(case)}."
    timings = len(_PHASES) * sum(len(model["cases"]) for model in others)
    losses = sum(len(cases) for model in others for cases in model["not_faster"].values())
    subject = "The candidate is" if len(others) == 1 else "The candidates are"
    return f"{subject} faster than the baseline in {timings - losses} of {timings} timings."


def _cases(models: Sequence[dict[str, Any]]) -> Table:
    rows = []
    for cases in zip(*(model["cases"] for model in models), strict=True):
        rows.append([_shape(cases[0]).capitalize()])
        for model, case in zip(models, cases, strict=True):
            figures = case["first_token_ms"], *case["token_ms"].values(), case["tokens_per_second"]
            rows.append([f"  {model['name']}", *(f"{figure:,.1f}" for figure in figures)])
    return Table(["", "TTFT, ms", "ITL, ms: P50", "P95", "P99", "Tokens per second"], rows)


def _shape(case: Case) -> str:
    return f"batch {case['batch_size']} with a prompt of {case['prompt_length']:,}"


def speedup_span(model: dict[str, Any], phase: str, suffix: str) -> str:
    speedups = [case[f"{phase}_speedup{suffix}"] for case in model["cases"]]
    return " to ".join(dict.fromkeys(f"{end:.2f}" for end in (min(speedups), max(speedups))))


def _kernel_page(result: dict[str, Any]) -> Page:
    rows, lost = result["rows"], result["not_faster"]
    lines = {"bf16_us": result["baseline"], "w4_us": result["kernel"], "roofline_us": "roofline, computed"}
    times: list[Series] = [(name, [(row["tokens"], row[key]) for row in rows]) for key, name in lines.items()]
    speedups = [(row["tokens"], row["speedup"]) for row in rows]
    table = Table(
        ["Tokens", *(f"{name}, µs" for name in lines.values()), "Speedup"],
        [[*(f"{row[key]:,.0f}" for key in ("tokens", *lines)), f"{row['speedup']:.2f}×"] for row in rows],
    )
    layer = "{experts} experts of {hidden} × {inner}, top-{top_k}".format(**result["layer"])
    blocks: list[Block] = [
        f"{layer}, with groups of {result['group_size']}. Measured on {result['hardware']}.",
        table,
        Curves("Time, µs", "Tokens", times, log_x=True, log_y=True),
        Curves("Speedup over bf16", "Tokens", [(result["kernel"], speedups)], log_x=True),
    ]
    verdict = f"The 4-bit layer is faster than bf16 at {len(rows) - len(lost)} of {counted(len(rows), 'token count')}."
    remarks = [Remark(f"Not faster at {', '.join(map(str, lost))} tokens.", tone="warning")] if lost else []
    return Page("bench --kernel", result["model"], verdict, remarks, [Section("One MoE layer", blocks)])
