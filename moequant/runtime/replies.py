"""Answering one prompt."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from moequant.calibration.chat import chat_ids
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.progress import SILENT, Progress
from moequant.runtime.loader import load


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
    context = Architecture(checkpoint.config, checkpoint.name).context
    tokenizer = checkpoint.tokenizer(trust_remote_code)
    if tokenizer.chat_template:
        ids = chat_ids(tokenizer, [{"role": "user", "content": prompt}], open_reply=True, real_date=True)
    else:
        ids = tokenizer(prompt)["input_ids"]
    if len(ids) >= context:
        raise MoequantError(f"the prompt has {len(ids):,} tokens, and {path} reads at most {context:,}")

    model = load(path, device, expert_cache=expert_cache, progress=progress)
    stops = model.generation_config.eos_token_id
    stops = [
        token
        for token in (*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id)
        if token is not None
    ]
    inputs = torch.tensor([ids], device=model.device)
    sequence = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(max_new_tokens, context - len(ids)),
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        repetition_penalty=1.0,
        eos_token_id=stops or None,
        streamer=_Streamer(tokenizer, write),
    )[0]
    if sequence[-1].item() not in stops:
        limit = "the model's context" if len(sequence) == context else "--max-new-tokens"
        progress.note(f"The reply reached the limit of {limit} after {len(sequence) - len(ids):,} tokens.")
    if model.expert_cache:
        progress.note(f"{model.expert_cache}.")


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text + "\n" if stream_end else text)
