"""Keys and values at fixed addresses, for graphs of every batch size and length."""

import inspect
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

_STEP_ARGUMENTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "past_key_values" if "cache" not in _STEP_ARGUMENTS else "cache"  # transformers renamed this argument
KNOWN_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer}


class Store:
    """For each layer's keys, and its values, a tensor [slots, heads, size]. A slot is one position of one row.

    Position p of row r is slot p * rows + r, so a sequence grows without moving.
    """

    def __init__(self, config: Any) -> None:
        self._config, self.slots = config, 0
        self._layers: dict[int, list[Any]] = {}  # by rows
        self.tensors: dict[tuple[int, int], Tensor] = {}  # by layer, and 0 for keys or 1 for values

    @property
    def nbytes(self) -> int:
        states = [state for rows in self._layers for state in self.recurrent_states(rows)]
        return sum(tensor.nbytes for tensor in (*self.tensors.values(), *states))

    def layers(self, rows: int) -> list[Any]:
        """transformers' own. Those for attention stay empty, and the recurrent ones update their states in place."""
        if rows not in self._layers:
            self._layers[rows] = DynamicCache(config=self._config).layers
        return self._layers[rows]

    def recurrent_layers(self, rows: int) -> dict[int, Any]:
        return {index: each for index, each in enumerate(self.layers(rows)) if isinstance(each, LinearAttentionLayer)}

    def recurrent_states(self, rows: int) -> list[Tensor]:
        attributes = [value for layer in self.recurrent_layers(rows).values() for value in vars(layer).values()]
        held = [each for value in attributes for each in (value.values() if isinstance(value, dict) else [value])]
        return [each for each in held if isinstance(each, Tensor)]

    def grow(self, slots: int) -> None:
        """This moves every tensor."""
        for name, old in self.tensors.items():
            self.tensors[name] = old.new_empty(slots, *old.shape[1:])
            self.tensors[name][: self.slots] = old[: self.slots]
        self.slots = slots

    def clear(self, first: int, end: int) -> None:
        """Attention multiplies masked values by zero, which would not hide a NaN that was left there."""
        for tensor in self.tensors.values():
            tensor[first:end].zero_()

    def view(self, layer: int, part: int, rows: int, positions: int) -> Tensor:
        """[positions, rows, heads, size]"""
        return self.tensors[layer, part][: positions * rows].unflatten(0, (positions, rows))


class StepCache(Cache):
    """The store as the layers of one step see it: a prompt fills all its `span`, and a later token position `start`.

    It keeps every position, and leaves sliding windows to the attention mask.
    """

    is_compileable = True  # to transformers: it has unfilled positions, so a token always needs a mask

    def __init__(self, store: Store, rows: int, span: int, start: Tensor, is_prompt: bool) -> None:
        super().__init__(layers=store.layers(rows))
        self._store, self._rows, self.span, self.start, self.is_prompt = store, rows, span, start, is_prompt
        self.causal_layers: set[int] = set()  # which need no mask; a recording is given one all the same
        self.normed: tuple[Tensor, Tensor] | None = None  # a layer's output, and the next layer's norm of it

    def part(self, layer: int, part: int, heads: int, size: int, like: Tensor) -> Tensor:
        """A layer's keys (0) or values (1), [span, rows, heads, size]. Their shape is first known here."""
        if (layer, part) not in self._store.tensors:
            self._store.tensors[layer, part] = like.new_empty(self._store.slots, heads, size)
        return self._store.view(layer, part, self._rows, self.span)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """From and to [rows, heads, positions, size]."""

        def write(part: int, new: Tensor) -> Tensor:
            stored = self.part(layer_idx, part, new.shape[1], new.shape[3], new).permute(1, 2, 0, 3)
            if self.is_prompt:
                stored.copy_(new)
                return new
            return stored.index_copy_(2, self.start.view(1), new)

        return write(0, keys), write(1, values)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return 0 if self.is_prompt else self.start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.span, 0
