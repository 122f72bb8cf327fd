"""GraniteMoE as the equivalent Mixtral model.

Stock transformers gives any quantized GraniteMoE random experts, and raises nothing. The two families differ only in
four multipliers, which fold into the weights once the residual stream is divided by the embedding's.
"""

from typing import Any

import torch
from torch import Tensor

from moequant.checkpoint.reader import Weight
from moequant.errors import MoequantError
from moequant.models.source import ModelSource, ModelView
from moequant.system.devices import HOST

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
# Stated outright, since Mixtral's defaults are not Granite's.
_STATED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "num_local_experts", "num_experts_per_tok", "max_position_embeddings"),
    "tie_word_embeddings",
)


class GraniteAsMixtral(ModelView):
    """Reads a GraniteMoE checkpoint, and gives the config and weights of the Mixtral that computes the same."""

    def __init__(self, granite: ModelSource) -> None:
        source = granite.architecture.config
        if source.attention_bias:
            raise MoequantError(
                f"{granite.checkpoint.name} is not supported: GraniteMoE is written as Mixtral, which has no "
                "attention biases"
            )
        for key in (key for key in _MULTIPLIERS if not (getattr(source, key) or 0) > 0):
            raise MoequantError(f"the config of {granite.checkpoint.name} is not valid: {key} must be above 0")
        super().__init__(granite, self._mixtral_config(granite.config, source))
        into_residual = source.residual_multiplier / source.embedding_multiplier
        head_size = granite.architecture.layers[0].get_submodule("self_attn").head_dim
        self._factors = {
            "self_attn.q_proj.weight": source.attention_multiplier * head_size**0.5,  # type: ignore[operator]
            "self_attn.o_proj.weight": into_residual,
            "mlp.experts.down_proj": into_residual,
            "model.norm.weight": 1 / source.logits_scaling,
        }

    def non_layer(self, skip: Any = ()) -> dict[str, Weight]:
        return self._folded(self.inner.non_layer(skip))

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        weights = self.inner.layer(index, device)
        renamed = {
            name.replace("block_sparse_moe.", "mlp.").replace(".router.", ".gate."): weights[name] for name in weights
        }
        return self._folded(renamed)

    def _folded(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        for name, weight in weights.items():
            if name in self._factors and isinstance(weight, Tensor):
                weight.mul_(self._factors[name])
        return weights

    @staticmethod
    def _mixtral_config(raw: dict[str, Any], parsed: Any) -> dict[str, Any]:
        config = {key: value for key, value in raw.items() if key not in _MULTIPLIERS}
        config |= {key: getattr(parsed, key) for key in _STATED}
        if "rope_parameters" not in config:
            config["rope_theta"] = parsed.rope_parameters["rope_theta"]
        if parsed.rope_parameters["rope_type"] not in ("default", "linear", "llama3"):  # the others need it stated
            config["head_dim"] = getattr(parsed, "head_dim", None) or parsed.hidden_size // parsed.num_attention_heads
        return config | {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "rms_norm_eps": parsed.rms_norm_eps / parsed.embedding_multiplier**2,
            "sliding_window": None,
        }
