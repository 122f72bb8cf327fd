"""Judging the parts of one layer alone, each on the source's own input.

A fault in one expert hardly shows in the logits. In the expert's own output, rounding makes a small error and any
mistake a large one. Each limit below lies between the two.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.models.architecture import Architecture
from moequant.models.streamed import Layer
from moequant.models.wiring import ExpertMLP

UNQUANTIZED_ERROR = 0.05  # relative, of a part that was only folded
_ATTENTION_ERROR = {False: 0.2, True: 0.9}  # by whether it is quantized; plain rounding of Granite's reaches 0.63
_LAYER_ERROR = 0.7
_EXPERT_LIKENESS = 0.85  # gate and up exchanged give 0.7, and another expert 0
_WEIGHT_LIKENESS = 0.9  # rounding gives 0.99, or 0.92 beside the worst outlier
_EXPERTS_GAIN = 0.2  # how far the typical expert's output may be scaled
_REFITTED_GAIN = 0.6  # how far any may be, to make up for pruned ones
_REFITTED_LIKENESS = 0.75
_DIRECTION = 0.5  # a cosine; rounding leaves over 0.9, and a matrix that is lost or misplaced 0
_NEGLIGIBLE = 1e-3  # of the median expert's output
_EXPERT_TOKENS, _SAMPLED_ROWS = 16, 4
# Parts that the loose limits on attention and on a pruned layer would let pass. No fold changes their outputs.
_SHARED_EXPERT = "shared expert"
_SINGLED_OUT = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.q_b_proj"), "query projection"),
    "self_attn.k_proj": "key projection",
    **dict.fromkeys(("{block}.shared_expert", "{block}.shared_experts"), _SHARED_EXPERT),
}


@dataclass(frozen=True)
class ChangeOfBasis:
    """From the source's residual stream to the candidate's."""

    scale: float
    rotation: Rotation | None

    def __call__(self, hidden: Tensor) -> Tensor:
        return (self.rotation(hidden.float()) if self.rotation else hidden.float()) * self.scale


@dataclass
class Answers:
    """What one model's layer made of a short row. It is all small, so the layer itself can be dropped."""

    update: Tensor | None  # [length, H]: what the layer added to the stream
    attention: Tensor | None = None  # [length, H]
    router: Tensor | None = None  # [E, tokens]: its logits, and what it adds to them
    experts: Tensor | None = None  # [E, tokens, H]: of every expert, whether it was chosen or not
    weights: tuple[Tensor, ...] = ()  # [E, n] each: a few rows of gate, up and down
    parts: dict[str, tuple[Tensor, list[Tensor]]] = field(default_factory=dict)  # outputs [length, N], and a few rows

    @classmethod
    def of(cls, layer: Layer, architecture: Architecture, row: Tensor) -> "Answers":
        """row is [1, length, H]."""
        modules, spec = dict(layer.module.named_modules()), architecture.specs[layer.index]
        attended: list[Any] = []
        parts: dict[str, tuple[Tensor, list[Tensor]]] = {}

        def record(part: str, module: torch.nn.Module, _inputs: Any, output: Tensor) -> None:
            rows = [_first_rows(each) for each in module.parameters() if each.ndim == 2]
            parts[part] = output.flatten(0, -2).float().cpu(), rows

        with ExitStack() as stack:
            for name, part in _SINGLED_OUT.items() if spec.sites else ():
                if (module := modules.get(name.format(block=architecture.block))) is not None:
                    stack.enter_context(module.register_forward_hook(partial(record, part)))
            for name in modules.keys() & {"self_attn", "linear_attn"} if spec.sites else ():
                stack.enter_context(modules[name].register_forward_hook(lambda _, __, out: attended.append(out)))
            answers = cls((layer(row).cpu().float() - row.float())[0], parts=parts)
        for output in attended:
            answers.attention = (output[0] if isinstance(output, tuple) else output)[0].float().cpu()
        if spec.experts:
            # Attention is skipped, so that its error is not laid to the experts. The norm is not, as it holds a fold.
            inputs = row[0].to(layer.device)
            inputs = modules[spec.mlp_norm](inputs) if spec.mlp_norm else torch.rms_norm(inputs, inputs.shape[1:])
            answers.router = _router_logits(modules[architecture.router], inputs.float()).cpu()
            stacks = (layer.module.get_parameter(name) for name in (architecture.gate_up, architecture.down))
            answers._ask_experts(spec.experts, inputs[1 : 1 + _EXPERT_TOKENS], *stacks)
        return answers

    def of_experts(self, kept: list[int]) -> "Answers":
        """What a layer with only those experts must still match. Its tokens go elsewhere, so its update need not."""
        assert self.router is not None and self.experts is not None
        weights = tuple(each[kept] for each in self.weights)
        return replace(self, update=None, router=self.router[kept], experts=self.experts[kept], weights=weights)

    def _ask_experts(self, experts: ExpertMLP, inputs: Tensor, gate_up: Tensor, down: Tensor) -> None:
        x = inputs.to(torch.float32 if down.dtype == torch.float16 else down.dtype)  # an unchosen expert may overflow
        outputs = [experts.neurons(x, gate_up[e].to(x.dtype)) @ down[e].to(x.dtype).T for e in range(experts.count)]
        self.experts = torch.stack(outputs).float().cpu()
        self.weights = tuple(map(_first_rows, (*(gate_up[:, rows] for rows in experts.rows), down)))


def _first_rows(weight: Tensor) -> Tensor:
    """[..., n], of weight [..., N, K]. Always a copy: a view would keep the whole layer in memory."""
    return weight[..., :_SAMPLED_ROWS, :].flatten(-2).to("cpu", torch.float32, copy=True)


def faults(
    expected: Answers,
    actual: Answers,
    stream_norms: Tensor,
    to_candidate: ChangeOfBasis,
    gain: float,
    attention_is_quantized: bool,
    makes_up_for_pruning: bool,
) -> Iterator[str]:
    """The parts that are unlike the source's, as "expert 3 of". `gain` is what the source multiplies them by.

    Every comparison is written so that NaN fails it.
    """
    floor = 0.02 * stream_norms  # a part that adds almost nothing is judged against the rounding of the stream
    if expected.attention is not None and actual.attention is not None:
        error = relative_error(actual.attention, to_candidate(expected.attention * gain), floor)
        if not error < _ATTENTION_ERROR[attention_is_quantized or makes_up_for_pruning]:
            yield "the attention of"
    for part in (part for part in expected.parts if part in actual.parts):
        (outputs, rows), (wanted, source_rows) = actual.parts[part], expected.parts[part]
        wanted = to_candidate(wanted) if part == _SHARED_EXPERT else wanted
        is_rounded_rightly = all(_cosine(*pair) > _WEIGHT_LIKENESS for pair in zip(rows, source_rows, strict=True))
        if not (_cosine(outputs, wanted).median() > _DIRECTION or is_rounded_rightly):
            yield f"the {part} of"
    if expected.router is not None and actual.router is not None:
        errors = (actual.router - expected.router).norm(dim=1)
        if not errors.max() <= UNQUANTIZED_ERROR * expected.router.norm(dim=1).max():
            yield "the router of"
    if expected.experts is not None and actual.experts is not None:
        wanted = to_candidate(expected.experts * gain)
        if makes_up_for_pruning:
            own_gains = _gains(actual.experts, wanted).nanmedian(-1).values.nan_to_num(1)
            wanted *= own_gains.clamp(1 - _REFITTED_GAIN, 1 + _REFITTED_GAIN)[:, None, None]
        least = _REFITTED_LIKENESS if makes_up_for_pruning else _EXPERT_LIKENESS
        alike = _likeness(actual.experts, wanted).median(-1).values > least
        # An outlier channel can ruin the output of weights that are nonetheless rounded rightly.
        *gate_up, down = expected.weights
        pairs = zip(actual.weights, (*gate_up, down * (to_candidate.scale * gain)), strict=True)
        alike |= torch.stack([_likeness(*pair) for pair in pairs]).amin(0) > _WEIGHT_LIKENESS
        sizes = torch.maximum(*(each.norm(dim=-1).median(-1).values for each in (actual.experts, wanted)))
        alike |= sizes < _NEGLIGIBLE * sizes.median()
        yield from (f"expert {expert} of" for expert in (~alike).nonzero()[:, 0].tolist())
        if (_gains(actual.experts, wanted).nanmedian() - 1).abs() > _EXPERTS_GAIN:
            yield "the size of the experts' outputs in"
    if expected.update is not None and actual.update is not None:
        error = relative_error(actual.update, to_candidate(expected.update), floor)
        if not error < _LAYER_ERROR:
            yield "the output of"


def relative_error(actual: Tensor, expected: Tensor, floor: Tensor | float = 1e-20) -> Tensor:
    """The median over tokens, since a few of them choose other experts after any change at all."""
    return ((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=floor)).median()


def _gains(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual * expected).sum(-1) / expected.square().sum(-1)


def _likeness(actual: Tensor, expected: Tensor) -> Tensor:
    """Along the last axis, a cosine that also falls when the lengths differ. Two zeros are alike."""
    energy = actual.square().sum(-1) + expected.square().sum(-1)
    return (2 * (actual * expected).sum(-1) / energy).masked_fill(energy == 0, 1)


def _cosine(actual: Tensor, expected: Tensor) -> Tensor:
    """Along the last axis. Two zeros are alike."""
    return _likeness(*(torch.nn.functional.normalize(each, dim=-1) for each in (actual, expected))).nan_to_num(0)


def _router_logits(router: torch.nn.Module, inputs: Tensor) -> Tensor:
    """[E, tokens]. Biases of any kind are added, which is enough to show one that is wrong."""
    parts = [
        each @ inputs.T if each.shape[-1] == inputs.shape[1] and each.ndim == 2 else each.reshape(-1, 1)
        for each in router.state_dict().values()
    ]
    return torch.stack(torch.broadcast_tensors(*parts)).sum(0)
