"""A model's prompts and later tokens as steps of a few fixed shapes, each recorded once and then replayed."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from moequant.runtime.graph import capture
from moequant.runtime.graph.cache import CACHE, StepCache, Store

SMALLEST_CAPACITY, SMALLEST_PROMPT = 256, 16
RECORDED_PROMPT_TOKENS = 2048  # in a batch; with more, the host launches kernels faster than the card runs them
KEPT_GRAPHS = 32
KEPT_BYTES = 2 << 30  # of keys and values, between requests


class _Shape(NamedTuple):
    rows: int
    tokens: int
    span: int  # the positions that they can attend to
    is_masked: bool = True


class _Inputs(NamedTuple):
    ids: Tensor  # [rows, tokens]
    positions: Tensor  # [rows, tokens]
    mask: Tensor | None  # [rows, span], false for padding
    start: Tensor  # where the first of the tokens goes in the cache
    last: Tensor  # [1], which of the tokens gets logits


def round_up(length: int, smallest: int) -> int:
    """To one of two sizes in each doubling: 256, 512, 768, 1024, 1536, 2048, 3072."""
    step = max(smallest, 1 << max(0, (length - 1).bit_length() - 2))
    return -(-length // step) * step


class Decoder:
    """Serves one request at a time: `prefill`, then `decode` for each token, then `finish`."""

    def __init__(self, model: Any) -> None:
        self._model, self._device, self._store = model, model.device, Store(model.config)
        self._steps: dict[_Shape, tuple[_Inputs, Callable[[], Tensor]]] = {}
        self._recorder = capture.Recorder(self._device)
        self._prompt_mask: Tensor | None = None
        self._rows = self._length = self._capacity = 0

    @property
    def has_prompt(self) -> bool:
        return self._length > 0

    def can_record(self) -> bool:
        """Whether the model's code runs on this cache, and without the host."""
        self._reserve(SMALLEST_CAPACITY)
        try:
            if self._store.recurrent_layers(1):  # a later token takes another path than the first
                self._step(self._blank(_Shape(1, 1, 1)), is_prompt=True)()
            step = self._step(self._blank(_Shape(1, 1, SMALLEST_CAPACITY)), is_prompt=False)
            return not capture.involves_host(step)
        except (AttributeError, IndexError, TypeError, ValueError):  # it wants more of a cache than keys and values
            return False

    def prefill(self, ids: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """Logits [rows, 1, V] of a prompt's last token."""
        (rows, length), mask = ids.shape, None if mask is None or mask.all() else mask
        self._rows, self._length, self._capacity, self._prompt_mask = rows, length, 0, mask
        self._reserve(rows * round_up(length + 1, SMALLEST_CAPACITY))
        tokens = round_up(length, SMALLEST_PROMPT)
        for layer in (recurrent := self._store.recurrent_layers(rows).values()):
            layer.reset()
        if recurrent or rows * tokens > RECORDED_PROMPT_TOKENS:  # a recurrent state would take in the padding
            start = torch.zeros((), dtype=torch.int64, device=self._device)
            inputs = _Inputs(ids, positions.expand_as(ids), mask, start, start[None] + length - 1)
            return self._step(inputs, is_prompt=True)()
        # Padded on the right, where causal attention keeps it from the real tokens.
        inputs, replay = self._recorded(_Shape(rows, tokens, tokens, mask is not None))
        inputs.ids[:, :length], inputs.positions[:, :length], inputs.positions[:, length:] = ids, positions, 0
        self._fill_mask(inputs)
        inputs.last.fill_(length - 1)
        return replay()

    def decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Logits [rows, 1, V] of the next token, ids [rows, 1]."""
        rows, is_full = self._rows, self._length >= self._capacity
        if is_full:
            self._capacity = round_up(self._length + 1, SMALLEST_CAPACITY)
            self._reserve(rows * self._capacity)
            self._store.clear(rows * self._length, rows * self._capacity)
        inputs, replay = self._recorded(_Shape(rows, 1, self._capacity), self._length)
        if is_full:
            self._fill_mask(inputs)
        inputs.ids.copy_(ids)
        inputs.positions.copy_(positions)
        inputs.start.fill_(self._length)
        self._length += 1
        return replay()

    def copy_to(self, cache: Cache) -> None:
        """Fill an empty cache of transformers' own, which copies what it is given."""
        for layer in sorted({layer for layer, _ in self._store.tensors}):
            keys, values = (self._store.view(layer, part, self._rows, self._length) for part in (0, 1))
            cache.update(keys.permute(1, 2, 0, 3), values.permute(1, 2, 0, 3), layer)
        for index, recurrent in self._store.recurrent_layers(self._rows).items():
            cache.layers[index] = copy.deepcopy(recurrent)

    def finish(self) -> None:
        self._prompt_mask, self._length = None, 0
        if self._store.nbytes > KEPT_BYTES:
            self.reset()

    def reset(self) -> None:
        self._steps.clear()
        self._store, self._length = Store(self._model.config), 0

    def _reserve(self, slots: int) -> None:
        if slots > self._store.slots:
            self._steps.clear()
            self._store.grow(slots)

    def _fill_mask(self, inputs: _Inputs) -> None:
        if inputs.mask is None:
            return
        inputs.mask.fill_(True)
        if self._prompt_mask is not None:
            inputs.mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask

    def _recorded(self, shape: _Shape, start: int = 0) -> tuple[_Inputs, Callable[[], Tensor]]:
        """Recording runs the step on blank tokens, and so overwrites the cache from `start` on."""
        step = self._steps.pop(shape, None)
        if step is None:
            inputs = self._blank(shape)
            inputs.start.fill_(start)
            states = [(state, state.clone()) for state in self._store.recurrent_states(shape.rows)]
            step = inputs, self._recorder.record(self._step(inputs, is_prompt=shape.tokens > 1))
            for state, before in states:
                state.copy_(before)
            if len(self._steps) == KEPT_GRAPHS:
                del self._steps[next(iter(self._steps))]
        self._steps[shape] = step  # the most recently used comes last
        return step

    def _blank(self, shape: _Shape) -> _Inputs:
        rows, tokens, span, is_masked = shape
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=self._device)
        # With some padding, or transformers would drop the mask in the run before a recording and use other kernels.
        mask = pad(zeros(rows, span - 1) == 0, (0, 1)) if is_masked else None
        return _Inputs(zeros(rows, tokens), zeros(rows, tokens), mask, zeros(()), zeros(1))

    def _step(self, inputs: _Inputs, is_prompt: bool) -> Callable[[], Tensor]:
        rows, tokens = inputs.ids.shape
        span = tokens if inputs.mask is None else inputs.mask.shape[1]
        model, cache = self._model, StepCache(self._store, rows, span, inputs.start, is_prompt)
        arguments = {
            "input_ids": inputs.ids,
            "position_ids": inputs.positions,
            "attention_mask": inputs.mask,
            "logits_to_keep": inputs.last if is_prompt else 1,
            CACHE: cache,
            "use_cache": True,
            "return_dict": True,
            **dict.fromkeys(("output_attentions", "output_hidden_states", "output_router_logits"), False),
        }
        return lambda: model(**arguments).logits
