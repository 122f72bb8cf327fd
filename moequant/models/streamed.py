"""Running a transformers model one decoder layer at a time, so that its size does not matter."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moequant.checkpoint.reader import Weight
from moequant.errors import MoequantError
from moequant.models.assemble import fill, fill_buffers, route_in_fp32
from moequant.models.source import EMBEDDING, ModelSource
from moequant.system.devices import batch_tokens, compute_dtype, limit_kernel_caches


def batches(hidden: Tensor, device: torch.device) -> Iterator[slice]:
    """Slices of the rows of hidden [rows, length, H], each a good size for one call."""
    step = max(1, batch_tokens(device) // hidden.shape[1])
    return (slice(start, min(start + step, len(hidden))) for start in range(0, len(hidden), step))


@dataclass
class Layer:
    """One of transformers' decoder layers, with the masks and positions that its model would pass it."""

    index: int
    module: nn.Module
    arguments: Callable[[int], tuple[tuple[Any, ...], dict[str, Any]]]  # by sequence length
    device: torch.device

    def __call__(self, hidden: Tensor) -> Tensor:
        args, kwargs = self.arguments(hidden.shape[1])
        output: Tensor = self.module(hidden.to(self.device), *args, **kwargs)
        return output

    @torch.no_grad()
    def advance(self, hidden: Tensor) -> None:
        """Run every row of hidden [rows, length, H] through the layer, in place."""
        for rows in batches(hidden, self.device):
            hidden[rows] = self(hidden[rows])

    def record_inputs(self, name: str, record: Callable[[Tensor], None]) -> RemovableHandle:
        """Hand `record` each batch [n, K] that a module is given."""
        module = self.module.get_submodule(name)
        return module.register_forward_pre_hook(lambda _, inputs: record(inputs[0].flatten(0, -2)))


class StreamedModel:
    """Rows are windows of equal length with no padding, so one row's masks and positions serve them all."""

    def __init__(self, stored: ModelSource, device: torch.device, *, fp32_routing: bool = True) -> None:
        limit_kernel_caches()
        self.stored, self.architecture, self.device = stored, stored.architecture, device
        self.dtype = compute_dtype(stored.dtype, device)
        self._fp32_routing = fp32_routing
        self._arguments: dict[tuple[int, int], tuple[tuple[Any, ...], dict[str, Any]]] = {}
        # The shell is the model with its layers bypassed: transformers still does all that lies around them.
        self._shell = self.architecture.build(self.dtype)
        fill_buffers(self._shell, device)
        for index, layer in enumerate(self._shell.model.layers):
            layer.forward = partial(self._bypass, index)
        self._embedded = self._final = torch.empty(0)

    def embed(self, ids: Tensor, hidden: Tensor | None = None) -> Tensor:
        """ids [rows, length] to the first layer's input [rows, length, H], in `hidden` or else in host memory."""
        weights, stored = self._non_layer(skip=("lm_head.weight",)), self.stored.dtype
        # Only the rows that are looked up are widened: the whole table can outweigh a layer.
        fill(self._shell, {EMBEDDING: weights.pop(EMBEDDING)}, stored, stored, self.device)
        fill(self._shell, weights, stored, self.dtype, self.device)
        if hidden is None:
            hidden = torch.empty(*ids.shape, self.architecture.hidden_size, dtype=self.dtype)
        with self._shell.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.to(self.dtype)):
            for rows in batches(hidden, self.device):
                hidden[rows] = self._enter(ids[rows])
        self.release_non_layer()
        return hidden

    def layer(self, index: int, weights: Mapping[str, Weight] | None = None) -> Layer:
        """Build a layer from `weights`, by default those on disk."""
        blank = self.architecture.layers[index]
        module = copy.deepcopy(blank, {id(self.architecture.skeleton.config): self._shell.config})
        weights = weights or self.stored.layer(index, self.device)
        fill(module, weights, self.stored.dtype, self.dtype, self.device)
        if self._fp32_routing and index in self.architecture.moe_layers:
            route_in_fp32(module.get_submodule(self.architecture.router))
        return Layer(index, module, partial(self._layer_arguments, index), self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """The last layer's output [rows, length, H] to logits. The head stays loaded until `release_non_layer`."""
        if self._shell.lm_head.weight.is_meta:
            self._load_non_layer(skip=() if self.stored.is_tied else (EMBEDDING,))
        self._final = hidden.to(self.device)
        logits: Tensor = self._shell(inputs_embeds=self._final.detach(), use_cache=False).logits
        self._final = torch.empty(0)
        return logits

    def head_inputs(self, hidden: Tensor) -> Tensor:
        """The last layer's output [..., H], after the final norm."""
        normed: Tensor = self._shell.model.norm(hidden.to(self.device))
        return normed

    def whole(self) -> Any:
        """The ordinary model, with every layer in memory. This object is spent."""
        self._load_non_layer(skip=())
        layers = self._shell.model.layers
        for index in range(len(layers)):
            layers[index] = self.layer(index).module
        return self._shell

    def release_non_layer(self) -> None:
        """Free the embedding and the head, which can outweigh a layer."""
        for module in (self._shell.get_input_embeddings(), self._shell.lm_head):
            module.weight = nn.Parameter(module.weight.to("meta"), requires_grad=False)

    def _non_layer(self, skip: tuple[str, ...]) -> dict[str, Weight]:
        stored = self.stored.dtype
        return {name: w.to(stored) if isinstance(w, Tensor) else w for name, w in self.stored.non_layer(skip).items()}

    def _load_non_layer(self, skip: tuple[str, ...]) -> None:
        fill(self._shell, self._non_layer(skip), self.stored.dtype, self.dtype, self.device)
        if self.stored.is_tied and "lm_head.weight" not in skip:
            self._shell.lm_head.weight = self._shell.get_input_embeddings().weight

    def _enter(self, ids: Tensor) -> Tensor:
        self._shell.model(input_ids=ids.to(self.device), use_cache=False)
        return self._embedded

    def _layer_arguments(self, index: int, length: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if (index, length) not in self._arguments:
            if self._shell.model.norm.weight.is_meta:
                self._load_non_layer(skip=("lm_head.weight", EMBEDDING))
            row = torch.zeros(1, length, self.architecture.hidden_size, dtype=self.dtype, device=self.device)
            with torch.no_grad():
                self._shell.model(inputs_embeds=row, use_cache=False)
        return self._arguments[index, length]

    def _bypass(self, index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(hidden_states) == 1:
            self._arguments[index, hidden_states.shape[1]] = args, kwargs
        if index == 0:
            self._embedded = hidden_states
            if hidden_states.shape[2:] != (size := self.architecture.hidden_size,):
                width = " × ".join(map(str, hidden_states.shape[2:]))
                raise MoequantError(
                    f"the residual stream is {width} wide, and moequant carries only the hidden size, {size}"
                )
        return self._final if self._final.numel() else hidden_states
