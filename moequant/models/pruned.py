"""A model with fewer experts in every layer."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.source import ModelSource, ModelView

PRUNING_LIMIT = 0.75
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def routing_groups(architecture: Architecture) -> int:
    """The runs of experts among which the router chooses first. Pruning keeps them equally long.

    Also where `topk_method` is greedy, since not every engine or model class heeds that key.
    """
    groups: int | None = getattr(architecture.config, "n_group", None)
    return groups or 1


def prunable_counts(architecture: Architecture) -> range:
    """How many experts a layer can lose, from none up."""
    total, groups = architecture.num_experts, routing_groups(architecture)
    if not architecture.family.listed:
        return range(1)
    picked: int | None = getattr(architecture.config, "topk_group", None)
    reachable = min(picked or 1, groups)
    # A token must find its experts in the groups that it picks, and a group is judged by its best two.
    least = groups * max(-(-architecture.top_k // reachable), 2)
    return range(0, max(min(total - least, int(total * PRUNING_LIMIT)), 0) + 1, groups)


def experts_to_drop(architecture: Architecture, fraction: float) -> int:
    """The possible count that is nearest to that share of a layer's experts."""
    if not architecture.family.listed:
        raise MoequantError(f"{architecture.family.name} cannot be pruned: how it routes is not known")
    counts, total = prunable_counts(architecture), architecture.num_experts
    count = int(fraction * total / counts.step + 0.5) * counts.step
    if not count or count not in counts:
        possible = f"from {counts[1] / total:.3g} to {counts[-1] / total:.3g}" if len(counts) > 1 else "none"
        groups = f" in {counts.step} groups" if counts.step > 1 else ""
        raise MoequantError(
            f"--prune {fraction:g} does not suit {total} experts{groups}, of which each token takes "
            f"{architecture.top_k}; what works is {possible}"
        )
    return count


class Pruned(ModelView):
    """The config and the other tensors of the smaller model. Layers are read whole, to be scored and then `cut`."""

    def __init__(self, inner: ModelSource, dropped: int) -> None:
        super().__init__(inner, _with_experts(inner.config, inner.architecture.num_experts - dropped))

    @property
    def unpruned(self) -> ModelSource:
        return self.inner

    def passthrough_tensors(self) -> list[str]:
        """Without the multi-token-prediction layers. The one count in the config is theirs too, and no longer fits."""
        is_draft = re.compile(rf"(model\.)?mtp\.|{re.escape(self.prefix)}layers\.(?P<index>\d+)\.").match
        depth = len(self.architecture.layers)
        return [
            name
            for name in self.inner.passthrough_tensors()
            if not (found := is_draft(name)) or int(found["index"] or depth) < depth
        ]


def cut(architecture: Architecture, weights: Mapping[str, Tensor], kept: Sequence[int]) -> dict[str, Tensor]:
    """Those of a whole layer's tensors that have a row for each expert, with only the rows in `kept`."""
    owners = f"{architecture.experts}.", f"{architecture.router}."
    return {name: weight[torch.tensor(kept)] for name, weight in weights.items() if name.startswith(owners)}


def _with_experts(config: dict[str, Any], count: int) -> dict[str, Any]:
    config = copy.deepcopy(config)
    text = config.get("text_config") or config
    keys = [key for key in _COUNT_KEYS if key in text] or _COUNT_KEYS
    text |= dict.fromkeys(keys, count) | {key: 0 for key in _DRAFT_KEYS if key in text}
    return config
