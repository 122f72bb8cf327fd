"""Running a checkpoint beside its source on a short text, with one layer of one of them in memory at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.calibration.documents import read_documents
from moequant.calibration.windows import BUNDLED_FILES, HELD_OUT, Windows
from moequant.checkpoint.manifest import MANIFEST
from moequant.checkpoint.reader import is_finite
from moequant.errors import MoequantError
from moequant.evaluation.fidelity import Fidelity, Trace, compare_traces
from moequant.evaluation.layer_check import UNQUANTIZED_ERROR, Answers, ChangeOfBasis, faults, relative_error
from moequant.models.architecture import Architecture
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.packing import PackedWeight
from moequant.progress import Progress

_ROWS, _LENGTH = 2, 256
_OPENING = 300  # characters
_LOCAL = slice(0, 1), slice(0, 64)  # the tokens on which each part is judged alone
_KL = 1.0  # nats; rounding gives up to 0.3, and a broken model 5 or more
_KL_OF_PRUNING = 6.0  # times the share of the experts that is dropped
_PACKED_HEAD_ERROR = 0.3


@dataclass(frozen=True)
class Changes:
    """What a manifest says was done beyond rounding. The weights must bear it out."""

    rotation: Rotation | None
    dropped: int
    kept: dict[int, list[int]]  # by layer, the source's numbers of the experts that a pruned model has

    @classmethod
    def of(cls, manifest: dict[str, Any], source: Architecture, folder: Path) -> "Changes":
        seed, order = manifest.get("rotation_seed"), manifest.get("rotation_order")
        dropped, experts = manifest.get("pruned_experts", 0), set(range(source.num_experts))
        listed = {
            layer["index"]: layer["pruning"]["kept"] for layer in manifest.get("layers", ()) if "pruning" in layer
        }
        kept = {index: listed.get(index, []) for index in source.moe_layers if dropped}
        fault = None
        if any(not 0 < len(each) == len(experts & {*each}) == len(experts) - dropped for each in kept.values()):
            fault = "the kept experts do not add up"
        if order is not None and sorted(order) != list(range(source.hidden_size)):
            fault = "rotation_order is no order of the channels"
        if fault:
            raise MoequantError(f"{folder / MANIFEST} is damaged, or is of another source: {fault}")
        return cls(None if seed is None else Rotation(source.hidden_size, seed, order), dropped, kept)


@torch.no_grad()
def run_probe(
    source: StoredModel,
    candidate: StoredModel,
    changes: Changes,
    device: torch.device,
    trust_remote_code: bool,
    progress: Progress,
) -> Fidelity:
    def require(holds: Tensor | bool, fault: str) -> None:
        if not holds:  # a comparison with NaN is false, so NaN fails too
            raise MoequantError(f"{candidate.checkpoint.name} is broken: {fault}")

    head_error = UNQUANTIZED_ERROR
    for name, weight in candidate.outer().items():
        require(is_finite(weight), f"{name} is not finite")
        head_error = _PACKED_HEAD_ERROR if isinstance(weight, PackedWeight) else head_error
    windows = _probe_text(source, trust_remote_code)
    models = StreamedModel(source, device), StreamedModel(candidate, device)
    expected, actual = (Trace(model, model.embed(windows.ids), []) for model in models)
    to_candidate = ChangeOfBasis(
        scale=(actual.hidden.float().norm() / expected.hidden.float().norm()).item(),
        rotation=changes.rotation,
    )
    require(
        relative_error(actual.hidden, to_candidate(expected.hidden)) < UNQUANTIZED_ERROR,
        "its embedding is wrong" + f", or is rotated and no {MANIFEST} says how" * (not changes.rotation),
    )

    gain = getattr(source.architecture.config, "residual_multiplier", 1.0)  # Granite's, which is folded in
    for index in progress.track(range(len(source.architecture.layers)), "Verifying"):
        row = to_candidate(expected.hidden[_LOCAL]).to(actual.model.dtype)
        layer = expected.model.layer(index)
        wanted = Answers.of(layer, source.architecture, expected.hidden[_LOCAL])
        wanted = wanted.of_experts(changes.kept[index]) if index in changes.kept else wanted
        layer.advance(expected.hidden)
        del layer

        weights = candidate.layer(index)
        for name, weight in weights.items():
            require(is_finite(weight), f"{name} of layer {index} is not finite")
        stacks = [weights.get(name) for name in (candidate.architecture.gate_up, candidate.architecture.down)]
        is_expanded = candidate.checkpoint.is_quantized and any(isinstance(each, Tensor) for each in stacks)
        require(not is_expanded, f"the experts of layer {index} are not all packed alike")
        is_quantized = any(isinstance(weight, PackedWeight) and "attn" in name for name, weight in weights.items())
        layer = actual.model.layer(index, weights)
        answers = Answers.of(layer, candidate.architecture, row)
        layer.advance(actual.hidden)
        del layer, weights
        norms = row[0].float().norm(dim=-1)
        for part in faults(wanted, answers, norms, to_candidate, gain, is_quantized, bool(changes.dropped)):
            require(False, f"{part} layer {index} is unlike its source")

    final = expected.hidden[_LOCAL]
    logits = actual.model.logits(to_candidate(final).to(actual.model.dtype))
    require(relative_error(logits, expected.model.logits(final)) < head_error, "its final norm or head is wrong")
    fidelity = compare_traces(expected, [actual], [windows])[0][windows.source]
    limit = _KL + _KL_OF_PRUNING * changes.dropped / source.architecture.num_experts
    require(fidelity.kl < limit, f"it does not answer like its source (KL {fidelity.kl:.2f})")
    return fidelity


def _probe_text(source: StoredModel, trust_remote_code: bool) -> Windows:
    """The openings of held-out documents. Chat templates are left out: models predict their boilerplate erratically."""
    config = source.architecture.config
    shape = _ROWS, min(_LENGTH, source.architecture.context)
    if not source.checkpoint.has_tokenizer:
        return Windows("random", torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0)))
    documents = read_documents(str(BUNDLED_FILES[HELD_OUT]))
    texts = (each.messages[-1]["content"] if each.messages else str(each.text) for each in documents)
    ids = source.checkpoint.tokenizer(trust_remote_code)("\n\n".join(text[:_OPENING] for text in texts), verbose=False)
    return Windows(HELD_OUT, torch.tensor(ids["input_ids"][: shape[0] * shape[1]]).view(shape))
