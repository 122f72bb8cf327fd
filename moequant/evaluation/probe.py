"""Running a checkpoint beside its source on a short text, with one layer of one of them in memory at a time."""

import torch
from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.calibration.documents import read_documents
from moequant.calibration.windows import BUNDLED_FILES, HELD_OUT, Windows
from moequant.checkpoint.reader import is_finite
from moequant.errors import MoequantError
from moequant.evaluation.fidelity import Fidelity, Trace, compare_traces
from moequant.evaluation.layer_check import UNQUANTIZED_ERROR, Answers, ChangeOfBasis, faults, relative_error
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.packing import PackedWeight
from moequant.progress import Progress

_ROWS, _LENGTH = 2, 256
_OPENING = 300  # characters
_LOCAL = slice(0, 1), slice(0, 64)  # the tokens on which each part is judged alone
_KL = 1.0  # nats; rounding gives up to 0.3, and a broken model 5 or more


@torch.no_grad()
def run_probe(
    source: StoredModel,
    candidate: StoredModel,
    rotation_seed: int | None,
    device: torch.device,
    trust_remote_code: bool,
    progress: Progress,
) -> Fidelity:
    def require(holds: Tensor | bool, fault: str) -> None:
        if not holds:  # a comparison with NaN is false, so NaN fails too
            raise MoequantError(f"{candidate.checkpoint.name} is broken: {fault}")

    for name, weight in candidate.outer().items():
        require(is_finite(weight), f"{name} is not finite")
    windows = _probe_text(source, trust_remote_code)
    models = StreamedModel(source, device), StreamedModel(candidate, device)
    expected, actual = (Trace(model, model.embed(windows.ids), []) for model in models)
    to_candidate = ChangeOfBasis(
        scale=(actual.hidden.float().norm() / expected.hidden.float().norm()).item(),
        rotation=None if rotation_seed is None else Rotation(source.architecture.hidden_size, rotation_seed),
    )
    require(relative_error(actual.hidden, to_candidate(expected.hidden)) < UNQUANTIZED_ERROR, "its embedding is wrong")

    gain = getattr(source.architecture.config, "residual_multiplier", 1.0)  # Granite's, which is folded in
    for index in progress.track(range(len(source.architecture.layers)), "Verifying"):
        row = to_candidate(expected.hidden[_LOCAL]).to(actual.model.dtype)
        layer = expected.model.layer(index)
        wanted = Answers.of(layer, source.architecture, expected.hidden[_LOCAL])
        layer.advance(expected.hidden)
        del layer

        weights = candidate.layer(index)
        for name, weight in weights.items():
            require(is_finite(weight), f"{name} of layer {index} is not finite")
        is_quantized = any(isinstance(weight, PackedWeight) and "attn" in name for name, weight in weights.items())
        layer = actual.model.layer(index, weights)
        answers = Answers.of(layer, candidate.architecture, row)
        layer.advance(actual.hidden)
        del layer, weights
        for part in faults(wanted, answers, row[0].float().norm(dim=-1), to_candidate, gain, is_quantized):
            require(False, f"{part} layer {index} is unlike its source")

    final = expected.hidden[_LOCAL]
    logits = actual.model.logits(to_candidate(final).to(actual.model.dtype))
    require(relative_error(logits, expected.model.logits(final)) < UNQUANTIZED_ERROR, "its final norm or head is wrong")
    fidelity = compare_traces(expected, [actual], [windows])[0][windows.source]
    require(fidelity.kl < _KL, f"it does not answer like its source (KL {fidelity.kl:.2f})")
    return fidelity


def _probe_text(source: StoredModel, trust_remote_code: bool) -> Windows:
    """The openings of held-out documents. Chat templates are left out: models predict their boilerplate erratically."""
    config = source.architecture.config
    shape = _ROWS, min(_LENGTH, getattr(config, "max_position_embeddings", _LENGTH))
    if not source.checkpoint.has_tokenizer:
        return Windows("random", torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0)))
    documents = read_documents(str(BUNDLED_FILES[HELD_OUT]))
    texts = (each.messages[-1]["content"] if each.messages else str(each.text) for each in documents)
    ids = source.checkpoint.tokenizer(trust_remote_code)("\n\n".join(text[:_OPENING] for text in texts), verbose=False)
    return Windows(HELD_OUT, torch.tensor(ids["input_ids"][: shape[0] * shape[1]]).view(shape))
