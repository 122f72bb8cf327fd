"""The result of `eval` as a table and as a page."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moequant.evaluation.verdict import pruning_in_words
from moequant.report.curves import Curves, Series
from moequant.report.experts import expert_figures, recipe_summary, schemes_summary
from moequant.report.latency import latency_figures, speed_remark, speed_rows
from moequant.report.page import Block, Page, Remark, Section, Table
from moequant.system.sizes import format_size


def comparison_page(
    result: dict[str, Any], provenances: Mapping[str, dict[str, Any]], bench: dict[str, Any] | None, by_subject: bool
) -> Page:
    """`provenances` is by name, for the candidates that moequant made. `bench` is a result of that command."""
    baseline, candidates = result["baseline"], result["candidates"]
    models = [baseline, *candidates]
    rows = list(comparison_rows(models, by_subject))
    remarks = [Remark(f"{message}.", tone="bad") for message in result["failures"]]
    remarks += [_remark(baseline, candidate) for candidate in candidates]
    if bench:
        timed = [timing_of(model["name"], bench) for model in models]
        rows += speed_rows(timed)
        if timed[0] is bench["models"][0]:  # otherwise its speedups are over some other model
            remarks += [speed_remark(model) for model in timed[1:] if model and "not_faster" in model]
    remarks += [Remark(f"{message}.", tone="warning") for message in result["warnings"]]
    summary: list[Block] = [Table(["", *(model["name"] for model in models)], rows)]
    summary += [f"{name}: {recipe_summary(p)}; {schemes_summary(p['schemes'])}." for name, p in provenances.items()]
    summary.append("Fidelity was measured on {device} in {dtype}.".format(**result["settings"]))
    sections = [
        Section("Summary", summary),
        Section("Routing", list(_routing_figures(baseline, candidates))),
        Section("Experts", list(expert_figures(provenances))),
        Section("Latency", list(latency_figures(bench)) if bench else []),
    ]
    return Page("eval", baseline["name"], _verdict(result), remarks, sections)


def timing_of(name: str, bench: dict[str, Any]) -> dict[str, Any] | None:
    """A model's entry in a result of `bench`, however its path was spelled there."""
    wanted = Path(name).expanduser().resolve()
    return next((each for each in bench["models"] if Path(each["name"]).expanduser().resolve() == wanted), None)


def _verdict(result: dict[str, Any]) -> str:
    if result["failures"]:
        return "Failed: a limit that was set is exceeded."
    baseline, candidates = result["baseline"], result["candidates"]
    best = min(candidates, key=_worst_kl)
    figures = f"{best['size'] / baseline['size']:.0%} of the source's size, with a mean KL of {_worst_kl(best):.3g}"
    if len(baseline["fidelity"]) > 1:
        figures += " at worst"
    if best["pruned_experts"]:
        figures += f", and has {pruning_in_words(best)} pruned"
    subject = "The candidate" if len(candidates) == 1 else f"{Path(best['name']).name} follows the source best. It"
    return f"{subject} is {figures}. {_task_verdict(baseline, best)}"


def _worst_kl(candidate: dict[str, Any]) -> float:
    return float(max(figures["kl"] for figures in candidate["fidelity"].values()))


def _telling_scores(baseline: dict[str, Any], candidate: dict[str, Any]) -> dict[str, Any]:
    """Those of the tasks that have an accuracy, and on which the source beats chance."""
    scores = candidate["tasks"].items()
    return {task: score for task, score in scores if "difference" in score and not baseline["tasks"][task]["at_chance"]}


def _drops(baseline: dict[str, Any], candidate: dict[str, Any]) -> list[str]:
    return [task for task, score in _telling_scores(baseline, candidate).items() if score["interval"][1] < 0]


def _task_verdict(baseline: dict[str, Any], candidate: dict[str, Any]) -> str:
    if not baseline["tasks"]:
        return "No task was run."
    if drops := _drops(baseline, candidate):
        return f"It loses accuracy on {', '.join(drops)}."
    if not (telling := _telling_scores(baseline, candidate)):
        return "The tasks that were run cannot show a loss."
    return f"No loss beyond sampling noise shows on {', '.join(telling)}."


def _remark(baseline: dict[str, Any], candidate: dict[str, Any]) -> Remark:
    agreement = min(figures["top1_agreement"] for figures in candidate["fidelity"].values())
    text = (
        f"{candidate['name']}: {format_size(candidate['size'])} from {format_size(baseline['size'])}, and the same "
        f"top token {agreement:.1%} of the time{' or more' * (len(candidate['fidelity']) > 1)}."
    )
    changes = [f"{task} {_difference(score)}" for task, score in _telling_scores(baseline, candidate).items()]
    advice = f"In points, with 95% intervals: {'; '.join(changes)}." if changes else ""
    return Remark(text, advice, "bad" if _drops(baseline, candidate) else "plain")


def _routing_figures(baseline: dict[str, Any], candidates: list[dict[str, Any]]) -> Iterator[Block]:
    for source in baseline["fidelity"]:
        series: list[Series] = [
            (each["name"], [(layer, 100 * (1 - same)) for layer, same in enumerate(agreement)])
            for each in candidates
            if (agreement := each["fidelity"][source]["routing_agreement"])
        ]
        if series:
            yield Curves(f"Routing choices that changed on {source}, %", "MoE layer", series)


def comparison_rows(models: list[dict[str, Any]], by_subject: bool) -> Iterator[list[str]]:
    yield ["Size", *(format_size(each["size"]) for each in models)]
    if any(each["pruned_experts"] for each in models):
        yield ["Experts pruned", *(_pruned(each["pruned_experts"], each["experts"]) for each in models)]
    for source in models[0]["fidelity"]:
        yield from _fidelity_rows(source, [each["fidelity"][source] for each in models])
    for task in models[0]["tasks"]:
        yield from _task_rows(task, [each["tasks"][task] for each in models], by_subject)


def _pruned(pruned: int, kept: int) -> str:
    return f"{pruned} of {pruned + kept} a layer" if pruned else "none"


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
