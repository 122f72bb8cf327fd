"""Refusing, before the run, a job that would fill the disk or the memory hours into it."""

import math
import shutil
from pathlib import Path

import torch

from moequant.devices import compute_dtype, free_memory
from moequant.errors import MoequantError
from moequant.footprint import output_size
from moequant.job import Job
from moequant.sizes import format_size
from moequant.solver.sensitivity import PROBED_TOKENS

_HESSIAN_COPIES = 4  # as gathered, reordered, factored and reversed
_HOST = torch.device("cpu")
_LAYERS_TO_OVERLAP = 3  # on the host: one in use, one being read, and packed ones being joined and written


def require_room(job: Job, output: Path) -> None:
    job.ranks.from_first(lambda: _require_disk(job, output))
    # A layer passes through the host on its way to a GPU. Without a GPU, the second entry replaces the first.
    for device, needed in {_HOST: _layer_size(job), job.device: least_memory(job)}.items():
        if needed > (free := free_memory(device)):
            each = " for each rank" if job.ranks.count > 1 else ""
            raise MoequantError(
                f"one layer needs at least {format_size(needed)} of memory, and {device} has {format_size(free)} "
                f"free{each}"
            )


def can_overlap(job: Job) -> bool:
    """Whether to read and write while computing. A processor has no idle time to fill, so it keeps its memory."""
    return job.device.type != "cpu" and free_memory(_HOST) > _LAYERS_TO_OVERLAP * _layer_size(job)


def _require_disk(job: Job, output: Path) -> None:
    written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())  # by an interrupted run
    needed, free = disk_needed(job) - written, shutil.disk_usage(output).free
    if needed > free:
        raise MoequantError(
            f"the run needs {format_size(needed)} more on the disk of {output}, which has {format_size(free)} free"
        )


def disk_needed(job: Job) -> int:
    """The output, and the activations that are saved for resuming, spilled, or kept for the backward sweep."""
    architecture, output = job.model.architecture, output_size(job.model, job.plan)
    tokens = sum(windows.ids.numel() for windows in job.data)
    token_size = architecture.hidden_size * compute_dtype(job.model.checkpoint.dtype, job.device).itemsize
    stages = job.plan.recipe.stages
    swept = max(stages.gradients.tokens_per_channel if stages.gradients else 0, PROBED_TOKENS * bool(job.plan.budget))
    tape = min(tokens, swept * architecture.hidden_size) * len(architecture.layers)
    copies = 3 + job.ranks.count  # two saved states, the stream, and on every rank the experts' inputs
    if stages.refit or stages.prune:
        copies += 7  # as many of the source's stream, a trial run, and attention's outputs, which may be far wider
    return max(output + copies * tokens * token_size, tape * token_size)  # the tape is gone before the first shard


def least_memory(job: Job) -> int:
    """A floor, so that no job that could run is refused: the largest layer, and the Hessians held with it."""
    architecture = job.model.architecture
    width = architecture.expert_width
    hessians = architecture.num_experts * width**2 + _HESSIAN_COPIES * max(width, architecture.hidden_size) ** 2
    return _layer_size(job) + job.plan.recipe.needs_data * hessians * torch.float32.itemsize


def _layer_size(job: Job) -> int:
    layers = job.model.architecture.layers
    elements = max(sum(math.prod(weight.shape) for weight in each.parameters()) for each in layers)
    return elements * job.model.checkpoint.dtype.itemsize
