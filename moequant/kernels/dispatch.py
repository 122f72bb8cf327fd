"""Choose a backend by the weights' device, and trust it only once it has agreed with the reference there."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moequant.kernels.activation import SWIGLU, Activation
from moequant.kernels.reference import ReferenceExperts, ReferenceLinear
from moequant.kernels.routing import Routing, route
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight
from moequant.system.first_use import Verdicts, passes_once

# Relative error of a token's output. Rounding to bf16 gives about 0.005; a misplaced code or scale gives about 1.
TOLERANCE = 0.03
PROBE_TOKENS = (1, 5, 19)

_verdicts: Verdicts = {}


def prepare_experts(gate_up: PackedWeight, down: PackedWeight, activation: Activation = SWIGLU) -> nn.Module:
    """A module from hidden [T, H], ids [T, k] and weights [T, k] to [T, H]. gate_up is [E, 2I, H], down [E, H, I]."""

    def probe(tokens: int) -> tuple[Tensor, ...]:
        ids = torch.tensor(sorted({0, down.shape[0] - 1})).repeat(tokens, 1)
        ids[1::2] = ids[1::2].flip(-1)
        weights = torch.linspace(0.2, 0.8, ids.numel()).view_as(ids)
        return (
            _noise(tokens, gate_up.shape[-1]).to(down.scales),
            ids.to(down.words.device),
            weights.to(down.words.device),
        )

    return _prepare("Experts", ReferenceExperts, (gate_up, down, activation), probe)


def prepare_linear(weight: PackedWeight, bias: Tensor | None = None) -> nn.Module:
    """A module from [..., K] to [..., N], for a weight [N, K] and a bias [N]."""
    return _prepare(
        "Linear", ReferenceLinear, (weight, bias), lambda tokens: (_noise(tokens, weight.shape[-1]).to(weight.scales),)
    )


def select_experts(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`routing.route`, in one launch on a GPU."""
    if not _on_gpu(logits.device):
        return route(logits, routing, bias)
    if torch.compiler.is_compiling():
        rule = routing.top_k, routing.scoring, routing.renormalize, routing.groups, routing.groups_kept
        return torch.ops.moequant.route(logits, bias, *rule, routing.group_score, routing.scale)
    return _route_on_gpu(logits, routing, bias)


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


def _on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _backend(device: torch.device, kind: str) -> type[nn.Module]:
    if _on_gpu(device):
        from moequant.kernels.gpu import modules

        return getattr(modules, f"Triton{kind}")
    if device.type == "cpu":
        from moequant.kernels import cpu

        return getattr(cpu, f"Cpu{kind}")
    raise NotImplementedError(f"there is none for {device.type} devices")


def _prepare(
    kind: str, reference: type[nn.Module], arguments: tuple[Any, ...], probe: Callable[[int], Iterable[Tensor]]
) -> nn.Module:
    device, weights = arguments[0].words.device, [each for each in arguments if isinstance(each, PackedWeight)]
    if not all(isinstance(weight.scheme, IntegerScheme) for weight in weights):  # no other has a fast kernel
        return reference(*arguments)
    built: list[nn.Module] = []

    def check() -> None:
        module = _backend(device, kind)(*arguments)
        # A backend with several kernels shows them all, so that none is first met in the middle of a request.
        every_way = getattr(module, "every_way", lambda *inputs: [module(*inputs)])
        for tokens in PROBE_TOKENS:
            expected = reference(*arguments)(*probe(tokens))
            for actual in every_way(*probe(tokens)):
                _compare(actual, expected)
        built.append(module)

    formats = [(weight.shape, weight.scales.dtype, weight.scheme) for weight in weights]
    variant = "bias" if isinstance(arguments[-1], Tensor) else arguments[-1]  # or None, or the experts' activation
    if not _passes(kind.lower(), (device, variant, *formats), check):
        return reference(*arguments)
    return built[0] if built else _backend(device, kind)(*arguments)


def _route_on_gpu(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    def kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
        from moequant.kernels.gpu import router

        return router.route(*arguments)

    def check() -> None:
        probe = _noise(PROBE_TOKENS[1], logits.shape[-1]).to(logits), routing, bias
        (ids, weights), (expected_ids, expected_weights) = kernel(*probe), route(*probe)
        if not torch.equal(ids, expected_ids):
            raise ArithmeticError("it chooses other experts than the reference")
        _compare(weights, expected_weights)

    routing.check(logits.shape[-1])
    configuration = logits.device, logits.dtype, logits.shape[-1], routing, None if bias is None else bias.dtype
    # The check waits for the device, which a CUDA graph cannot record.
    cannot_check = logits.is_cuda and torch.cuda.is_current_stream_capturing()
    trusted = _verdicts.get(("routing", configuration)) if cannot_check else _passes("routing", configuration, check)
    return kernel(logits, routing, bias) if trusted else route(logits, routing, bias)


@torch.library.custom_op(
    "moequant::route",
    mutates_args=(),
    schema="(Tensor logits, Tensor? bias, SymInt top_k, str scoring, bool renormalize, SymInt groups, SymInt kept,"
    " str group_score, float scale) -> (Tensor, Tensor)",
)
def _route_operator(logits: Tensor, bias: Tensor | None, *rule: Any) -> tuple[Tensor, Tensor]:
    return _route_on_gpu(logits, Routing(*rule), bias)


@_route_operator.register_fake
def _route_shapes(logits: Tensor, bias: Tensor | None, top_k: int, *rule: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)


def _passes(name: str, configuration: Hashable, check: Callable[[], None]) -> bool:
    return passes_once(_verdicts, name, configuration, check)


def _noise(tokens: int, width: int) -> Tensor:
    """Drawn without touching the global generator."""
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(tokens), device="cpu")


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected.float()).norm(dim=-1)
    if not bool((error <= TOLERANCE * expected.float().norm(dim=-1)).all()):  # written so that NaN fails
        raise ArithmeticError(f"it disagrees with the reference on {len(actual)} tokens")
