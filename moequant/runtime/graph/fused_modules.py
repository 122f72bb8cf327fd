"""Modules that compute what transformers' own do, in a few launches. They run only on a `StepCache`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moequant.kernels import layer_dispatch
from moequant.kernels.dispatch import select_experts
from moequant.kernels.layer_reference import Norm
from moequant.runtime.graph.cache import CACHE, StepCache
from moequant.runtime.routers import KernelRouter


class FusedNorm(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, hidden: Tensor) -> Tensor:
        return layer_dispatch.add_norm(hidden, None, 1.0, self.norm)[1]


class FusedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return layer_dispatch.project(x, self.weight, self.bias)


class FusedRouter(nn.Module):
    def __init__(self, router: KernelRouter) -> None:
        super().__init__()
        self.weight, self.routing, self.bias = router.weight, router.routing, router.correction_bias

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = layer_dispatch.project(hidden.flatten(0, -2), self.weight, None)
        ids, weights = select_experts(logits, self.routing, self.bias)
        return logits, weights, ids


class FusedAttention(nn.Module):
    """Grouped-query attention with a rotary embedding. `projections` give the queries, keys and values, in order."""

    def __init__(
        self, own: Any, projections: list[nn.Module], norms: tuple[Norm, Norm] | None, key_heads: int, scale: float
    ) -> None:
        super().__init__()
        self.projections, self.norms, self.key_heads, self.scale = projections, norms, key_heads, scale
        self.o_proj, self.layer, self.size = own.o_proj, own.layer_idx, own.head_dim
        self.num_key_value_groups = own.num_key_value_groups  # transformers' attention function reads it

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        cache: StepCache = options[CACHE]
        queries, keys, values = self.heads(hidden_states, position_embeddings, cache)
        if cache.is_prompt:
            by_head = queries.transpose(1, 2), keys.permute(1, 2, 0, 3), values.permute(1, 2, 0, 3)
            if attention_mask is None:
                cache.causal_layers.add(self.layer)
            mask = None if self.layer in cache.causal_layers else attention_mask
            mixed, _ = sdpa_attention_forward(self, *by_head, mask, scaling=self.scale)
        else:
            mixed = layer_dispatch.attend(queries[:, 0], keys, values, attention_mask[:, 0, 0], cache.start, self.scale)
        return self.o_proj(mixed.reshape(*hidden_states.shape[:2], -1)), None

    def heads(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], cache: StepCache) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [rows, tokens, heads, size], and the cache's keys and values with those of `hidden` in them."""
        parts = [projection(hidden) for projection in self.projections]
        projected = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        keys, values = (cache.part(self.layer, part, self.key_heads, self.size, projected) for part in (0, 1))
        return layer_dispatch.place_heads(projected, self.norms, *rotation, keys, values, cache.start), keys, values


class FusedLayer(nn.Module):
    """Norm, attention, add, norm, feed-forward, add. Each addition shares a launch with the norm that follows it."""

    def __init__(self, norms: tuple[Norm, Norm], attention: nn.Module, feed_forward: nn.Module, multiplier: float):
        super().__init__()
        self.norms, self.attention, self.feed_forward, self.multiplier = norms, attention, feed_forward, multiplier
        self.next_norm: Norm | None = None

    def forward(self, hidden: Tensor, **options: Any) -> Tensor:
        cache: StepCache = options[CACHE]
        if cache.normed and cache.normed[0] is hidden:
            (_, normed), cache.normed = cache.normed, None
        else:
            _, normed = layer_dispatch.add_norm(hidden, None, 1.0, self.norms[0])
        update, _ = self.attention(hidden_states=normed, **options)
        hidden, normed = layer_dispatch.add_norm(hidden, update, self.multiplier, self.norms[1])
        update = self.feed_forward(normed)
        if self.next_norm is None:
            return hidden + update * self.multiplier
        cache.normed = layer_dispatch.add_norm(hidden, update, self.multiplier, self.next_norm)
        return cache.normed[0]
