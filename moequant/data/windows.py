"""From data sources to windows of token ids, all of one length."""

import hashlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moequant.data.chat import chat_ids, encodable, paragraph_ids
from moequant.data.documents import Document, read_documents
from moequant.data.sampling import self_written
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.source import ModelSource

BUNDLED, HELD_OUT, SELF = "bundled", "held-out", "self"
BUNDLED_FILES = {
    BUNDLED: Path(__file__).with_name("corpus.jsonl"),
    HELD_OUT: Path(__file__).with_name("held_out.jsonl"),
}
DEFAULT_SEQ_LEN = 512
_CHARACTERS_PER_TOKEN = 32  # a generous bound, so that a huge text is not tokenized beyond need


def window_length(architecture: Architecture, seq_len: int | None, least: int = 2) -> int:
    """`seq_len` is the option's value."""
    length = min(DEFAULT_SEQ_LEN, architecture.context) if seq_len is None else seq_len
    if length < least:
        raise MoequantError(f"--seq-len must be from {least} up, not {length}")
    if length > architecture.context:
        raise MoequantError(f"--seq-len {length} is longer than the model's context of {architecture.context}")
    return length


@dataclass(frozen=True)
class Windows:
    source: str
    ids: Tensor  # [rows, length]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.ids.numpy().astype("<i4").tobytes()).hexdigest()


class WindowReader:
    """Documents are joined in order and cut into consecutive windows. What is left over at the end is dropped."""

    def __init__(self, model: ModelSource, device: torch.device, trust_remote_code: bool = False) -> None:
        self._model, self._device, self._trust_remote_code = model, device, trust_remote_code
        self._has_warned = False

    @cached_property
    def tokenizer(self) -> Any:
        return self._model.checkpoint.tokenizer(self._trust_remote_code)

    def read(self, source: str, rows: int, length: int) -> Windows:
        """Up to `rows` windows from one source."""
        return self.mix([source], rows, length)[0]

    def mix(self, sources: Sequence[str], rows: int, length: int) -> list[Windows]:
        """Up to `rows` windows in all. The sources take turns, and one that runs out leaves its share to the rest."""
        if rows < len(sources):
            raise MoequantError(f"{rows} samples cannot cover {len(sources)} data sources; raise --samples")
        streams = [self._windows(source, rows, length) for source in sources]
        turns = itertools.chain.from_iterable(map(enumerate, itertools.zip_longest(*streams)))
        taken: list[list[list[int]]] = [[] for _ in sources]
        for index, window in itertools.islice((turn for turn in turns if turn[1]), rows):
            taken[index].append(window)
        return [Windows(source, torch.tensor(windows)) for source, windows in zip(sources, taken, strict=True)]

    def _windows(self, source: str, most_rows: int, length: int) -> Iterator[list[int]]:
        if source == SELF:
            documents = self_written(self._model, self.tokenizer, self._device, most_rows, length)
        else:
            documents = read_documents(str(BUNDLED_FILES.get(source, source)))
        window: list[int] = []
        total = 0
        for document in documents:
            ids = self._ids(document, most_rows * length, is_ours=source in BUNDLED_FILES)
            # A model that was trained with a start token expects it first in every window. Given ids stay as given.
            start = [] if document.input_ids else self._start
            position = 0
            while position < len(ids):
                if not window and position:
                    window += start
                piece = ids[position : position + length - len(window)]
                window += piece
                position += len(piece)
                if len(window) == length:
                    yield window
                    window = []
            total += len(ids)
        if total == 0:
            raise MoequantError(f"the data source {source} is empty")
        if total < length:
            raise MoequantError(f"{source} holds only {total} tokens, less than one sample of {length} (--seq-len)")

    @cached_property
    def _start(self) -> list[int]:
        bos = self.tokenizer.bos_token_id
        return [bos] if bos is not None and self.tokenizer("a")["input_ids"][:1] == [bos] else []

    def _ids(self, document: Document, most_tokens: int, is_ours: bool) -> list[int]:
        if document.input_ids:
            ids = document.input_ids
        elif document.messages:
            try:
                ids = chat_ids(self.tokenizer, document.messages)
            except MoequantError as error:
                if not is_ours:
                    raise MoequantError(f"{document.place}: {error}") from error
                # The user cannot mend our corpus, and the template may only want turns of another kind.
                if not self._has_warned:
                    warnings.warn(f"bundled conversations are read as plain text, since {error}", stacklevel=2)
                self._has_warned, ids = True, paragraph_ids(self.tokenizer, document.messages)
        else:
            text = encodable(f"{document.text}"[: most_tokens * _CHARACTERS_PER_TOKEN] + "\n\n")
            ids = self._start + self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        vocabulary = self._model.architecture.config.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            culprit = f"{document.place}: a token id"
            if not document.input_ids:
                culprit = f"the tokenizer's {self.tokenizer.convert_ids_to_tokens(max(ids))!r}, token {max(ids)},"
            raise MoequantError(f"{culprit} lies outside the model's vocabulary of {vocabulary}")
        return ids
