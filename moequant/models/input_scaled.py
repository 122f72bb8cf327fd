"""Llama-4's block on the shared experts interface. Its own runs every token through every expert."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts


class InputScaledBlock(nn.Module):
    """The routing weight multiplies each expert's input, so every (token, expert) pair is a row of its own."""

    def __init__(self, block: Any, config: Any) -> None:
        super().__init__()
        self.top_k = block.top_k
        self.router, self.shared_expert = block.router, block.shared_expert
        shape = {key: getattr(config, key) for key in ("hidden_size", "intermediate_size", "num_local_experts")}
        self.experts = MixtralExperts(MixtralConfig(**shape, experts_implementation="eager"))

    @classmethod
    def install(cls, model: Any) -> None:
        for layer in model.model.layers:
            if layer.is_moe_layer:
                layer.feed_forward = cls(layer.feed_forward, model.config)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.flatten(0, -2)  # [T, H]
        scores, logits = self.router(hidden)  # [T, E]; the scores are zero but for the chosen
        ids = logits.topk(self.top_k).indices  # [T, k]
        rows = (hidden[:, None] * scores.gather(1, ids)[..., None].to(hidden.dtype)).flatten(0, 1)  # [T * k, H]
        routed = self.experts(rows, ids.view(-1, 1), torch.ones_like(rows[:, :1]))
        return self.shared_expert(hidden) + routed.view(-1, self.top_k, hidden.shape[-1]).sum(1), logits
