"""Letting a model write its own calibration text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from moequant.data.chat import chat_ids
from moequant.data.documents import Document
from moequant.data.prompts import prompts
from moequant.errors import MoequantError
from moequant.models.attention import use_cpu_attention
from moequant.models.source import ModelSource
from moequant.models.streamed import StreamedModel
from moequant.system.devices import free_memory
from moequant.system.sizes import format_size

_ROWS_AT_ONCE = 32
_TEMPERATURE = 0.9
_CANDIDATES = 50  # small models derail when they sample from the far tail


@dataclass
class Exchange:
    """One prompt and as much of its reply as fitted."""

    kind: str
    prompt: str
    prompt_ids: list[int]
    reply_ids: list[int] = field(default_factory=list)


def self_written(
    stored: ModelSource, tokenizer: Any, device: torch.device, rows: int, length: int
) -> Iterator[Document]:
    """Up to `rows` documents of `length` tokens, written as they are needed."""
    streamed = StreamedModel(stored, device)
    needed = stored.architecture.skeleton.num_parameters() * streamed.dtype.itemsize
    if needed > 0.8 * free_memory(device):
        raise MoequantError(
            f"--data self needs the whole model in memory ({format_size(needed)}), and {device} has "
            f"{format_size(free_memory(device))} free; use the bundled corpus or a file"
        )
    model, questions = streamed.whole(), prompts(seed=2)
    for first in range(0, rows, _ROWS_AT_ONCE):
        for row in write_rows(model, tokenizer, questions, min(_ROWS_AT_ONCE, rows - first), length, seed=first):
            ids = [token for exchange in row for token in exchange.prompt_ids + exchange.reply_ids]
            yield Document("self", input_ids=ids[:length])


@torch.inference_mode()
def write_rows(
    model: Any, tokenizer: Any, questions: Iterator[tuple[str, str]], rows: int, length: int, seed: int
) -> list[list[Exchange]]:
    """Fill `rows` rows of at least `length` tokens with exchanges.

    Rows advance together: each takes its next prompt token if it has one, and a sampled token otherwise. A row
    whose reply ends starts another prompt. So there is no padding and no row waits for the longest reply.
    """

    def next_exchange() -> Exchange:
        kind, prompt = next(questions)
        return Exchange(kind, prompt, chat_ids(tokenizer, [{"role": "user", "content": prompt}], open_reply=True))

    use_cpu_attention(model)
    generator = torch.Generator(model.device).manual_seed(seed)
    written = [[next_exchange()] for _ in range(rows)]
    shortest = min(len(row[0].prompt_ids) for row in written)
    step = [row[0].prompt_ids[:shortest] for row in written]
    waiting = [row[0].prompt_ids[shortest:] for row in written]
    # The argument was renamed within transformers 5; the position after `position_ids` has stayed.
    cache = DynamicCache(config=model.config)
    for _ in range(shortest, length):
        logits = model(torch.tensor(step, device=model.device), None, None, cache, logits_to_keep=1).logits[:, -1]
        best, tokens = logits.float().topk(min(_CANDIDATES, logits.shape[-1]))
        choice = torch.multinomial((best / _TEMPERATURE).softmax(-1), 1, generator=generator)
        step = []
        for row, queue, token in zip(written, waiting, tokens.gather(1, choice)[:, 0].tolist(), strict=True):
            if queue:
                step.append([queue.pop(0)])
                continue
            step.append([token])
            row[-1].reply_ids.append(token)
            if token == tokenizer.eos_token_id:
                row.append(next_exchange())
                queue.extend(row[-1].prompt_ids)
    return written
