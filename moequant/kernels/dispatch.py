"""Choose a backend by the weights' device, and trust it only once it has agreed with the reference there."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from moequant.kernels.reference import ReferenceExperts, ReferenceLinear
from moequant.kernels.routing import Routing, route
from moequant.packing import PackedWeight

# Relative error of a token's output. Rounding to bf16 gives about 0.005; a misplaced code or scale gives about 1.
TOLERANCE = 0.03

_verdicts: dict[Hashable, bool] = {}


def prepare_experts(gate_up: PackedWeight, down: PackedWeight) -> nn.Module:
    """A module from (hidden [T, H], ids [T, k], weights [T, k]) to [T, H], for gate_up [E, 2I, H], down [E, H, I]."""

    def check() -> None:
        backend = _backend(gate_up, "Experts")
        sample = gate_up[:2], down[:2]
        module, reference = backend(*sample), ReferenceExperts(*sample)
        experts = sample[0].shape[0]
        for tokens in getattr(backend, "probe_tokens", (1, 9)):
            ids = (torch.arange(tokens)[:, None] + torch.arange(experts)) % experts
            weights = torch.linspace(0.2, 0.8, ids.numel()).view_as(ids)
            inputs = _probe(tokens, gate_up), ids.to(down.words.device), weights.to(down.words.device)
            _compare(module(*inputs), reference(*inputs))

    trusted = _passes("experts", (_configuration(gate_up), _configuration(down)), check)
    return (_backend(gate_up, "Experts") if trusted else ReferenceExperts)(gate_up, down)


def prepare_linear(weight: PackedWeight, bias: Tensor | None = None) -> nn.Module:
    """A module from [..., K] to [..., N], for a weight [N, K] and a bias [N]."""

    def check() -> None:
        backend = _backend(weight, "Linear")
        module, reference = backend(weight, bias), ReferenceLinear(weight, bias)
        for tokens in getattr(backend, "probe_tokens", (1, 9)):
            _compare(module(_probe(tokens, weight)), reference(_probe(tokens, weight)))

    trusted = _passes("linear", (_configuration(weight), bias is None), check)
    return (_backend(weight, "Linear") if trusted else ReferenceLinear)(weight, bias)


def select_experts(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`routing.route`, by the fastest means on the logits' device."""
    return route(logits, routing, bias)


def moe_forward(
    hidden: Tensor,
    logits: Tensor,
    routing: Routing,
    experts: nn.Module,
    bias: Tensor | None = None,
    shared: Callable[[Tensor], Tensor] | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """A whole MoE layer's output [..., H], from hidden states [..., H] and router logits [..., E].

    `bias` [E] is the router's correction bias. `shared` is the shared experts' MLP, and the sigmoid of the logits
    `shared_gate` [..., 1] weighs its output.
    """
    tokens = hidden.reshape(-1, hidden.shape[-1])
    out = experts(tokens, *select_experts(logits.reshape(-1, logits.shape[-1]), routing, bias)).view_as(hidden)
    if shared is None:
        return out
    return out + (shared(hidden) if shared_gate is None else shared(hidden) * shared_gate.sigmoid().to(out.dtype))


def _backend(weight: PackedWeight, kind: str) -> Any:
    if weight.words.device.type == "cpu":
        from moequant.kernels import cpu

        return getattr(cpu, f"Cpu{kind}")
    raise NotImplementedError(f"there is none for {weight.words.device.type} devices")


def _configuration(weight: PackedWeight) -> Hashable:
    return weight.words.device, weight.scales.dtype, weight.shape[-2:], weight.bits, weight.group_size


def _passes(name: str, configuration: Hashable, check: Callable[[], None]) -> bool:
    if (name, configuration) not in _verdicts:
        try:
            with torch.no_grad():
                check()
            _verdicts[name, configuration] = True
        except Exception as error:  # a missing compiler, an unsupported shape and a wrong answer all end alike
            _verdicts[name, configuration] = False
            reason = str(error).strip().split("\n")[-1] or type(error).__name__
            warnings.warn(f"The fast {name} kernel cannot be used ({reason}); the slow reference runs.", stacklevel=3)
    return _verdicts[name, configuration]


def _probe(tokens: int, weight: PackedWeight) -> Tensor:
    """Inputs for `weight`, drawn without touching the global generator."""
    values = torch.randn(tokens, weight.shape[-1], generator=torch.Generator().manual_seed(tokens))
    return values.to(weight.scales)


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected.float()).norm(dim=-1)
    if not bool((error <= TOLERANCE * expected.float().norm(dim=-1)).all()):  # written so that NaN fails
        raise ArithmeticError(f"it disagrees with the reference on {len(actual)} tokens")
