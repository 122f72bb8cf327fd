"""What pruning cost on each kind of text. Experts specialise, so one figure would hide a wrecked language."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from moequant.data.windows import BUNDLED_FILES, HELD_OUT, Windows
from moequant.evaluation.fidelity import measure_fidelity
from moequant.models.stored import StoredModel
from moequant.progress import Progress
from moequant.system.json_lines import read_json_lines

_LENGTH = 256
_ROWS = 2  # of each bundled kind


def measure_damage(
    source: StoredModel,
    output: StoredModel,
    held_back: Sequence[Windows],
    device: torch.device,
    trust_remote_code: bool,
    progress: Progress,
) -> list[dict[str, object]]:
    """The divergence on the windows that were kept out of calibration, and on each kind of bundled held-out text."""
    length = min(_LENGTH, source.architecture.context, *(each.ids.shape[1] for each in held_back))
    data = [
        Windows(each.source, each.ids[:, : each.ids.shape[1] // length * length].reshape(-1, length))
        for each in held_back
    ]
    data += _bundled_kinds(source, length, trust_remote_code) if source.checkpoint.has_tokenizer else []
    numbered = [Windows(str(number), each.ids) for number, each in enumerate(data)]  # two sources may share a name
    results = measure_fidelity(source, [output], numbered, device, progress)[0].values() if data else ()
    return [
        {"source": each.source, "tokens": result.tokens, "kl": round(result.kl, 4)}
        for each, result in zip(data, results, strict=True)
    ]


def _bundled_kinds(source: StoredModel, length: int, trust_remote_code: bool) -> Iterator[Windows]:
    texts, tokenizer = defaultdict(list), source.checkpoint.tokenizer(trust_remote_code)
    for _, row in read_json_lines(BUNDLED_FILES[HELD_OUT]):
        texts[row["kind"]].append(row["messages"][-1]["content"] if "messages" in row else row["text"])
    for kind in sorted(texts, key=str.lower):
        ids = tokenizer("\n\n".join(texts[kind]), verbose=False)["input_ids"]
        if rows := min(_ROWS, len(ids) // length):
            yield Windows(f"bundled {kind}", torch.tensor(ids[: rows * length]).view(rows, length))
