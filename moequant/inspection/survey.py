"""Everything that `moequant inspect` tells of a model. docs/inspect.md describes the result."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from moequant.checkpoint.card import serve_command
from moequant.checkpoint.reader import Checkpoint
from moequant.data.windows import WindowReader, window_length
from moequant.errors import MoequantError
from moequant.formats.fp8 import quantization_name
from moequant.inspection.findings import provenance_findings, routing_findings
from moequant.inspection.kv_cache import attention_kinds
from moequant.inspection.layouts import Layout, choose_layout, layouts_as_is, layouts_once_quantized
from moequant.inspection.provenance import read_provenance
from moequant.inspection.routing import measure_routing
from moequant.inspection.serving import Server, Workload
from moequant.inspection.structure import Structure
from moequant.inspection.weights import Described, current_size, has_weights
from moequant.models.architecture import Architecture
from moequant.models.trial import require_streamable
from moequant.planning.plan import Plan, make_plan
from moequant.progress import SILENT, Progress
from moequant.recipe import Recipe, load_recipe
from moequant.system.devices import choose_device
from moequant.system.options import DEFAULT_RECIPE, flag, listed

_SAMPLES = 16
_EXPERT_GPUS = 8


def inspect(
    model: str | Path,
    *,
    recipe: str | Path | None = None,
    group_size: int | None = None,
    dense_bits: int | None = None,
    tp: int | None = None,
    context: int | None = None,
    batch: int = 1,
    gpu_memory: str | int = "80GB",
    data: str | Path | Sequence[str | Path] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    capacity_factor: float = 1.25,
    ep: int | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Describe a Hub model, a folder or a config file. Returns what `moequant inspect --json` writes.

    Weights are downloaded and read only for `data`.
    """
    _require_positive(tp=tp, context=context, batch=batch, samples=samples, capacity_factor=capacity_factor, ep=ep)
    sources = listed(data)
    if not sources and (samples, seq_len, ep) != (None, None, None):
        raise MoequantError("--samples, --seq-len and --ep concern routing; add --data, such as `--data bundled`")
    choices = {"recipe": recipe, "group_size": group_size, "dense_bits": dense_bits}
    settings = load_recipe(recipe or DEFAULT_RECIPE).overridden(group_size=group_size, dense_bits=dense_bits)
    if settings.stages.prune and settings.stages.prune.fraction:
        raise MoequantError("inspect does not predict a pruned model; drop the stage `prune`, or inspect the output")
    checkpoint = Checkpoint(model)
    structure = Structure(checkpoint)
    result = structure.describe() | {"quantization": quantization_name(checkpoint.quantization)}
    result |= _outlook(structure, settings, choices, Workload.of(structure, context, batch, gpu_memory), tp)

    provenance = read_provenance(checkpoint.name) if checkpoint.is_quantized else None
    findings = list(provenance_findings(provenance)) if provenance else []
    routing = None
    if sources:
        if structure.obstacle:
            raise MoequantError(f"routing cannot be measured: {structure.obstacle}")
        stored, chosen = Described(structure), choose_device(device)
        require_streamable(stored)
        gpus, length = _expert_gpus(stored.architecture, ep), window_length(stored.architecture, seq_len)
        stored.used_tensors()  # fails if any is missing
        windows = WindowReader(stored, chosen, trust_remote_code).mix(sources, samples or _SAMPLES, length)
        routing = measure_routing(stored, windows, capacity_factor, gpus, chosen, progress)
        findings += routing_findings(routing, stored.architecture.top_k)
    return result | {"provenance": provenance, "routing": routing, "findings": findings}


def _outlook(
    structure: Structure, recipe: Recipe, choices: dict[str, Any], workload: Workload, tp: int | None
) -> dict[str, Any]:
    """Sizes, serving memory and the commands to run next."""
    checkpoint = structure.checkpoint
    attention = attention_kinds(structure)
    plan, obstacle = _plan(structure, recipe, 1 if attention else tp or 1)
    server = Server(structure, attention, workload) if attention else None
    layouts = []
    if server and plan:
        written = Described(structure).written(recipe).architecture
        layouts = layouts_once_quantized(structure, written, server, recipe, tp)
    elif server:
        layouts = layouts_as_is(structure, server, tp)
    chosen = choose_layout(layouts, tp)
    plan = chosen.plan if chosen else plan
    serving = server and server.summary() | {
        "layouts": [layout.as_dict() for layout in layouts],
        "tensor_parallel_sizes": [layout.gpus for layout in layouts if not layout.expert_parallel],
        "expert_parallel_sizes": [layout.gpus for layout in layouts if layout.expert_parallel],
        "chosen": chosen and chosen.as_dict(),
    }
    return {
        "obstacle": obstacle,
        "size": {
            "current": current_size(structure),
            "measured": has_weights(checkpoint),
            "predicted": plan and Described(structure).predicted_size(plan),
        },
        "schemes": plan and plan.scheme_records(),
        "serving": serving,
        "commands": _commands(checkpoint, choices, plan, chosen, server),
    }


def _plan(structure: Structure, recipe: Recipe, tp: int) -> tuple[Plan | None, str | None]:
    """What `quantize` would do, or else why it would refuse the model."""
    checkpoint = structure.checkpoint
    if structure.obstacle:
        return None, structure.obstacle
    if checkpoint.is_quantized:
        return None, f"{checkpoint.name} is already quantized ({quantization_name(checkpoint.quantization)})"
    try:
        written = Described(structure).written(Recipe())
        make_plan(written.architecture, Recipe())
    except MoequantError as error:
        return None, str(error)
    require_streamable(written)
    return make_plan(written.architecture, recipe, tp), None  # what fails now is the user's choice, not the model


def _commands(
    checkpoint: Checkpoint, choices: dict[str, Any], plan: Plan | None, layout: Layout | None, server: Server | None
) -> dict[str, str | None]:
    is_config = Path(checkpoint.name).expanduser().is_file()  # which the other commands do not take
    model = served = "MODEL" if is_config else checkpoint.name
    quantize, serve, model_type = None, None, str(checkpoint.config.get("model_type"))
    if plan:
        served = "MODEL-w4" if is_config else checkpoint.default_output
        options = choices | {"tp": plan.tp if plan.tp > 1 else None}
        flags = [str(word) for name, value in options.items() if value for word in (flag(name), value)]
        quantize = shlex.join(["moequant", "quantize", model, "-o", served, *flags])
    if layout and server:
        serve = serve_command(served, layout.gpus, model_type) + " --enable-expert-parallel" * layout.expert_parallel
        serve += f" --max-model-len {server.workload.context}"
    elif plan and not server:
        serve = serve_command(served, plan.tp, model_type)
    return {"quantize": quantize, "serve": serve}


def _expert_gpus(architecture: Architecture, ep: int | None) -> int:
    """By default each GPU holds two experts or more, so that their placement matters."""
    if ep and ep > architecture.num_experts:
        raise MoequantError(f"--ep {ep} is more GPUs than the model's {architecture.num_experts} experts")
    return ep or max(1, min(_EXPERT_GPUS, architecture.num_experts // 2))


def _require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise MoequantError(f"{flag(name)} must be above 0, not {value}")
