"""From router logits to each token's experts and their weights, in FP32 whatever the model's dtype."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from moequant.errors import MoequantError


@dataclass(frozen=True)
class Routing:
    """A family's routing rule. The defaults are Mixtral's."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # make the chosen weights sum to one
    groups: int = 1  # experts fall into this many runs of equal length,
    groups_kept: int = 1  # and a token chooses only within its best runs,
    group_score: Literal["max", "top2"] = "top2"  # ranked by their best score (DeepSeek-V2) or best two, summed (V3)
    scale: float = 1.0  # multiplies the weights last

    def check(self, experts: int) -> None:
        """Refuse a rule that cannot be applied to this many experts."""
        if self.scoring not in ("softmax", "sigmoid"):
            raise MoequantError(f"Router scoring must be softmax or sigmoid, not {self.scoring!r}.")
        if self.group_score not in ("max", "top2"):
            raise MoequantError(f"The score of an expert group must be max or top2, not {self.group_score!r}.")
        if not 1 <= self.groups_kept <= self.groups or experts % self.groups:
            raise MoequantError(f"Cannot keep {self.groups_kept} of {self.groups} equal groups of {experts} experts.")
        if self.drops_groups and self.group_score == "top2" and experts == self.groups:
            raise MoequantError("Cannot rank groups of one expert by their best two scores.")
        eligible = experts // self.groups * self.groups_kept
        if not 1 <= self.top_k <= eligible:
            raise MoequantError(f"Cannot route a token to {self.top_k} of {eligible} eligible experts.")

    @property
    def drops_groups(self) -> bool:
        return self.groups_kept < self.groups


def route(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Ids [T, k] int64, best first with ties going to the lowest index, and weights [T, k] fp32, from logits [T, E].

    The correction bias [E] steers the choice and is no part of the weights.
    """
    routing.check(logits.shape[-1])
    scores = logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()
    merit = scores if bias is None else scores + bias.float()
    if routing.drops_groups:
        merit = _drop_groups(merit, routing)
    ids = _best(merit, routing.top_k)
    weights = scores.gather(-1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # sigmoids can all be zero
    return ids, weights * routing.scale


def _drop_groups(merit: Tensor, routing: Routing) -> Tensor:
    grouped = merit.unflatten(-1, (routing.groups, -1))  # [T, groups, E / groups]
    group_merit = grouped.topk(2 if routing.group_score == "top2" else 1).values.sum(-1)
    dropped = torch.ones_like(group_merit, dtype=torch.bool).scatter(-1, _best(group_merit, routing.groups_kept), False)
    return grouped.masked_fill(dropped.unsqueeze(-1), -torch.inf).flatten(-2)


def _best(values: Tensor, count: int) -> Tensor:
    """Like `topk`, which leaves the order of ties open."""
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count].contiguous()
