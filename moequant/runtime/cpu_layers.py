"""Leaner modules for a CPU, where a decoding step spends a third of its time between matmuls."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from moequant.kernels import cpu_attention
from moequant.models.attention import use_grouped_decoding
from moequant.runtime.specialize import specialize
from moequant.system.devices import compute_dtype

_ATTENTION = "moequant_cpu_sdpa"
_SCORE_OPTIONS = ("softcap", "position_bias", "s_aux")  # ways in which a family may change its attention scores
# The classes whose arithmetic is repeated here. The tests compare each with transformers' own.
_PLAIN_FAMILIES = ("Mixtral", "GraniteMoe", "Qwen2Moe", "Qwen3Moe")
_PLAIN_ATTENTION = {f"{family}Attention" for family in (*_PLAIN_FAMILIES, "Phimoe")}
_PLAIN_NORMS = {f"{family}RMSNorm" for family in (*_PLAIN_FAMILIES, "Olmoe", "DeepseekV2", "DeepseekV3", "Glm4Moe")}
_NARROW_TOKENS = 4  # up to here, widening a weight costs more than it saves
_TILE_WEIGHTS, _TILE_ROWS = 1 << 18, 256  # widened at once: few enough for the cache, and enough for the matmul
_ZERO = torch.zeros((), device="cpu")


def streamline(model: Any, part: nn.Module) -> None:
    """`part` is the model itself, or one of its layers."""
    if model.config._attn_implementation == "sdpa":
        use_grouped_decoding(model)
        AttentionInterface.register(
            _ATTENTION, partial(_attend, AttentionInterface()[model.config._attn_implementation])
        )
        AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        model.config._attn_implementation = _ATTENTION
    for module in part.modules():
        if type(module).__name__ in _PLAIN_NORMS and module.weight.dtype == model.dtype:
            specialize(module, LeanNorm)
        elif type(module).__name__ in _PLAIN_ATTENTION and model.config._attn_implementation == _ATTENTION:
            module.attend = AttentionInterface()[_ATTENTION]
            specialize(module, LeanAttention)
        elif type(module) is nn.Linear and compute_dtype(module.weight.dtype, model.device) != module.weight.dtype:
            specialize(module, WidenedLinear)


class WidenedLinear(nn.Module):
    """For 16-bit weights on a CPU that has no instructions for them. torch emulates those, at a quarter of
    FP32's speed, and takes seconds for a head that is given a slice of its input."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or not self.weight.numel():  # a shared expert may have no width
            return super().forward(hidden)  # type: ignore[no-any-return]
        weight, tokens = self.weight, hidden.reshape(-1, hidden.shape[-1])
        if len(tokens) == 1 and self.bias is None:
            out = torch.mv(weight, tokens[0])
        elif len(tokens) <= _NARROW_TOKENS:
            out = linear(tokens, weight, self.bias)
        else:
            wide, out = tokens.float(), tokens.new_empty(len(tokens), len(weight))
            step = max(_TILE_ROWS, _TILE_WEIGHTS // weight.shape[1])
            for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
                out[:, rows] = linear(
                    wide, weight[rows].float(), None if self.bias is None else self.bias[rows].float()
                )
        return out.view(*hidden.shape[:-1], len(weight))


class LeanNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        weight, width = self.weight, hidden.shape[-1]
        if hidden.numel() != width:
            return torch.rms_norm(hidden, (width,), weight, self.variance_epsilon)
        mean_square = torch.linalg.vector_norm(hidden, dtype=torch.float32).item() ** 2 / width
        return torch.addcmul(_ZERO, hidden, weight, value=(mean_square + self.variance_epsilon) ** -0.5)


class LeanAttention(nn.Module):
    """A decoding step in half the operators. All else is left to the module's own code."""

    attend: Callable[..., tuple[Tensor, None]]
    config: Any
    head_dim: int
    layer_idx: int
    scaling: float

    def forward(self, *args: Any, **options: Any) -> Any:
        hidden = options.get("hidden_states")
        past = options.get("cache", options.get("past_key_values"))  # transformers renamed it
        if hidden is None or past is None or hidden.shape[1] > 1 or self.config._attn_implementation != _ATTENTION:
            return super().forward(*args, **options)
        parts: dict[str, Any] = self._modules
        by_head = hidden.shape[0], -1, 1, self.head_dim  # with one position, no transposition is needed
        query, key, value = (parts[name](hidden).view(by_head) for name in ("q_proj", "k_proj", "v_proj"))
        if "q_norm" in parts:
            query, key = parts["q_norm"](query), parts["k_norm"](key)
        both = _rotate(torch.cat((query, key), 1), *options["position_embeddings"])
        query, key = both.split_with_sizes((query.shape[1], key.shape[1]), 1)
        key, value = past.update(key, value, self.layer_idx)
        output, _ = self.attend(self, query, key, value, options["attention_mask"], scaling=self.scaling)
        return parts["o_proj"](output.flatten(2)), None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of heads [B, heads, 1, D], by cos and sin [B, 1, D]."""
    half = heads.shape[3] // 2
    return torch.addcmul(heads * cos.unsqueeze(1), heads.roll(half, 3), sin.unsqueeze(1) * _signs(half, sin.dtype))


@cache
def _signs(half: int, dtype: torch.dtype) -> Tensor:
    return torch.tensor([-1] * half + [1] * half, dtype=dtype, device="cpu")


def _attend(
    otherwise: Callable[..., tuple[Tensor, None]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if (
        attention_mask is None
        and query.shape[2] == key.shape[2]
        and cpu_attention.suits(query)
        and options.get("is_causal", getattr(module, "is_causal", True))
        and not options.get("dropout")
        and all(options.get(name) is None for name in _SCORE_OPTIONS)
    ):
        return cpu_attention.causal_attention(query, key, value, options.get("scaling") or query.shape[3] ** -0.5), None
    return otherwise(module, query, key, value, attention_mask, **options)
