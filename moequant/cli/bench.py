from typing import Annotated, Any

from typer import Argument, Option

from moequant.cli.options import Device, ExpertCacheSize, HtmlFile, JsonFile, Model, TrustRemoteCode, VllmArgs
from moequant.cli.terminal import TerminalProgress, out, print_table, require_writable, write_json
from moequant.errors import MoequantError
from moequant.report.latency import ABBREVIATIONS, CACHE_COLUMNS, bench_page, cache_rows, comparisons, speedup_span
from moequant.system.options import flag
from moequant.system.sizes import format_size


def bench(
    model: Model,
    outputs: Annotated[
        list[str] | None, Argument(metavar="[OUT]...", help="Checkpoints to time beside MODEL.", show_default=False)
    ] = None,
    batch_sizes: Annotated[str | None, Option(metavar="A,B", help="Default: 1, and 4 and 16 on short prompts.")] = None,
    prompt_lengths: Annotated[str | None, Option(metavar="A,B", help="Default: 32, 128, 512 and 1024.")] = None,
    new_tokens: Annotated[int | None, Option(metavar="N", min=2, help="Tokens to generate. Default: 32.")] = None,
    rounds: Annotated[int | None, Option(metavar="N", min=1, help="Repeats. Default: 3, or 9 with --kernel.")] = None,
    backend: Annotated[str | None, Option(metavar="hf|vllm", help="What runs the models. Default: hf.")] = None,
    vllm_args: VllmArgs = None,
    expert_cache: ExpertCacheSize = None,
    kernel: Annotated[bool, Option("--kernel", help="Time one MoE layer, from MODEL's config alone.")] = False,
    tokens: Annotated[str | None, Option(metavar="A,B", help="With --kernel: the token counts.")] = None,
    group_size: Annotated[int | None, Option(metavar="G", help="With --kernel. Default: the largest.")] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure TTFT, inter-token latency, throughput and memory beside the source model."""
    require_writable(json_file, html_file)
    model_options = _given(
        batch_sizes=_counts("--batch-sizes", batch_sizes),
        prompt_lengths=_counts("--prompt-lengths", prompt_lengths),
        new_tokens=new_tokens,
        backend=backend,
        vllm_args=vllm_args,
        expert_cache=expert_cache,
    )
    layer_options = _given(tokens=_counts("--tokens", tokens), group_size=group_size)
    for name in model_options if kernel else layer_options:
        raise MoequantError(f"{flag(name)} {'does not go with' if kernel else 'needs'} --kernel")
    if kernel and outputs:
        raise MoequantError("--kernel takes one model or config file, and makes its own weights")
    common = _given(rounds=rounds, device=device, progress=TerminalProgress())
    if kernel:
        from moequant.benchmark.kernel_timing import time_layer

        result = time_layer(model, **layer_options, **common)
    else:
        from moequant.benchmark import latency

        result = latency.bench(
            [model, *(outputs or ())], trust_remote_code=trust_remote_code, **model_options, **common
        )
    (_print_layer if kernel else _print_models)(result)
    write_json(json_file, result)
    if html_file:
        bench_page(result).write(html_file)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _counts(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not all(each.strip().isdecimal() and int(each) for each in text.split(",")):
        raise MoequantError(f"{option} takes positive whole numbers such as 1,4,16, not {text!r}")
    return [int(each) for each in text.split(",")]


def _print_models(result: dict[str, Any]) -> None:
    models = result["models"]
    order = "taking turns" if result["interleaved"] else "one after another"
    out.print(f"{result['hardware']}; {result['new_tokens']} new tokens, {result['rounds']} rounds, {order}\n")
    memory = ("weight_bytes", "peak_bytes")
    print_table(
        ["Model", "Kernel", "Weights", "Peak memory"],
        ([m["name"], m["kernel"], *("-" if m[key] is None else format_size(m[key]) for key in memory)] for m in models),
    )
    out.print()
    print_table(
        ["Model", "Batch", "Prompt", "TTFT ms", "Speedup", "ITL ms P50", "Speedup", "P95", "P99", "Tokens/s"],
        (_case_row(m["name"], m["cases"][index]) for index in range(len(models[0]["cases"])) for m in models),
    )
    out.print(ABBREVIATIONS)
    if rows := list(cache_rows(models)):
        out.print()
        print_table(CACHE_COLUMNS, rows)
    for model, baseline, suffix in comparisons(models):
        out.print(f"\n{model['name']} beside {baseline}:")
        for phase, title in (("first_token", "TTFT"), ("token", "ITL ")):
            losses = [f"batch {size} with prompt {length}" for size, length in model[f"not_faster{suffix}"][phase]]
            out.print(f"  {title}  {speedup_span(model, phase, suffix)} times as fast; {_verdict(losses)}")


def _case_row(name: str, case: dict[str, Any]) -> list[str]:
    first, each = (f"{case[key]:.2f}x" if key in case else "" for key in ("first_token_speedup", "token_speedup"))
    median, *tail = (f"{time:,.1f}" for time in case["token_ms"].values())
    shape = str(case["batch_size"]), str(case["prompt_length"])
    return [
        name,
        *shape,
        f"{case['first_token_ms']:,.1f}",
        first,
        median,
        each,
        *tail,
        f"{case['tokens_per_second']:,.1f}",
    ]


def _print_layer(result: dict[str, Any]) -> None:
    shape = "{experts} experts of {hidden} x {inner}, {top_k} a token".format(**result["layer"])
    out.print(f"{shape}, groups of {result['group_size']}; {result['kernel']} beside {result['baseline']}")
    ceilings = f"reads {format_size(result['bytes_per_second'])}/s, matmul at {result['flops'] / 1e12:.3g} TFLOPS"
    out.print(f"{result['hardware']}: {ceilings}\n")
    print_table(
        ["Tokens", "bf16 us", "4-bit us", "Speedup", "Roofline us", "Of roofline", "Error"],
        (
            [
                *(f"{row[key]:,.0f}" for key in ("tokens", "bf16_us", "w4_us")),
                f"{row['speedup']:.2f}x",
                f"{row['roofline_us']:,.0f}",
                f"{row['roofline_us'] / row['w4_us']:.0%}",
                f"{row['relative_error']:.4f}",
            ]
            for row in result["rows"]
        ),
    )
    out.print(f"\n4-bit is {_verdict([f'{tokens} tokens' for tokens in result['not_faster']])}")


def _verdict(losses: list[str]) -> str:
    return f"not faster at {', '.join(losses)}" if losses else "faster in every case measured"
