"""The result of `inspect` as a page. The terminal prints the same page without its figures."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from moequant.checkpoint.manifest import error_meaning
from moequant.report.curves import Curves, Series
from moequant.report.experts import expert_figures, recipe_summary, schemes_summary
from moequant.report.heat_maps import load_map
from moequant.report.page import Block, Commands, Page, Remark, Section, Table
from moequant.system.sizes import counted, format_size

# Each figure of a layer: its key, its title, how it is written, and which end of its range is the bad one.
_ROUTING_FIGURES = (
    ("hottest_to_mean", "Hottest expert over the mean", ".2f", max),
    ("load_variance", "Load variance (0 is even)", ".3f", max),
    ("entropy", "Load entropy (1 is even)", ".3f", min),
    ("token_entropy", "Router entropy of a token, nats", ".2f", min),
    ("balance_loss", "Balance loss (1 is even)", ".3f", max),
    ("z_loss", "Z-loss", ".3g", max),
    ("overflow", "Overflow at a capacity factor of {capacity_factor:g}", ".1%", max),
    ("imbalance", "Busiest of {gpus} GPUs over the mean", ".2f", max),
)


def inspection_page(result: dict[str, Any]) -> Page:
    commands = [line for line in result["commands"].values() if line]
    sections = [
        Section("Model", [Table((), list(_facts(result)))]),
        Section("Serving", list(_serving(result))),
        Section("Routing", list(_routing(result["routing"])) if result["routing"] else []),
        Section("Quantization", list(_quantization(result["provenance"])) if result["provenance"] else []),
        Section("Next", [Commands(commands)] if commands else []),
    ]
    return Page("inspect", result["name"], _verdict(result), list(_remarks(result)), sections)


def format_count(count: int) -> str:
    """30.5B, 429M."""
    for unit, factor in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g}{unit}"
    return str(count)


def _verdict(result: dict[str, Any]) -> str:
    size, total, serving = result["size"], result["parameters"]["total"], result["serving"]
    text = "A Mixture-of-Experts model" if result["is_moe"] else "A dense model"
    if total is None:
        return f"{text}, as far as its config shows."
    text += f" of {format_count(total)} parameters"
    if size["current"]:
        text += f": {format_size(size['current'])}"
    if size["predicted"]:
        text += f" now, about {format_size(size['predicted'])} in 4 bits"
    if not serving or not serving["layouts"]:
        return f"{text}."
    layout = serving["chosen"] or serving["layouts"][-1]
    fits = "should fit" if (layout["quantized"] or layout["current"])["fits"] else "does not fit"
    subject = "The 4-bit copy" if size["predicted"] else "It"
    return f"{text}. {subject} {fits} on {counted(layout['gpus'], 'GPU')} of {format_size(serving['gpu_memory'])}."


def _remarks(result: dict[str, Any]) -> Iterator[Remark]:
    if result["obstacle"] and not result["provenance"]:
        yield Remark("moequant cannot quantize it.", f"{result['obstacle']}.", "warning")
    for finding in result["findings"]:
        yield Remark(finding["text"], finding["advice"], "warning")
    if result["routing"] and not result["findings"]:
        yield Remark("Routing is healthy on this data: no expert is dead, hot or super, and little would overflow.")


def _facts(result: dict[str, Any]) -> Iterator[list[str]]:
    parameters, size = result["parameters"], result["size"]
    yield ["Family", result["family"]]
    if result["layers"]:
        share = "all" if result["moe_layers"] == result["layers"] else result["moe_layers"]
        with_experts = f", {share} with experts" if share else ""
        yield ["Layers", f"{result['layers']}{with_experts}"]
    if result["is_moe"]:
        routed, top_k = result["experts"] or "?", result["top_k"] or "?"
        yield ["Experts", f"{routed} routed, top-{top_k}, {result['shared_experts'] or 'none'} shared"]
    if total := parameters["total"]:
        parts = [f"{format_count(total)} in all"]
        if result["is_moe"]:
            parts += [f"{format_count(parameters['active'])} active"] if parameters["active"] else []
            parts += [f"{parameters['routed_experts'] / total:.0%} in routed experts"]
        yield ["Parameters", ", ".join(parts)]
        if parameters["vision"] != 0:
            vision = parameters["vision"]
            yield ["Vision tower", f"{format_count(vision)} of those parameters" if vision else "not counted"]
        if parameters["prediction_layers"]:
            yield ["Prediction layers", f"{format_count(parameters['prediction_layers'])} more, by the config"]
    if size["current"]:
        basis = "on disk" if size["measured"] else "worked out from the config"
        yield ["Size", f"{format_size(size['current'])} in {result['quantization'] or result['dtype']}, {basis}"]
    if size["predicted"]:
        yield ["Size in 4 bits", f"{format_size(size['predicted'])} predicted: {schemes_summary(result['schemes'])}"]


def _serving(result: dict[str, Any]) -> Iterator[Block]:
    if not (serving := result["serving"]):
        yield "Memory is not estimated: moequant does not know what this model's layers keep for each token."
        return
    kinds = " and ".join(
        f"{counted(each['layers'], each['kind'] + ' attention layer')}"
        + (f" ({each['window']:,} tokens)" if each["window"] else "")
        for each in serving["attention"]
    )
    yield (
        f"Estimates for {counted(serving['batch'], 'sequence')} of {serving['context']:,} tokens. The KV cache takes "
        f"{format_size(serving['kv_cache'])}, in {kinds}. Activations take roughly "
        f"{format_size(serving['activations'])} on each GPU."
    )
    if not serving["layouts"]:
        yield "The weights are not estimated: moequant does not know the layout of this quantization."
        return
    header = ["On each GPU", "KV cache", "Weights", "Total"]
    if result["size"]["predicted"]:
        header += ["4-bit", "Total", "Group"]
    yield Table(header, [_layout_row(layout) for layout in serving["layouts"]])
    yield (
        "TP is tensor parallel, and EP expert parallel. Of 1, 2, 4, 8 and 16 GPUs, those that work are listed. "
        f"A total is marked if it fits in {serving['usable_share']:.0%} of {format_size(serving['gpu_memory'])}."
    )


def _layout_row(layout: dict[str, Any]) -> list[str]:
    split = "" if layout["gpus"] == 1 else ", EP" if layout["expert_parallel"] else ", TP"
    row = [counted(layout["gpus"], "GPU") + split, format_size(layout["current"]["kv_cache"])]
    for memory in filter(None, (layout["current"], layout["quantized"])):
        row += [format_size(memory["weights"]), "fits " * memory["fits"] + format_size(memory["total"])]
    return row + ([str(layout["group_size"])] if layout["quantized"] else [])


def _routing(routing: dict[str, Any]) -> Iterator[Block]:
    layers = routing["layers"]
    dead, outliers = (sum(len(layer[key]) for layer in layers) for key in ("dead", "super"))
    sources = ", ".join(each["source"] for each in routing["data"])
    yield f"Measured on {routing['tokens']:,} tokens of {sources}. Dead experts: {dead:,}. Super: {outliers:,}."
    rows = []
    for key, title, style, pick in _ROUTING_FIGURES:
        worst, index = pick((layer[key], layer["index"]) for layer in layers)
        mean = fmean(layer[key] for layer in layers)
        rows.append([title.format(**routing), f"{mean:{style}}", f"{worst:{style}}", str(index)])
    yield Table(["", "Mean of layers", "Worst", "In layer"], rows)
    yield load_map("Tokens of each expert", {layer["index"]: layer["tokens"] for layer in layers})
    hottest = [(layer["index"], layer["hottest_to_mean"]) for layer in layers]
    yield Curves("Load over the mean, by depth", "Layer", [("hottest expert", hottest)])
    placements: list[Series] = [
        (name, [(layer["index"], layer["half_imbalance"][key]) for layer in layers])
        for key, name in (("default", "experts in order"), ("placed", "placement fitted to the other half"))
    ]
    yield Curves(f"Busiest of {routing['gpus']} GPUs over the mean, on half of the data", "Layer", placements)


def _quantization(provenance: dict[str, Any]) -> Iterator[Block]:
    errors = [(e, layer["index"], n) for layer in provenance["layers"] for n, e in enumerate(layer["error"])]
    error, layer, expert = max(errors)
    yield Table(
        (),
        [
            ["Source", provenance["source"]["name"]],
            ["Recipe", recipe_summary(provenance)],
            ["Stages", ", ".join(provenance["recipe"]["stages"]) or "rounding only"],
            ["Format", schemes_summary(provenance["schemes"])],
            ["Mean error", f"{provenance['mean_error']:.3f}, relative, of the experts' {error_meaning(provenance)}"],
            ["Worst error", f"{error:.3f}, in layer {layer} expert {expert}"],
        ],
    )
    yield from expert_figures({provenance["recipe_name"]: provenance})
