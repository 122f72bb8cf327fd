"""Running an output with `moequant.load`'s own code, one layer in memory at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from moequant.errors import MoequantError, brief
from moequant.models.stored import StoredModel
from moequant.runtime.loader import load_on_demand
from moequant.verification.layer_check import UNQUANTIZED_ERROR, relative_error

_LAYER_ERROR = 0.3  # of what a layer adds to the stream
_SMALLEST_UPDATE = 0.05  # of the stream; a smaller one is lost in the stream's own rounding to 16 bits
_DECODED_MOE_LAYERS = 4  # families repeat their kinds of attention within so many, and each layer costs a second read


@dataclass(frozen=True)
class Transcript:
    """What the output's weights, dequantized and run by transformers' code, made of one short row."""

    ids: Tensor  # [1, length]
    embedded: Tensor  # [1, length, H]
    inputs: Sequence[Tensor]  # [1, length, H], of each layer and then of the final norm
    updates: Sequence[Tensor]  # [length, H]: what each layer added to its input
    logits: Tensor  # [1, length, vocabulary]


def check_loading(candidate: StoredModel, transcript: Transcript, device: torch.device) -> None:
    """Read the row as a prompt, with each layer given the transcript's input, and then decode one token."""
    try:
        _run(candidate, transcript, device)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # most of it is transformers' code, which may fail in any way
        reason = error if isinstance(error, MoequantError) else brief(error)
        raise MoequantError(f"moequant.load cannot run {candidate.checkpoint.name}: {reason}") from error


def _run(candidate: StoredModel, transcript: Transcript, device: torch.device) -> None:
    def require(error: Tensor, limit: float, part: str) -> None:
        if not error < limit:
            raise MoequantError(f"{part} does not give what its weights do")

    def read_prompt(index: int, forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kw: Any) -> Tensor:
        if index == 0:
            require(relative_error(hidden_states.cpu(), transcript.embedded), UNQUANTIZED_ERROR, "the embedding")
        row = transcript.inputs[index].to(hidden_states, copy=True)
        before = row[0].to("cpu", torch.float32, copy=True)
        update, floor = forward(row, *args, **kw)[0].float().cpu() - before, _SMALLEST_UPDATE * before.norm(dim=-1)
        require(relative_error(update, transcript.updates[index], floor), _LAYER_ERROR, f"layer {index}")
        return transcript.inputs[index + 1].to(hidden_states)

    model, ids = load_on_demand(candidate, device), transcript.ids.to(device)
    layers = [(layer, layer.forward) for layer in model.model.layers]
    for index, (layer, forward) in enumerate(layers):
        layer.forward = partial(read_prompt, index, forward)
    prompt = model(ids, use_cache=True)
    require(relative_error(prompt.logits.cpu(), transcript.logits), UNQUANTIZED_ERROR, "the head")

    depth = candidate.architecture.moe_layers[0] + _DECODED_MOE_LAYERS
    for index, (layer, forward) in enumerate(layers):
        layer.forward = forward if index < depth else lambda hidden_states, *_, **__: hidden_states
    cache = next(each for each in prompt.values() if isinstance(each, Cache))  # its name depends on the release
    if not model(ids[:, -1:], None, None, cache).logits.isfinite().all():
        raise MoequantError("a decoding step gives NaN or infinity")
