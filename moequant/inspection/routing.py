"""Routing health, from running some tokens through the model one layer at a time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moequant.calibration.statistics import Observer
from moequant.data.windows import Windows
from moequant.inspection.placement import balanced, imbalance, in_order
from moequant.models.architecture import Architecture
from moequant.models.stored import StoredModel
from moequant.models.streamed import Layer, StreamedModel
from moequant.progress import Progress


@torch.no_grad()
def measure_routing(
    model: StoredModel,
    data: Sequence[Windows],
    capacity_factor: float,
    gpus: int,
    device: torch.device,
    progress: Progress,
) -> dict[str, Any]:
    architecture, streamed = model.architecture, StreamedModel(model, device)
    allocate = partial(torch.empty, dtype=streamed.dtype)
    observer = Observer(architecture, allocate, weigh_tokens=False, precise=False, neuron_hessians=False)
    ids = torch.cat([windows.ids for windows in data])
    hidden, layers = streamed.embed(ids), []
    for index in progress.track(range(architecture.moe_layers[-1] + 1), "Routing"):
        layer = streamed.layer(index)
        scores = RouterScores(architecture, layer) if index in architecture.moe_layers else None
        experts = observer.observe(layer, hidden, ()).experts
        if scores and experts:
            counts = experts.routed.counts.cpu()
            choices = experts.routed.ids.cpu().view(*ids.shape, -1)
            figures = load_figures(counts, capacity_factor) | scores.figures(counts)
            figures |= {"peaks": experts.peaks.amax(1).tolist(), "super": experts.super_experts}
            layers.append({"index": index} | figures | _parallel_figures(choices, len(counts), gpus))
        del layer, scores, experts  # before the next layer is read
    return {
        "tokens": ids.numel(),
        "data": [{"source": windows.source, "tokens": windows.ids.numel()} for windows in data],
        "capacity_factor": capacity_factor,
        "gpus": gpus,
        "layers": layers,
    }


def load_figures(counts: Tensor, capacity_factor: float) -> dict[str, Any]:
    """From the tokens of each expert, counts [E]."""
    load = counts.double()
    mean = load.mean().item()
    entropy = torch.special.entr(load / load.sum()).sum().item()
    return {
        "tokens": counts.tolist(),
        "load_variance": (load / mean).var(correction=0).item(),
        "hottest": int(counts.argmax()),
        "hottest_to_mean": load.max().item() / mean,
        "entropy": entropy / math.log(len(counts)) if len(counts) > 1 else 1.0,
        "dead": (counts == 0).nonzero()[:, 0].tolist(),
        "overflow": ((load - math.ceil(capacity_factor * mean)).clamp(min=0).sum() / load.sum()).item(),
    }


class RouterScores:
    """Sums over the tokens that pass a layer's router. Routers differ in what they return, so the logits are redone."""

    def __init__(self, architecture: Architecture, layer: Layer) -> None:
        router = layer.module.get_submodule(architecture.router)
        shape = architecture.num_experts, architecture.hidden_size
        self._weight = next(weight for weight in router.parameters() if weight.shape == shape)
        self._bias = getattr(router, "bias", None)
        self._is_sigmoid = hasattr(router, "e_score_correction_bias") or architecture.family.scales_expert_input
        self._probabilities = torch.zeros(architecture.num_experts, dtype=torch.float64)
        self._entropy = self._z = 0.0
        self._tokens = 0
        layer.record_inputs(architecture.router, self._record)

    def figures(self, counts: Tensor) -> dict[str, float]:
        shares, probabilities = counts / counts.sum(), self._probabilities / self._tokens
        return {
            "token_entropy": self._entropy / self._tokens,
            "balance_loss": len(counts) * (shares * probabilities).sum().item(),
            "z_loss": self._z / self._tokens,
        }

    def _record(self, rows: Tensor) -> None:
        logits = nn.functional.linear(rows, self._weight, self._bias)  # [T, E] fp32
        # The softmax of a log-sigmoid is the sigmoids divided by their sum.
        probabilities = (nn.functional.logsigmoid(logits) if self._is_sigmoid else logits).softmax(-1)
        self._probabilities += probabilities.sum(0).cpu()
        self._entropy += torch.special.entr(probabilities).sum().item()
        self._z += logits.logsumexp(-1).square().sum().item()
        self._tokens += len(logits)


def _parallel_figures(choices: Tensor, experts: int, gpus: int) -> dict[str, Any]:
    """choices is [rows, length, k]. A placement always suits its own tokens, so it is judged on others."""
    halves = (choices[0::2], choices[1::2]) if len(choices) > 1 else choices.chunk(2, dim=1)
    tokens, first, second = (part.flatten().bincount(minlength=experts).tolist() for part in (choices, *halves))
    default = in_order(experts, gpus)
    return {
        "imbalance": imbalance(tokens, default),
        "placement": balanced(tokens, gpus),
        "half_imbalance": {
            "default": imbalance(second, default),
            "placed": imbalance(second, balanced(first, gpus)),
        },
    }
