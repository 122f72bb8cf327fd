"""Log-likelihoods of many continuations, with what their contexts share computed once.

Every few-shot question of a subject opens with the same examples, which are most of its tokens.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from moequant.system.devices import batch_tokens

Tokens = tuple[int, ...]
_CACHED_TOKENS = 16384  # bounds the keys and values of a batch, each row of which holds a copy of the prefix


@torch.no_grad()
def score_continuations(
    model: Any, pairs: Sequence[tuple[list[int], list[int]]], max_length: int, softmax_dtype: torch.dtype | None = None
) -> Iterator[tuple[int, tuple[float, bool]]]:
    """In any order, each (context, continuation)'s index, its log-probability, and whether it is the greedy one."""
    # Choices of one token all have the same input, and so share a row.
    linears: dict[Tokens, list[int]] = defaultdict(list)
    for number, (context, continuation) in enumerate(pairs):
        if not context or not 0 < len(continuation) <= max_length:
            raise ValueError(f"a request needs a context, and a continuation of 1 to {max_length} tokens")
        linears[tuple((context + continuation)[-max_length - 1 : -1])].append(number)
    scored = {row: max(len(pairs[number][1]) for number in numbers) for row, numbers in linears.items()}

    for row, logits in _final_logits(model, scored):
        log_probabilities = logits.log_softmax(-1, dtype=softmax_dtype)  # [scored[row], V]
        for number in linears[row]:
            wanted = torch.tensor(pairs[number][1], device=logits.device)
            own = log_probabilities[-len(wanted) :]
            yield number, (own.gather(1, wanted[:, None]).sum().item(), bool((own.argmax(-1) == wanted).all()))


def _final_logits(model: Any, scored: dict[Tokens, int]) -> Iterator[tuple[Tokens, Tensor]]:
    """Each row, with the logits of its last `scored[row]` positions."""
    most_tokens = 2 * batch_tokens(model.device)
    call_cost = most_tokens // 32  # in tokens: every call reads all the experts, however little it is given
    limit = rotary_limit(model.config)
    for row in scored:
        if len(row) > limit:
            yield row, _run(model, [row], [scored[row]], None)[0]

    rows = sorted((row for row in scored if len(row) <= limit), key=lambda row: row[: -scored[row]])
    unscored = [row[: -scored[row]] for row in rows]
    common = [_common_length(*neighbours) for neighbours in pairwise(unscored)]
    groups: dict[Tokens, list[Tokens]] = defaultdict(list)
    for span, length in _choose_prefixes(common, range(len(rows)), 2 * call_cost)[1]:
        for index in span:
            groups[rows[index][:length]].append(rows[index])

    for prefix, members in groups.items():
        cache = None
        if prefix:
            cache = DynamicCache(config=model.config)
            _run(model, [prefix], [1], cache)
        for batch in _batches(members, len(prefix), most_tokens, call_cost):
            copies = copy.deepcopy(cache)
            if copies is not None:
                # Unlike batch_repeat_interleave, this covers the states of linear attention too.
                copies.reorder_cache(torch.zeros(len(batch), dtype=torch.long))
            logits = _run(model, [row[len(prefix) :] for row in batch], [scored[row] for row in batch], copies)
            yield from zip(batch, logits, strict=True)


def rotary_limit(config: Any) -> float:
    """LongRoPE changes all its frequencies once a call reaches past this position, so longer rows must run alone."""
    rotary = getattr(config, "rope_parameters", None) or {}
    return rotary["original_max_position_embeddings"] if rotary.get("rope_type") == "longrope" else math.inf


def _common_length(first: Tokens, second: Tokens) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _choose_prefixes(common: list[int], span: range, prefix_cost: int) -> tuple[int, list[tuple[range, int]]]:
    """The tokens saved, and runs of sorted rows with the length each shares. Rows i and i + 1 share `common[i]`."""
    if len(span) < 2:
        return 0, [(span, 0)]
    length = min(common[span.start : span.stop - 1])
    cuts = [span.start, *(index + 1 for index in span[:-1] if common[index] == length), span.stop]
    parts = [_choose_prefixes(common, range(*ends), prefix_cost) for ends in pairwise(cuts)]
    together, apart = (len(span) - 1) * length - prefix_cost, sum(saved for saved, _ in parts)
    if together > apart:
        return together, [(span, length)]
    return apart, [run for _, runs in parts for run in runs]


def _batches(rows: list[Tokens], prefix: int, most_tokens: int, most_padding: int) -> Iterator[list[Tokens]]:
    """Rows of like length. A batch ends when it is full, or its padding would cost more than another call."""
    batch: list[Tokens] = []
    for row in sorted(rows, key=len, reverse=True):
        if batch:
            padded = (len(batch) + 1) * len(batch[0])
            padding = padded - sum(map(len, batch)) - len(row)
            if padded > _CACHED_TOKENS or padded - (len(batch) + 1) * prefix > most_tokens or padding > most_padding:
                yield batch
                batch = []
        batch.append(row)
    yield batch


def _run(model: Any, rows: list[Tokens], scored: list[int], cache: Any) -> Sequence[Tensor]:
    """For each row, logits [scored, V]. Padding goes on the right, where causal attention never looks."""
    width = max(map(len, rows))
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=model.device)
    ends = torch.tensor([len(row) for row in rows])[:, None]
    positions = torch.arange(width)
    wanted = ((positions < ends) & (positions >= ends - torch.tensor(scored)[:, None])).to(model.device)
    # `logits_to_keep` would pick the same positions in every row.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][wanted][None]):
        # The cache goes by position, since its name differs between releases of transformers.
        logits: Tensor = model(ids, None, None, cache, use_cache=cache is not None).logits[0]
    return logits.split(scored)
