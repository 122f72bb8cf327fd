"""How much the model's predictions depend on each of a matrix's outputs, from a backward pass."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from moequant.algorithms.hessian import HessianAccumulator
from moequant.calibration.backprop import Backprop
from moequant.checkpoint.output import OutputFolder
from moequant.models.architecture import Architecture
from moequant.models.streamed import Layer

_LARGEST_BLOCK = 1024  # outputs further apart than this are taken as unrelated


def fisher_file(folder: OutputFolder, index: int) -> Path:
    """Holds, for each module of that layer, the diagonal blocks [B, n, n] of its output Fisher."""
    return folder.work / f"fisher-{index}.safetensors"


def write_fishers(backprop: Backprop, dense: bool) -> None:
    """Write every layer's `fisher_file`: for its routed experts, and if `dense` for its dense matrices."""

    def visit(layer: Layer, run: Callable[[], None]) -> None:
        widths = output_widths(backprop.model.architecture, layer.index, dense)
        accumulators = {name: watch_gradients(layer, name, width) for name, width in widths.items()}
        run()
        backprop.ranks.sum_(*(total for accumulator in accumulators.values() for total in accumulator.sums))
        if backprop.ranks.is_first:
            fisher = {name: accumulator.mean() for name, accumulator in accumulators.items()}
            backprop.folder.write_tensors(fisher_file(backprop.folder, layer.index), fisher)

    backprop.backward(backprop.forward(), visit)


def output_widths(architecture: Architecture, index: int, dense: bool) -> dict[str, int]:
    """Of the modules of a layer that are quantized."""
    widths = {name: rows for name, (rows, _) in architecture.dense_shapes(index).items()} if dense else {}
    return widths | ({architecture.experts: architecture.hidden_size} if index in architecture.moe_layers else {})


def watch_gradients(layer: Layer, name: str, width: int) -> HessianAccumulator:
    """A module's output Fisher, in blocks. It fills as gradients pass through the layer."""
    size = next(size for size in range(_LARGEST_BLOCK, 0, -1) if width % size == 0)
    accumulator = HessianAccumulator(width // size, size, layer.device, precise=True)

    def record(rows: Tensor) -> None:
        rows = rows.flatten(0, -2).nan_to_num(0, 0, 0)
        # Gradient norms have a heavy tail. Each token counts by its norm, not by the square.
        norms = rows.float().norm(dim=1)
        weights = torch.where(norms > 1e-12, 1 / norms, 0)
        for block, columns in enumerate(rows.split(size, dim=1)):
            accumulator.add(block, columns, weights)

    def watch(_module: torch.nn.Module, _inputs: object, output: Tensor) -> None:
        output.register_hook(record)

    layer.module.get_submodule(name).register_forward_hook(watch)
    return accumulator
