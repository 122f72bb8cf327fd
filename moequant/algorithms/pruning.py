"""Which of a layer's experts to keep."""

from collections.abc import Sequence

import torch
from torch import Tensor


def expert_scores(ids: Tensor, outputs: Tensor, stream: Tensor, experts: int, score: str) -> Tensor:
    """[E]. ids [T, k] are the chosen experts, outputs [T, k] their routing weights times their outputs' norms, and
    stream [T] the norm of each token's residual stream.

    `reap` is the mean over an expert's own tokens (Lasby et al. 2025). It cannot tell an expert that every token
    uses from one that few do, so `energy` sums instead: the squared share of the residual stream that would go missing.
    """
    ids, values = ids.flatten().cpu(), (outputs if score == "reap" else (outputs / stream[:, None]).square())
    totals = ids.bincount(values.flatten().cpu().double(), minlength=experts)  # on the host, where sums are repeatable
    return totals / ids.bincount(minlength=experts).clamp(min=1) if score == "reap" else totals


def survivors(scores: Tensor, count: int, groups: int, protected: Sequence[int]) -> list[int]:
    """The `count` best experts, in their own order, and equally many from each of `groups` runs of them."""
    scores = scores.index_fill(0, torch.tensor(protected, dtype=torch.long), torch.inf).view(groups, -1)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : count // groups]
    return sorted((best + scores.shape[1] * torch.arange(groups)[:, None]).flatten().tolist())
