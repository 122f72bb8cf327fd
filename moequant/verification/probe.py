"""Running a checkpoint beside its source on a short text, with one layer of one of them in memory at a time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from moequant.checkpoint.manifest import MANIFEST
from moequant.checkpoint.reader import is_finite
from moequant.data.documents import read_documents
from moequant.data.windows import BUNDLED_FILES, HELD_OUT, Windows
from moequant.errors import MoequantError
from moequant.evaluation.fidelity import Fidelity, Trace, compare_traces
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.progress import Progress
from moequant.schemes.packing import PackedWeight
from moequant.verification.changes import Changes
from moequant.verification.copy_check import Expectations, checksum, non_layer_faults
from moequant.verification.layer_check import UNQUANTIZED_ERROR, Answers, ChangeOfBasis, faults, relative_error
from moequant.verification.load_check import Transcript, check_loading

_ROWS, _LENGTH = 2, 256
_OPENING = 300  # characters
_LOCAL = slice(0, 1), slice(0, 64)  # the tokens on which each part is judged alone
_KL = 1.0  # nats; rounding gives up to 0.3, and a broken model 5 or more
_KL_OF_PRUNING = 6.0  # times the share of the experts that is dropped
_PACKED_HEAD_ERROR = 0.3


@torch.no_grad()
def run_probe(
    source: StoredModel,
    candidate: StoredModel,
    changes: Changes,
    recorded: Sequence[str] | None,
    device: torch.device,
    trust_remote_code: bool,
    progress: Progress,
) -> tuple[Fidelity, list[str]]:
    """Also returns the source's checksums: of each layer, and then of the rest. They must be those `recorded`."""
    checksums: list[str] = []

    def require(holds: Tensor | bool, fault: str) -> None:
        if not holds:  # a comparison with NaN is false, so NaN fails too
            raise MoequantError(f"{candidate.checkpoint.name} is broken: {fault}")

    def require_same_source(part: str, unlike: Iterable[str]) -> None:
        for name in unlike:
            raise MoequantError(
                f"{candidate.checkpoint.name} is damaged, or was not made from {source.checkpoint.name}: in {part}, "
                f"{name} differs"
            )
        if recorded is not None and checksums != list(recorded[: len(checksums)]):
            raise MoequantError(
                f"{candidate.checkpoint.name} was not made from {source.checkpoint.name}: in {part}, that model's "
                f"weights are not those that {MANIFEST} records"
            )

    head_error = UNQUANTIZED_ERROR
    for name, weight in candidate.non_layer().items():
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
    expectations = Expectations(source, changes, candidate.checkpoint.is_quantized, device)
    embedded, inputs, updates = actual.hidden[_LOCAL].clone(), [], []
    for index in progress.track(range(len(source.architecture.layers)), "Verifying"):
        row = to_candidate(expected.hidden[_LOCAL]).to(actual.model.dtype)
        weights = source.layer(index, device)
        checksums.append(checksum(weights))
        layer = expected.model.layer(index, weights)
        wanted = Answers.of(layer, source.architecture, expected.hidden[_LOCAL])
        wanted = wanted.of_experts(changes.kept[index]) if index in changes.kept else wanted
        layer.advance(expected.hidden)
        plain = expectations.layer(index, weights)
        del layer, weights

        weights = candidate.layer(index, device)
        for name, weight in weights.items():
            require(is_finite(weight), f"{name} of layer {index} is not finite")
        stacks = [weights.get(name) for name in (candidate.architecture.gate_up, candidate.architecture.down)]
        is_dequantized = candidate.checkpoint.is_quantized and any(isinstance(each, Tensor) for each in stacks)
        require(not is_dequantized, f"the experts of layer {index} are not all packed alike")
        is_quantized = any(isinstance(weight, PackedWeight) and "attn" in name for name, weight in weights.items())
        layer = actual.model.layer(index, weights)
        answers = Answers.of(layer, candidate.architecture, row)
        layer.advance(actual.hidden)
        unlike = list(plain.faults(weights))
        del layer, weights, plain
        norms = row[0].float().norm(dim=-1)
        for part in faults(wanted, answers, norms, to_candidate, gain, is_quantized, bool(changes.dropped)):
            require(False, f"{part} layer {index} is unlike its source")
        require_same_source(f"layer {index}", unlike)
        assert answers.update is not None
        inputs.append(row)
        updates.append(answers.update)

    final = expected.hidden[_LOCAL]
    inputs.append(to_candidate(final).to(actual.model.dtype))
    logits = actual.model.logits(inputs[-1]).cpu()
    require(relative_error(logits, expected.model.logits(final).cpu()) < head_error, "its final norm or head is wrong")
    fidelity = compare_traces(expected, [actual], [windows])[0][windows.source]
    limit = _KL + _KL_OF_PRUNING * changes.dropped / source.architecture.num_experts
    require(fidelity.kl < limit, f"it does not answer like its source (KL {fidelity.kl:.2f})")
    for model in models:
        model.release_non_layer()

    checksums.append(checksum(source.non_layer()))
    require_same_source("what lies outside the layers", non_layer_faults(source, candidate, changes, device))
    check_loading(candidate, Transcript(windows.ids[_LOCAL], embedded, inputs, updates, logits), device)
    return fidelity, checksums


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
