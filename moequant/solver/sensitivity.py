"""What rounding each part of a model would cost in KL divergence, for every scheme that it might get.

A backward pass gives the gradient g at each module's output, and a plainly rounded twin of the module its error e.
The divergence is then half the mean of (g · e)². That is scaled by the share that error compensation will leave, and
by each scheme's error on a sample of the weights.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from moequant.algorithms.hessian import HessianAccumulator
from moequant.algorithms.ldl import factor
from moequant.algorithms.scale_search import fake_quantize
from moequant.calibration.backprop import Backprop
from moequant.calibration.gradients import output_widths, watch_gradients
from moequant.formats.targets import EXPERTS, HEAD, Part
from moequant.models.streamed import Layer
from moequant.planning.plan import Losses
from moequant.recipe import Stages
from moequant.schemes.scheme import Scheme

PROBED_TOKENS = 4  # times the hidden size: only a few numbers are wanted of each matrix
_SAMPLED_ELEMENTS = 1 << 17
_ELEMENTS_AT_ONCE = 1 << 18
_POSITIONS_AT_ONCE = 128
_DAMPING = 0.3  # other text than the calibration's gains about as much as a Hessian damped like this predicts


def measure_losses(backprop: Backprop, schemes: Mapping[Part, Sequence[Scheme]], stages: Stages) -> Losses:
    """`schemes` are those in question for each part. The first is the one that its twin is rounded to."""
    architecture, tokens = backprop.model.architecture, backprop.ids[:, 1:].numel()
    losses: Losses = {}

    def record(part: Part, weights: Sequence[Tensor], total: Tensor, share: float) -> None:
        backprop.ranks.sum_(total)
        samples = [_sample(weight) for weight in weights]
        probed = sum(_error(rows, _rounded(rows, schemes[part][0])) for rows in samples) + 1e-30
        for scheme in schemes[part]:
            clip_ratios = scheme.clip_ratios(has_data=True)
            error = sum(_error(rows, fake_quantize(rows[None], scheme, clip_ratios)[0]) for rows in samples)
            losses.setdefault(part, {})[scheme] = total.item() / 2 / tokens * share * error / probed

    def visit(layer: Layer, run: Callable[[], None]) -> None:
        probes = {}
        for name, width in output_widths(architecture, layer.index, dense=True).items():
            part = Part(layer.index, EXPERTS if name == architecture.experts else name)
            if part in schemes:
                probes[part] = _Probe(layer, name, width, schemes[part][0])
        run()
        for part, probe in probes.items():
            backprop.ranks.sum_(*probe.inputs.sums, *probe.outputs.sums)
            by_inputs = _share_left(probe.inputs) if stages.gptq else 1.0
            by_outputs = _share_left(probe.outputs) if stages.gradients else 1.0
            # Of the experts, gate and up gain from the one side and down from the other.
            share = (by_inputs + by_outputs) / 2 if part.is_experts else by_inputs * by_outputs
            record(part, list(probe.weights.values()), probe.total, share)

    final = backprop.forward()
    if HEAD in schemes:
        head = backprop.model.stored.source_head().to(backprop.model.device, backprop.model.dtype)
        total, inputs = _head_loss(backprop, final, head, schemes[HEAD][0])
        record(HEAD, [head], total, _share_left(inputs) if stages.gptq else 1.0)
        del head
    backprop.backward(final, visit)
    return losses


class _Probe:
    """Watches one module while its layer is run forwards and backwards."""

    def __init__(self, layer: Layer, name: str, width: int, scheme: Scheme) -> None:
        module = layer.module.get_submodule(name)
        self.weights = {key: weight for key, weight in module.named_parameters() if weight.ndim > 1}
        self._rounded = {key: _rounded(weight, scheme) for key, weight in self.weights.items()}
        self.inputs = HessianAccumulator(1, next(iter(self.weights.values())).shape[-1], layer.device, precise=True)
        self.outputs, self.total = watch_gradients(layer, name, width), torch.zeros(1, device=layer.device)
        module.register_forward_hook(self._compare)

    def _compare(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        with torch.no_grad():
            self.inputs.add(0, inputs[0].flatten(0, -2))
            module._parameters.update(self._rounded)  # type: ignore[arg-type]
            error = module.forward(*inputs).sub_(output)  # `forward` runs no hook
            module._parameters.update(self.weights)

        def weigh(gradient: Tensor) -> None:
            self.total += (gradient.float() * error).sum(-1).square().nan_to_num(0, 0).sum()

        output.register_hook(weigh)


@torch.no_grad()
def _head_loss(backprop: Backprop, final: Tensor, head: Tensor, scheme: Scheme) -> tuple[Tensor, HessianAccumulator]:
    """The sum over tokens of the variance of the logits' error, which is twice the divergence; and the inputs."""
    change = _rounded(head, scheme).sub_(head)
    total, accumulator = (
        torch.zeros(1, device=head.device),
        HessianAccumulator(1, head.shape[1], head.device, precise=True),
    )
    for hidden in final[:, 1:].flatten(0, 1).split(_POSITIONS_AT_ONCE):
        inputs = backprop.model.head_inputs(hidden)
        accumulator.add(0, inputs)
        probabilities, errors = (inputs @ head.T).softmax(-1, dtype=torch.float32), (inputs @ change.T).float()
        total += (probabilities * (errors - (probabilities * errors).sum(-1, keepdim=True)).square()).sum()
    backprop.ranks.sum_(*accumulator.sums)
    return total, accumulator


def _rounded(weight: Tensor, scheme: Scheme) -> Tensor:
    """Plainly, with each group's peak on the last level."""
    rounded, columns = torch.empty_like(weight), weight.shape[-1]
    step = -(-_ELEMENTS_AT_ONCE * (1 if weight.is_cpu else 256) // columns)
    for rows, result in zip(*(each.view(1, -1, columns).split(step, 1) for each in (weight, rounded)), strict=True):
        result.copy_(fake_quantize(rows.float(), scheme, (1.0,)))
    return rounded


def _sample(weight: Tensor) -> Tensor:
    rows = weight.flatten(0, -2)
    return rows[:: -(-rows.numel() // _SAMPLED_ELEMENTS) | 1].float().contiguous()


def _error(rows: Tensor, rounded: Tensor) -> float:
    return ((rounded - rows).square().sum() / rows.square().sum().clamp(min=1e-30)).item()


def _share_left(accumulator: HessianAccumulator) -> float:
    """Of an error in these channels, once the later ones have made up for the earlier."""
    matrices = accumulator.mean()
    energy = matrices.diagonal(dim1=1, dim2=2)
    pivots = factor(matrices, energy.argsort(dim=1, descending=True, stable=True), _DAMPING).pivots
    left = pivots.mean() - _DAMPING * energy.mean()  # the damping stands for no real input
    return (left / energy.mean()).nan_to_num(1, 1).clamp(0, 1).item()
