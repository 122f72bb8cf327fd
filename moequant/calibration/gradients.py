"""One backward sweep, which measures how much the model's predictions depend on each matrix's outputs.

Labels are sampled from the model itself, so the covariance of the gradients is the curvature of the KL divergence.
Each layer's input waits on disk between the way up and the way down: memory does not grow with depth.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from moequant.algorithms.gram import Gram
from moequant.checkpoint.output import OutputFolder
from moequant.devices import batch_tokens
from moequant.models.streamed import Layer, StreamedModel
from moequant.overlap import Background
from moequant.progress import Progress
from moequant.ranks import Ranks

_LARGEST_BLOCK = 1024  # outputs further apart than this are taken as unrelated
_POSITIONS_AT_ONCE = 128
_TOKENS_AT_ONCE = 4096  # at most: autograd keeps several [tokens * k, H] arrays beside the layer


def curvature_file(folder: OutputFolder, index: int) -> Path:
    """Holds, for each module of that layer, the diagonal blocks [B, n, n] of its output curvature."""
    return folder.work / f"curvature-{index}.safetensors"


def sweep(
    model: StreamedModel,
    ids: Tensor,
    dense: bool,
    folder: OutputFolder,
    ranks: Ranks,
    overlap: bool,
    progress: Progress,
) -> None:
    """Write every layer's `curvature_file`: for its routed experts, and if `dense` for its dense matrices."""
    architecture, own = model.architecture, ranks.share(len(ids))
    upward = range(len(architecture.layers))
    tape = [folder.work / f"tape-{index}-{ranks.rank}.safetensors" for index in upward]
    hidden = model.embed(ids[own])
    with Background(overlap) as reading:
        layers = reading.read_ahead(model.stored.source_layer, upward)
        for index in progress.track(upward, "Sweeping up"):
            layer = model.layer(index, next(layers))
            folder.write_tensors(tape[index], {"hidden": hidden})
            layer.advance(hidden)
            del layer  # before the next one is read
            ranks.barrier()  # so that a rank which has failed is noticed now
        gradient = _loss_gradient(model, hidden, own.start)
        weights = reading.read_ahead(model.stored.layer, upward[::-1])
        for index in progress.track(upward[::-1], "Sweeping down"):
            widths = {name: rows for name, (rows, _) in architecture.dense_shapes(index).items()} if dense else {}
            widths |= {architecture.experts: architecture.hidden_size} if index in architecture.moe_layers else {}
            grams = _step_back(model.layer(index, next(weights)), load_file(tape[index])["hidden"], gradient, widths)
            ranks.sum_(*(total for gram in grams.values() for total in gram.sums))
            if ranks.is_first:
                folder.write_tensors(curvature_file(folder, index), {name: gram.mean() for name, gram in grams.items()})
            del grams
            tape[index].unlink()
    ranks.barrier()  # all read what rank 0 has written


def _loss_gradient(model: StreamedModel, hidden: Tensor, rows_before: int) -> Tensor:
    """At the last layer's output. A window's first position is left out, as nobody uses its prediction."""
    gradient, generator = torch.zeros_like(hidden), torch.Generator().manual_seed(0)
    torch.rand(rows_before, hidden.shape[1] - 1, generator=generator)  # the draws of the ranks before this one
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


def _step_back(layer: Layer, hidden: Tensor, gradient: Tensor, widths: Mapping[str, int]) -> dict[str, Gram]:
    """Move `gradient` from the layer's output to its input, in place, watching modules with outputs of those widths."""
    sizes = {name: next(n for n in range(_LARGEST_BLOCK, 0, -1) if width % n == 0) for name, width in widths.items()}
    grams = {name: Gram(widths[name] // size, size, layer.device, precise=True) for name, size in sizes.items()}

    def record(name: str, rows: Tensor) -> None:
        rows = rows.flatten(0, -2).nan_to_num(0, 0, 0)
        # Gradient norms have a heavy tail. Each token counts by its norm, not by the square.
        norms = rows.float().norm(dim=1)
        weights = torch.where(norms > 1e-12, 1 / norms, 0)
        for block, columns in enumerate(rows.split(sizes[name], dim=1)):
            grams[name].add(block, columns, weights)

    for name in widths:

        def watch(_module: torch.nn.Module, _inputs: object, output: Tensor, name: str = name) -> None:
            output.register_hook(lambda rows: record(name, rows))

        layer.module.get_submodule(name).register_forward_hook(watch)
    step = max(1, min(batch_tokens(layer.device), _TOKENS_AT_ONCE) // hidden.shape[1])
    with torch.enable_grad():
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            inputs = hidden[rows].clone().requires_grad_()
            gradient[rows] = torch.autograd.grad(layer(inputs), inputs, gradient[rows].to(layer.device))[0]
    return grams
