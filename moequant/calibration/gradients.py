"""One backward sweep, which measures how much the model's predictions depend on each matrix's outputs.

Labels are sampled from the model itself, so the covariance of the gradients is the curvature of the KL divergence.
Each layer's input waits on disk between the way up and the way down: memory does not grow with depth.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from moequant.algorithms.gram import Gram
from moequant.checkpoint.output import OutputFolder
from moequant.models.streamed import Layer, StreamedModel, batches
from moequant.progress import Progress

_LARGEST_BLOCK = 1024  # outputs further apart than this are taken as unrelated
_POSITIONS_AT_ONCE = 128


def curvature_file(folder: OutputFolder, index: int) -> Path:
    """Holds, for each module of that layer, the diagonal blocks [B, n, n] of its output curvature."""
    return folder.work / f"curvature-{index}.safetensors"


def sweep(model: StreamedModel, ids: Tensor, dense: bool, folder: OutputFolder, progress: Progress) -> None:
    """Write every layer's `curvature_file`: for its routed experts, and if `dense` for its dense matrices."""
    architecture = model.architecture
    depth = len(architecture.layers)
    tape = [folder.work / f"tape-{index}.safetensors" for index in range(depth)]
    hidden = model.embed(ids)
    for index in progress.track(range(depth), "Sweeping up"):
        layer = model.layer(index, model.stored.source_layer(index))
        folder.write_tensors(tape[index], {"hidden": hidden})
        layer.advance(hidden)
        del layer  # before the next one is read
    gradient = _loss_gradient(model, hidden)
    for index in progress.track(range(depth)[::-1], "Sweeping down"):
        modules = list(architecture.dense_shapes(index)) if dense else []
        modules += [architecture.experts] if index in architecture.moe_layers else []
        curvature = _step_back(model.layer(index), load_file(tape[index])["hidden"], gradient, modules)
        folder.write_tensors(curvature_file(folder, index), curvature)
        tape[index].unlink()


def _loss_gradient(model: StreamedModel, hidden: Tensor) -> Tensor:
    """At the last layer's output. A window's first position is left out, as nobody uses its prediction."""
    gradient, generator = torch.zeros_like(hidden), torch.Generator().manual_seed(0)
    for row in range(len(hidden)):
        for start in range(1, hidden.shape[1], _POSITIONS_AT_ONCE):
            part = (slice(row, row + 1), slice(start, start + _POSITIONS_AT_ONCE))
            final = hidden[part].clone().requires_grad_()
            with torch.enable_grad():
                logits = model.logits(final)[0]
            probabilities = logits.detach().softmax(-1, dtype=torch.float32)
            draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
            labels = torch.searchsorted(probabilities.cumsum(-1), draws).clamp_(max=logits.shape[1] - 1)
            probabilities.scatter_(1, labels, probabilities.gather(1, labels) - 1)
            gradient[part] = torch.autograd.grad(logits, final, probabilities.to(logits.dtype))[0]
    model.release_outer()
    return gradient


def _step_back(layer: Layer, hidden: Tensor, gradient: Tensor, modules: Sequence[str]) -> dict[str, Tensor]:
    """Move `gradient` from the layer's output to its input, in place."""
    grams: dict[str, Gram] = {}

    def record(name: str, rows: Tensor) -> None:
        rows = rows.flatten(0, -2).nan_to_num(0, 0, 0)
        size = next(size for size in range(_LARGEST_BLOCK, 0, -1) if rows.shape[1] % size == 0)
        if name not in grams:
            grams[name] = Gram(rows.shape[1] // size, size, rows.device, precise=True)
        # Gradient norms have a heavy tail. Each token counts by its norm, not by the square.
        norms = rows.float().norm(dim=1)
        weights = torch.where(norms > 1e-12, 1 / norms, 0)
        for block, columns in enumerate(rows.split(size, dim=1)):
            grams[name].add(block, columns, weights)

    for name in modules:

        def watch(_module: torch.nn.Module, _inputs: object, output: Tensor, name: str = name) -> None:
            output.register_hook(lambda rows: record(name, rows))

        layer.module.get_submodule(name).register_forward_hook(watch)
    with torch.enable_grad():
        for rows in batches(hidden, layer.device):
            inputs = hidden[rows].clone().requires_grad_()
            gradient[rows] = torch.autograd.grad(layer(inputs), inputs, gradient[rows].to(layer.device))[0]
    return {name: gram.mean() for name, gram in grams.items()}
