"""Greedy answers to a batch of prompts.

transformers' `generate` runs the padding of short prompts, keeps running the rows that have finished, and copies all
keys and values at every step. This does none of that.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer

from moequant.evaluation.shared_prefix import rotary_limit

# The generation settings that cannot change a greedy choice.
_INERT = {"bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p"}
_INERT |= {"max_length", "use_cache", "output_attentions", "output_hidden_states"}
_INERT |= {"transformers_version", "_from_model_config"}
_ROOM = 256  # positions added at a time: a task may allow 32,768 new tokens, and few answers take them


def is_plainly_greedy(model: Any, options: Mapping[str, Any]) -> bool:
    """Whether `answer_greedily` gives what `model.generate(**options)` would."""
    settings = model.generation_config.to_diff_dict() | dict(options)
    return (
        settings.keys() <= _INERT
        and options.get("do_sample") is False
        and "eos_token_id" not in options
        and rotary_limit(model.config) == math.inf
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
    )


@torch.no_grad()
def answer_greedily(
    model: Any, prompts: Sequence[Tensor], most_tokens: int, is_finished: Callable[[int, list[int]], bool]
) -> list[list[int]]:
    """Each prompt's new tokens. An answer ends with an end token, or once `is_finished(its row, it)`."""
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    width = int(lengths.max())
    cache = DynamicCache(config=model.config)
    cache.layers = [_RoomyLayer(len(prompts), width) for _ in cache.layers]
    tokens = torch.cat([_read_prompt(model, prompt, row, cache) for row, prompt in enumerate(prompts)])

    answers: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))  # by their place in the cache
    for step in range(most_tokens):
        for row, token in zip(rows, tokens.tolist(), strict=True):
            answers[row].append(token)
        places = list(range(len(rows)))
        for place in reversed(range(len(rows))):
            if answers[rows[place]][-1] in ends or is_finished(rows[place], answers[rows[place]]):
                places[place] = places[-1]
                places.pop()
                for layer in cache.layers:
                    layer.drop_row(place)
        if not places or step == most_tokens - 1:
            break
        rows, lengths = [rows[place] for place in places], lengths[places]
        mask = torch.arange(width + step + 1, device=model.device) >= width - lengths[:, None]
        logits = model(tokens[places, None], mask, lengths[:, None] + step, cache, use_cache=True).logits
        tokens = logits[:, -1].argmax(-1)
    return answers


def _read_prompt(model: Any, prompt: Tensor, row: int, cache: Any) -> Tensor:
    """Put its keys and values into the cache's row, and give its first new token [1]."""
    own = DynamicCache(config=model.config)
    logits: Tensor = model(prompt[None], None, None, own, use_cache=True, logits_to_keep=1).logits
    for layer, filled in zip(cache.layers, own.layers, strict=True):
        layer.set_row(row, filled.keys, filled.values)
    return logits[:, -1].argmax(-1)


class _RoomyLayer(DynamicLayer):
    """`keys` and `values` [rows, heads, length, D] are views of arrays with room for more positions."""

    def __init__(self, rows: int, length: int) -> None:
        super().__init__()
        self._rows, self._length = rows, length
        self._arrays: list[Tensor] = []

    def set_row(self, row: int, *states: Tensor) -> None:
        if not self._arrays:
            self.lazy_initialization(*states)
            room = self._length + _ROOM
            self._arrays = [each.new_zeros(self._rows, each.shape[1], room, each.shape[3]) for each in states]
        self._write(slice(row, row + 1), states)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._length += keys.shape[2]
        if self._length > self._arrays[0].shape[2]:
            self._arrays = [pad(array[: self._rows], (0, 0, 0, _ROOM)) for array in self._arrays]
        self._write(slice(self._rows), (keys, values))
        return self.keys, self.values

    def drop_row(self, row: int) -> None:
        """The last row takes its place."""
        self._rows -= 1
        self._write(slice(row, row + 1), [array[self._rows, None, :, : self._length] for array in self._arrays])

    def _write(self, rows: slice, states: Sequence[Tensor]) -> None:
        for array, each in zip(self._arrays, states, strict=True):
            array[rows, :, self._length - each.shape[2] : self._length] = each
        self.keys, self.values = (array[: self._rows, :, : self._length] for array in self._arrays)
