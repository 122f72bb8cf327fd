"""Running experts that a cache has put into slots, with the very bits that a whole layer gives.

Every buffer of an experts module has a leading expert axis. Rebound to other stacks, the module reads slots instead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

Turn = Mapping[int, int]  # the slot of each expert that can be read until the next turn is asked for
Turns = Callable[[Sequence[int]], Iterable[Turn]]  # gives each of these distinct experts in exactly one turn


class Slots(NamedTuple):
    """What one call of an experts module is told by the cache."""

    experts: int  # in the layer, which decides the tiles on a GPU
    needed: list[int]  # the distinct ids of this call
    turns: Turns


def in_place(experts: Sequence[int]) -> list[Turn]:
    """The `Turns` of a module that holds its whole layer."""
    return [{expert: expert for expert in experts}]


def slot_table(turn: Turn, experts: int, like: Tensor) -> Tensor:
    """Each expert's slot [E], or -1, on the device and in the dtype of `like`."""
    return torch.tensor([turn.get(expert, -1) for expert in range(experts)], dtype=like.dtype, device=like.device)


def rebind(module: nn.Module, stacks: Sequence[Tensor]) -> nn.Module:
    """Replace an experts module's buffers, in their order, by stacks of any length."""
    for (name, _), stack in zip(list(module.named_buffers()), stacks, strict=True):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, stack)
    for part in module.modules():
        if callable(make_views := getattr(part, "make_views", None)):
            make_views()
    return module
