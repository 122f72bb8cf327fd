"""Spending a number of bytes where they buy the most: the multiple-choice knapsack."""

from collections.abc import Sequence

import torch

_CELLS = 1 << 14  # of partial choices whose sizes fall in one cell, only the best goes on


def allocate(options: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """Each part has options (size, loss). Returns one index for each part, with the least total loss in the budget.

    The smallest options together must fit. Sizes are summed exactly, so the result is never over.
    """
    least = [min(size for size, _ in part) for part in options]
    spare = min(budget, sum(max(size for size, _ in part) for part in options)) - sum(least)
    cell = spare // _CELLS + 1
    sizes, losses, steps = torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.float64), []
    for part, floor in zip(options, least, strict=True):
        sizes = (sizes[:, None] + torch.tensor([size - floor for size, _ in part])).flatten()
        losses = (losses[:, None] + torch.tensor([loss for _, loss in part], dtype=torch.float64)).flatten()
        kept = sizes.argsort(stable=True)
        kept = kept[sizes[kept] <= spare]
        best_before = torch.cat((torch.tensor([torch.inf]), losses[kept].cummin(0).values[:-1]))
        kept = kept[losses[kept] < best_before]  # the loss now falls as the size grows
        cells = sizes[kept] // cell
        kept = kept[torch.cat((cells[:-1] != cells[1:], torch.tensor([True]))) | (sizes[kept] == 0)]
        sizes, losses = sizes[kept], losses[kept]
        steps.append(kept)
    state, choices = len(sizes) - 1, []
    for part, kept in zip(options[::-1], steps[::-1], strict=True):
        state, choice = divmod(int(kept[state]), len(part))
        choices.append(choice)
    return choices[::-1]
