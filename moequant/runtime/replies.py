"""Answering one prompt."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import GenerationConfig, TextStreamer

from moequant.checkpoint.reader import Checkpoint
from moequant.data.chat import chat_ids, encodable
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.progress import SILENT, Progress
from moequant.runtime.generation_config import read_generation_config
from moequant.runtime.loader import load
from moequant.system.validation import Text, json_object, validate, whole_number

_Tokens = list[Annotated[int, *whole_number(-(1 << 31), (1 << 31) - 1)]]
# Where a reply ends and what it may not hold.
_HEEDED = json_object(
    stop_strings=list[Text] | None,
    suppress_tokens=_Tokens | None,
    begin_suppress_tokens=_Tokens | None,
    bad_words_ids=list[_Tokens] | None,
)


def reply(
    path: str | Path,
    prompt: str,
    write: Callable[[str], None],
    *,
    max_new_tokens: int,
    device: str | None = None,
    expert_cache: str | int | None = None,
    trust_remote_code: bool = False,
    progress: Progress = SILENT,
) -> None:
    """Write the greedy reply as it comes: to a user's turn if the model has a chat template, else the text's sequel."""
    if not prompt.strip():
        raise MoequantError("the prompt is empty")
    checkpoint = Checkpoint(path)
    architecture = Architecture(checkpoint.config, checkpoint.name)
    context = architecture.context
    tokenizer = checkpoint.tokenizer(trust_remote_code)
    if tokenizer.chat_template:
        ids = chat_ids(tokenizer, [{"role": "user", "content": prompt}], open_reply=True, real_date=True)
    else:
        ids = tokenizer(encodable(prompt))["input_ids"]
    if not ids or max(ids) >= architecture.config.vocab_size:
        fault = f"the token {max(ids)}, which is outside the model's vocabulary" if ids else "no tokens"
        raise MoequantError(f"the tokenizer of {path} turns the prompt into {fault}")
    if len(ids) >= context:
        raise MoequantError(f"the prompt has {len(ids):,} tokens, and {path} reads at most {context:,}")

    settings = _greedy(checkpoint, tokenizer, architecture.config.vocab_size)
    model = load(path, device, expert_cache=expert_cache, progress=progress)
    settings.disable_compile = model.generation_config.disable_compile  # which the expert cache sets
    model.generation_config = settings
    inputs, room = torch.tensor([ids], device=model.device), min(max_new_tokens, context - len(ids))
    sequence = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=room,
        tokenizer=tokenizer,  # for stop strings
        streamer=_Streamer(tokenizer, write),
    )[0]
    if len(sequence) - len(ids) == room and sequence[-1].item() not in (model.generation_config.eos_token_id or ()):
        limit = "the model's context" if len(sequence) == context else "--max-new-tokens"
        progress.note(f"The reply reached the limit of {limit} after {room:,} tokens.")
    if model.expert_cache:
        progress.note(f"{model.expert_cache}.")


def _greedy(checkpoint: Checkpoint, tokenizer: Any, vocabulary: int) -> Any:
    """Settings for a greedy reply. Most of a checkpoint's own would choose another way of decoding."""
    stored = read_generation_config(checkpoint)
    heeded = {key: getattr(stored, key) or None for key in _HEEDED.model_fields}
    if isinstance(heeded["stop_strings"], str):
        heeded["stop_strings"] = [heeded["stop_strings"]]
    try:
        validate(_HEEDED, heeded)
    except MoequantError as error:
        raise MoequantError(f"the generation settings of {checkpoint.name} are not valid: {error}") from error
    # transformers refuses to ban a word that the model cannot write.
    banned = [word for word in heeded["bad_words_ids"] or () if word and 0 <= min(word) <= max(word) < vocabulary]
    heeded["bad_words_ids"] = banned or None
    ends = stored.eos_token_id if isinstance(stored.eos_token_id, list) else [stored.eos_token_id]
    ends = [token for token in (*ends, tokenizer.eos_token_id) if isinstance(token, int) and token >= 0]
    return GenerationConfig(eos_token_id=ends or None, **heeded)


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text + "\n" if stream_end else text)
