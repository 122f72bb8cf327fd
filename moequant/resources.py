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

_HESSIAN_COPIES = 4  # as gathered, reordered, factored and reversed


def require_room(job: Job, output: Path) -> None:
    written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())  # by an interrupted run
    needed, free = disk_needed(job) - written, shutil.disk_usage(output).free
    if needed > free:
        raise MoequantError(
            f"the run needs {format_size(needed)} more on the disk of {output}, which has {format_size(free)} free"
        )
    needed, free = least_memory(job), free_memory(job.device)
    if needed > free:
        raise MoequantError(
            f"one layer needs at least {format_size(needed)} of memory, and {job.device} has {format_size(free)} free"
        )


def disk_needed(job: Job) -> int:
    """The output, and the activations that are saved for resuming, spilled, or kept for the backward sweep."""
    architecture, output = job.model.architecture, output_size(job.model, job.plan)
    tokens = sum(windows.ids.numel() for windows in job.data)
    token_size = architecture.hidden_size * compute_dtype(job.model.checkpoint.dtype, job.device).itemsize
    tape = 0
    if gradients := job.plan.recipe.stages.gradients:
        tape = min(tokens, gradients.tokens_per_channel * architecture.hidden_size) * len(architecture.layers)
    return max(output + 4 * tokens * token_size, tape * token_size)  # the tape is gone before the first shard


def least_memory(job: Job) -> int:
    """A floor, so that no job that could run is refused: the largest layer, and the Hessians held with it."""
    architecture = job.model.architecture
    layer = max(sum(math.prod(weight.shape) for weight in each.parameters()) for each in architecture.layers)
    width = architecture.expert_width
    hessians = architecture.num_experts * width**2 + _HESSIAN_COPIES * max(width, architecture.hidden_size) ** 2
    return layer * job.model.checkpoint.dtype.itemsize + bool(job.data) * hessians * torch.float32.itemsize
