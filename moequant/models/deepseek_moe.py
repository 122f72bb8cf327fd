"""DeepSeekMoE (deepseek-moe-16b) as the equivalent Qwen2-MoE model.

transformers has no class for it, and vLLM reads its config only by running the repository's code. Qwen2-MoE adds
attention biases and a gate on the shared expert. Here both are zero, so the gate is 1/2 and that expert is doubled.
"""

import torch

from moequant.checkpoint.reader import Weight
from moequant.errors import MoequantError
from moequant.models.source import ModelSource, ModelView
from moequant.system.devices import HOST

_REQUIRED = {"scoring_func": "softmax", "moe_layer_freq": 1, "attention_bias": False}  # also their defaults
_REPLACED = ("auto_map", "n_routed_experts", "n_shared_experts", "first_k_dense_replace", "pretraining_tp", *_REQUIRED)
# Stated outright, since Qwen2-MoE's defaults are not DeepSeekMoE's.
_STATED = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "max_position_embeddings"),
)
_DOUBLED = "mlp.shared_expert.down_proj.weight"


class DeepseekAsQwen2(ModelView):
    """Reads a DeepSeekMoE checkpoint, and gives the config and weights of the Qwen2-MoE that computes the same."""

    def __init__(self, deepseek: ModelSource) -> None:
        raw, parsed = deepseek.config, deepseek.architecture.config
        odd = [f"{key} {raw[key]!r}" for key, value in _REQUIRED.items() if raw.get(key, value) != value]
        if odd or not parsed.n_shared_experts:
            raise MoequantError(
                f"{deepseek.checkpoint.name} is not supported: DeepSeekMoE is written as Qwen2-MoE, which is not done "
                f"for a model with {', '.join(odd) or 'no shared experts'}"
            )
        config = {key: value for key, value in raw.items() if key not in _REPLACED}
        config |= {key: getattr(parsed, key) for key in _STATED} | {
            "architectures": ["Qwen2MoeForCausalLM"],
            "model_type": "qwen2_moe",
            "num_experts": parsed.n_routed_experts,
            "shared_expert_intermediate_size": parsed.n_shared_experts * parsed.moe_intermediate_size,
            "mlp_only_layers": list(range(parsed.first_k_dense_replace)),
        }
        super().__init__(deepseek, config)

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        source = self.inner.layer(index, device)
        weights = {name.replace(".shared_experts.", ".shared_expert."): weight for name, weight in source.items()}
        if isinstance(down := weights.get(_DOUBLED), torch.Tensor):
            down.mul_(2)
        blanks = self.architecture.layers[index].state_dict()
        return {
            name: weights[name] if name in weights else torch.zeros(blank.shape, dtype=self.dtype)
            for name, blank in blanks.items()
        }
