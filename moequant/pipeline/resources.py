"""What a job needs of the disk and of memory. One that would fill them hours into the run is refused before it."""

import math
import shutil
from pathlib import Path

import torch

from moequant.calibration.placement import Placement
from moequant.errors import MoequantError
from moequant.pipeline.job import Job
from moequant.planning.footprint import output_size
from moequant.recipe import Need
from moequant.solver.sensitivity import PROBED_TOKENS
from moequant.system.devices import HOST, batch_tokens, compute_dtype, free_memory, solver_elements
from moequant.system.sizes import format_size

_LAYERS_BETWEEN_SAVES = 8  # on a GPU, which gets through a layer in less time than the disk takes for its activations
_HESSIAN_COPIES = 4  # as gathered, reordered, factored and reversed
_SOLVER_ARRAYS = 12  # in fp32, with what the allocator loses between them
_BYTES_PER_ROUTED_ELEMENT = 16  # of the arrays [tokens * k, H] that transformers' experts hold at once


def require_room(job: Job, output: Path) -> None:
    job.ranks.from_first(lambda: _require_disk(job, output))
    # The host holds a GPU's results until they are written. Without a GPU, the second entry replaces the first.
    for device, needed in {HOST: _layer_size(job), job.device: least_memory(job)}.items():
        if needed > (free := free_memory(device)):
            each = " for each rank" if job.ranks.count > 1 else ""
            raise MoequantError(
                f"one layer needs at least {format_size(needed)} of memory, and {device} has {format_size(free)} "
                f"free{each}"
            )


def can_overlap(job: Job) -> bool:
    """Whether a GPU has room to take the next layer while it computes. A CPU has no idle time to fill."""
    return job.device.type != "cpu" and _spare_memory(job) > sum(_activation_sizes(job)) + _layer_size(job)


def place_activations(job: Job) -> Placement:
    """On the device as far as they fit, beginning with those that cost most to fetch."""
    spare, (routed, others) = _spare_memory(job), _activation_sizes(job)
    return Placement(job.device if routed < spare else HOST, job.device if routed + others < spare else HOST)


def resume_points(job: Job) -> list[int]:
    """The layers at which a run can go on, from 0 to their number."""
    count = len(job.model.architecture.layers)
    stride = _LAYERS_BETWEEN_SAVES if job.device.type != "cpu" and job.plan.recipe.needs_data else 1
    return [*range(0, count, stride), count]


def saved_inputs(job: Job) -> list[int]:
    """The layers whose input is saved for that. Only a head that is to be packed needs what leaves the last one."""
    return resume_points(job)[1 : None if job.plan.head else -1]


def _activation_sizes(job: Job) -> tuple[int, int]:
    """In bytes, on one rank: the arrays that `Placement` calls routed, and the others."""
    architecture, stages = job.model.architecture, job.plan.recipe.stages
    whole = sum(windows.ids.numel() for windows in job.data) * _token_size(job)
    share = whole // job.ranks.count
    if Need.SOURCE_STREAM not in stages.needs:  # the experts add to the stream itself, or else to a copy
        return whole + share, 0 if architecture.family.adds_to_residual else share
    shapes = architecture.dense_shapes(architecture.moe_layers[-1]).values()
    attended = share * max(columns for _, columns in shapes) // architecture.hidden_size
    return whole + share, 2 * share + attended


def _spare_memory(job: Job) -> int:
    """What the device has free beyond a generous estimate of the work on one layer."""
    architecture = job.model.architecture
    widest = max(architecture.expert_width, architecture.hidden_size)
    array = max(widest**2, min(solver_elements(job.device), 2 * architecture.num_experts * widest**2))
    solving = _SOLVER_ARRAYS * array * torch.float32.itemsize
    running = _BYTES_PER_ROUTED_ELEMENT * batch_tokens(job.device) * architecture.top_k * widest
    cut = _layer_size(job) if job.plan.dropped else 0  # a layer that is pruned is copied
    return free_memory(job.device) - least_memory(job) - max(solving, running) - cut


def _require_disk(job: Job, output: Path) -> None:
    written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())  # by an interrupted run
    needed, free = disk_needed(job) - written, shutil.disk_usage(output).free
    if needed > free:
        raise MoequantError(
            f"the run needs {format_size(needed)} more on the disk of {output}, which has {format_size(free)} free"
        )


def disk_needed(job: Job) -> int:
    """The output, and the activations that are saved for resuming, spilled, or kept for the backward pass."""
    architecture, stages = job.model.architecture, job.plan.recipe.stages
    tokens, token_size = sum(windows.ids.numel() for windows in job.data), _token_size(job)
    probed = PROBED_TOKENS * architecture.hidden_size if job.plan.budget else 0
    backward_tokens = min(tokens, max(stages.fisher_tokens(architecture.hidden_size), probed))
    backward = backward_tokens * len(architecture.layers) * token_size
    streams = 2 if Need.SOURCE_STREAM in stages.needs else 1
    saved = min(2, len(saved_inputs(job))) * streams * tokens * token_size  # one is dropped once the next is written
    placement, (routed, others) = place_activations(job), _activation_sizes(job)
    spilled = job.ranks.count * (routed * (placement.routed == HOST) + others * (placement.streams == HOST))
    return max(output_size(job.model, job.plan) + saved + spilled, backward)  # the latter goes before any shard


def least_memory(job: Job) -> int:
    """A floor, so that no job that could run is refused: the largest layer, and the Hessians held with it."""
    architecture = job.model.architecture
    width = architecture.expert_width
    hessians = architecture.num_experts * width**2 + _HESSIAN_COPIES * max(width, architecture.hidden_size) ** 2
    return _layer_size(job) + job.plan.recipe.needs_data * hessians * torch.float32.itemsize


def _token_size(job: Job) -> int:
    return job.model.architecture.hidden_size * compute_dtype(job.model.checkpoint.dtype, job.device).itemsize


def _layer_size(job: Job) -> int:
    layers = job.model.unpruned.architecture.layers
    elements = max(sum(math.prod(weight.shape) for weight in each.parameters()) for each in layers)
    return elements * job.model.checkpoint.dtype.itemsize
