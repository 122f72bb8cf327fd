"""Faster attention on a CPU: a decoding step for grouped-query attention, and a prefill in bf16."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from moequant.kernels import cpu_attention

_SCORE_OPTIONS = ("softcap", "position_bias", "s_aux")  # ways in which a family may change its attention scores


def use_cpu_attention(model: Any, bf16_prefill: bool = False) -> None:
    """Replace the model's SDPA attention. The results are the same, but that `bf16_prefill` rounds differently."""
    if model.config._attn_implementation == "sdpa" and model.device.type == "cpu":
        name = "moequant_bf16_sdpa" if bf16_prefill else "moequant_sdpa"
        AttentionInterface.register(name, partial(_attend, bf16_prefill))
        AttentionMaskInterface.register(name, sdpa_mask)
        model.config._attn_implementation = name


def _attend(
    bf16_prefill: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    batch, heads, length, size = query.shape
    if (
        bf16_prefill
        and attention_mask is None
        and length == key.shape[2]
        and cpu_attention.suits(query)
        and options.get("is_causal", getattr(module, "is_causal", True))
        and not options.get("dropout")
        and all(options.get(name) is None for name in _SCORE_OPTIONS)
    ):
        return cpu_attention.causal_attention(query, key, value, options.get("scaling") or size**-0.5), None
    if length > 1 or (attention_mask is not None and attention_mask.shape[1] > 1):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    # The heads that share a key head pose as positions. Keys are then read once, and torch leaves its slow path for
    # a single query.
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], -1)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(batch, 1, heads, -1), None
