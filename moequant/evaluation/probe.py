"""Running a checkpoint beside its source on a short text, one layer at a time.

A fault in one expert hardly shows in the logits. So each part is also given the source's own input and judged
alone, where rounding makes a small error and any mistake a large one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.calibration.documents import read_documents
from moequant.calibration.routed import expert_forward
from moequant.calibration.windows import BUNDLED_FILES, HELD_OUT, Windows
from moequant.checkpoint.reader import is_finite
from moequant.errors import MoequantError
from moequant.evaluation.fidelity import Fidelity, Trace, compare_traces
from moequant.models.stored import StoredModel
from moequant.models.streamed import Layer, StreamedModel
from moequant.progress import Progress

_ROWS, _LENGTH = 2, 256
_OPENING = 300  # characters
_LOCAL_LENGTH = 64  # of the first row, on which each part is judged alone
_EXPERT_TOKENS = 16
# Each limit lies between what 4-bit rounding gives and what a wrong tensor gives.
_UNQUANTIZED_ERROR = 0.05  # under 0.01, against about 1
_LAYER_ERROR = 0.6  # 0.1 to 0.3, against 1 or more
_EXPERT_LIKENESS = 0.85  # over 0.95, against 0.7 with gate and up exchanged and 0 for another expert
_KL = 1.0  # nats: 0.02 to 0.2, against 5 or more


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

    windows = _probe_text(source, trust_remote_code)
    models = StreamedModel(source, device), StreamedModel(candidate, device)
    expected, actual = (Trace(model, model.embed(windows.ids), []) for model in models)
    to_candidate = _change_of_basis(expected.hidden, actual.hidden, rotation_seed)
    require(_error(actual.hidden, to_candidate(expected.hidden)) < _UNQUANTIZED_ERROR, "its embedding is wrong")
    for name, weight in candidate.outer().items():
        require(is_finite(weight), f"{name} is not finite")

    gain = getattr(source.architecture.config, "residual_multiplier", 1.0)  # Granite's, which is folded into down
    for index in progress.track(range(len(source.architecture.layers)), "Verifying"):
        weights = candidate.layer(index)
        for name, weight in weights.items():
            require(is_finite(weight), f"{name} of layer {index} is not finite")
        layers = expected.model.layer(index), actual.model.layer(index, weights)
        inputs = [_record_expert_inputs(*pair) for pair in zip(layers, (source, candidate), strict=True)]
        before = to_candidate(expected.hidden[:1, :_LOCAL_LENGTH])
        update = layers[1](before.to(actual.model.dtype)).cpu() - before
        layers[0].advance(expected.hidden)
        layers[1].advance(actual.hidden)
        if index in source.architecture.moe_layers:
            outputs = [_every_expert(*each) for each in zip(layers, (source, candidate), inputs, strict=True)]
            likeness = _likeness(outputs[1], to_candidate(outputs[0] * gain))
            require(
                likeness.min() > _EXPERT_LIKENESS, f"expert {likeness.argmin()} of layer {index} is unlike its source"
            )
        after = to_candidate(expected.hidden[:1, :_LOCAL_LENGTH])
        # A layer that adds almost nothing is judged against the rounding of the stream itself.
        error = _error(update, after - before, floor=0.02 * after.norm(dim=-1))
        require(error < _LAYER_ERROR, f"layer {index} is unlike its source (relative error {error:.2f})")
        del layers, weights

    final = expected.hidden[:1, :_LOCAL_LENGTH]
    logits = actual.model.logits(to_candidate(final).to(actual.model.dtype))
    require(_error(logits, expected.model.logits(final)) < _UNQUANTIZED_ERROR, "its final norm or head is wrong")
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


def _change_of_basis(expected: Tensor, actual: Tensor, seed: int | None) -> Callable[[Tensor], Tensor]:
    """From the source's residual stream to the candidate's, which may be scaled and rotated."""
    scale = actual.float().norm() / expected.float().norm()
    if seed is None:
        return lambda hidden: hidden.float() * scale
    rotation = Rotation(expected.shape[-1], seed)
    return lambda hidden: rotation(hidden.float()) * scale


def _error(actual: Tensor, expected: Tensor, floor: Tensor | float = 1e-20) -> Tensor:
    """The median over tokens, since a few of them choose other experts after any change at all."""
    return ((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=floor)).median()


def _likeness(actual: Tensor, expected: Tensor) -> Tensor:
    """[E]: the median over tokens of a cosine that also falls when the lengths differ. Two zeros are alike."""
    energy = actual.square().sum(-1) + expected.square().sum(-1)
    return (2 * (actual * expected).sum(-1) / energy).masked_fill(energy == 0, 1).median(-1).values


def _record_expert_inputs(layer: Layer, model: StoredModel) -> list[Tensor]:
    inputs: list[Tensor] = []
    if layer.index in model.architecture.moe_layers:
        experts = layer.module.get_submodule(model.architecture.experts)
        experts.register_forward_pre_hook(lambda _, given: inputs.append(given[0][1 : 1 + _EXPERT_TOKENS]))
    return inputs


def _every_expert(layer: Layer, model: StoredModel, inputs: list[Tensor]) -> Tensor:
    """[E, tokens, H]: the first tokens through each expert, whether it was chosen or not."""
    stacks = (layer.module.get_parameter(name) for name in (model.architecture.gate_up, model.architecture.down))
    return torch.stack([expert_forward(inputs[0], *expert)[1] for expert in zip(*stacks, strict=True)]).float().cpu()
