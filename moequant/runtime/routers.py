"""Routing in FP32: through our kernels where a router follows a `Routing`, and by its own code where it does not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moequant.errors import MoequantError
from moequant.kernels.dispatch import select_experts
from moequant.kernels.routing import Routing, route
from moequant.runtime.specialize import specialize

_BIAS = "e_score_correction_bias"
_TRIAL_TOKENS = 64


class Fp32Router(nn.Module):
    """Runs the router's own code in FP32. Every path to the experts passes here, so gradients are refused here."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Some families keep the routing bias in the block, and pass it in."""
        if hidden.requires_grad and torch.is_grad_enabled():
            raise MoequantError(
                "packed weights pass no gradients: run under torch.no_grad(), or train the model that "
                "transformers' from_pretrained dequantizes"
            )
        device = "cpu" if hidden.is_cpu else "cuda"
        if not torch.is_autocast_enabled(device):
            return self._route(hidden.float(), *args, **kwargs)
        with torch.autocast(device, enabled=False):
            return self._route(hidden.float(), *args, **kwargs)

    def _route(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(hidden, *args, **kwargs)


class KernelRouter(Fp32Router):
    routing: Routing
    is_plain: bool  # Mixtral's rule
    weight: Tensor

    @property
    def correction_bias(self) -> Tensor | None:
        return self._buffers.get(_BIAS)

    def _route(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [T, E], weights [T, k] and ids [T, k], from hidden [..., H]."""
        logits, routing = linear(hidden.flatten(0, -2), self.weight), self.routing
        if logits.is_cpu and self.is_plain:
            # Renormalized, a softmax over all experts is one over the chosen, which takes half the operators.
            best, ids = logits.sort(dim=1, descending=True, stable=True)
            return logits, best[:, : routing.top_k].softmax(1), ids[:, : routing.top_k]
        ids, weights = select_experts(logits, routing, self.correction_bias)
        return logits, weights, ids


def prepare_router(router: Any, top_k: int) -> None:
    router.float()
    routing = _apparent_rule(router, top_k)
    if _follows(router, routing):
        router.routing, router.is_plain = routing, routing == Routing(top_k)
        specialize(router, KernelRouter)
    else:
        specialize(router, Fp32Router)


def guess_experts(router: nn.Module, hidden: Tensor, top_k: int) -> list[int]:
    """What a router would choose for hidden [T, H], first choices first. It runs no hook, so nothing records it."""
    weight = getattr(router, "weight", None)
    if not isinstance(weight, Tensor):
        return []
    logits = linear(hidden.float(), weight)
    if isinstance(router, KernelRouter) and not router.is_plain:
        ids, _ = select_experts(logits, router.routing, router.correction_bias)
    else:
        ids = logits.topk(top_k).indices
    return list(dict.fromkeys(ids.T.flatten().tolist()))


def _apparent_rule(router: Any, top_k: int) -> Routing:
    """Read from the attributes that transformers' routers keep. Only a trial shows whether it is right."""
    method = getattr(router, "topk_method", None)  # DeepSeek-V2 alone has one, and never renormalizes
    is_biased = _BIAS in router._buffers
    is_grouped = is_biased or method == "group_limited_greedy"
    return Routing(
        top_k,
        scoring="sigmoid" if is_biased else "softmax",
        renormalize=bool(getattr(router, "norm_topk_prob", method is None)),
        groups=(is_grouped and getattr(router, "num_group", 1)) or 1,
        groups_kept=(is_grouped and getattr(router, "topk_group", 1)) or 1,
        group_score="max" if is_grouped and not is_biased else "top2",
        scale=getattr(router, "routed_scaling_factor", 1.0),
    )


def _follows(router: Any, routing: Routing) -> bool:
    """Whether the router gives what `KernelRouter` would, in the same order, on random tokens."""
    weight = getattr(router, "weight", None)
    if not isinstance(weight, Tensor):
        return False
    hidden = torch.randn(_TRIAL_TOKENS, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    hidden = hidden.to(weight.device) / weight.norm(dim=1).mean()  # logits of about 1, which no score saturates on
    logits = linear(hidden, weight)
    try:
        own_logits, own_weights, own_ids = router(hidden)
        ids, weights = route(logits, routing, router._buffers.get(_BIAS))
        own, ours = (torch.zeros_like(logits).scatter(1, *each) for each in ((own_ids, own_weights), (ids, weights)))
        return torch.allclose(own_logits, logits, atol=1e-4) and torch.allclose(own, ours, atol=1e-4)
    except (MoequantError, RuntimeError, TypeError, ValueError):  # it takes or returns something else
        return False
