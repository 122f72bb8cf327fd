"""One backward pass through a model that does not fit in memory.

Labels are sampled from the model itself, so the covariance of the gradients is the Fisher information.
Each layer's input waits on disk between the two passes: memory does not grow with depth.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moequant.checkpoint.output import OutputFolder
from moequant.checkpoint.tensor_files import TensorFiles
from moequant.models.streamed import Layer, StreamedModel
from moequant.progress import Progress
from moequant.system.devices import batch_tokens
from moequant.system.numerics import deterministic_algorithms
from moequant.system.overlap import Background
from moequant.system.ranks import Ranks

_POSITIONS_AT_ONCE = 128
_TOKENS_AT_ONCE = 4096  # at most: autograd keeps several [tokens * k, H] arrays beside the layer


def spread_rows(windows: Tensor, tokens: int) -> Tensor:
    """A copy of evenly spaced rows of windows [rows, length, ...] that hold about that many tokens."""
    rows = min(len(windows), math.ceil(tokens / windows.shape[1]))
    return windows[torch.arange(rows) * len(windows) // max(rows, 1)]


@dataclass(frozen=True)
class Backprop:
    """Each rank takes its own share of the rows of ids [rows, length]."""

    model: StreamedModel
    ids: Tensor
    folder: OutputFolder
    ranks: Ranks
    overlap: bool  # the device has room for the next layer, and for these activations
    progress: Progress

    def forward(self) -> Tensor:
        """The last layer's output."""
        model, indices = self.model, range(len(self.model.architecture.layers))
        hidden = model.embed(self.ids[self.ranks.share(len(self.ids))])
        hidden = hidden.to(model.device) if self.overlap else hidden
        with Background(self.overlap) as reading, Background(self.overlap) as writing:
            layers = reading.read_ahead(partial(model.stored.source_layer, device=model.device), indices)
            for index in self.progress.track(indices, "Forward pass"):
                layer = model.layer(index, next(layers))
                writing.wait()
                saved = {"hidden": hidden.clone() if self.overlap else hidden}
                writing.start(self.folder.write_tensors, self._saved_input(index), saved)
                layer.advance(hidden)
                del layer  # before the next one is read
                self.ranks.barrier()  # so that a rank which has failed is noticed now
        return hidden

    def backward(self, final: Tensor, visit: Callable[[Layer, Callable[[], None]], None]) -> None:
        """From what `forward` gave. `visit` gets each layer to put its hooks on, and a call that runs it both ways."""
        model, indices = self.model, range(len(self.model.architecture.layers))[::-1]
        gradient = _loss_gradient(model, final, self.ranks.share(len(self.ids)).start)
        with Background(self.overlap) as reading:
            weights = reading.read_ahead(partial(model.stored.layer, device=model.device), indices)
            inputs = reading.read_ahead(partial(self._read_saved_input, device=final.device), indices)
            for index in self.progress.track(indices, "Backward pass"):
                layer = model.layer(index, next(weights))
                visit(layer, partial(_step_back, layer, next(inputs), gradient))
                del layer
                self._saved_input(index).unlink()
        self.ranks.barrier()

    def _read_saved_input(self, index: int, device: torch.device) -> Tensor:
        return TensorFiles(self.folder.work, [self._saved_input(index).name]).read("hidden", device)

    def _saved_input(self, index: int) -> Path:
        return self.folder.work / f"saved-input-{index}-{self.ranks.rank}.safetensors"


@deterministic_algorithms()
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
    model.release_non_layer()
    return gradient


@deterministic_algorithms()
def _step_back(layer: Layer, hidden: Tensor, gradient: Tensor) -> None:
    """Move `gradient` from the layer's output to its input, in place."""
    step = max(1, min(batch_tokens(layer.device), _TOKENS_AT_ONCE) // hidden.shape[1])
    with torch.enable_grad():
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            inputs = hidden[rows].clone().requires_grad_()
            gradient[rows] = torch.autograd.grad(layer(inputs), inputs, gradient[rows].to(layer.device))[0]
