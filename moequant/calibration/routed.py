"""Running the routed experts one at a time, each over all of its tokens.

A layer is first run with its experts held back, which records what they would have been given. Going expert by
expert then reads each weight once and gives matmuls long enough to run at full speed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from moequant.system.devices import batch_tokens


@dataclass
class Routed:
    """What a layer's router decided. A slot is one (token, choice) pair, numbered token * k + choice."""

    inputs: Tensor  # [T, H]
    ids: Tensor  # [T, k]
    gates: Tensor  # [T, k] fp32
    num_experts: int

    @cached_property
    def counts(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=self.num_experts)

    @cached_property
    def _slots_by_expert(self) -> tuple[Tensor, ...]:
        return self.ids.flatten().argsort(stable=True).split(self.counts.tolist())

    def within(self, tokens: slice) -> "Routed":
        """Of those tokens alone, numbered from zero."""
        return Routed(self.inputs[tokens], self.ids[tokens], self.gates[tokens], self.num_experts)

    def pieces(self, expert: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One expert's slots and their tokens, a few thousand at a time."""
        slots = self._slots_by_expert[expert]
        for piece in slots.split(2 * batch_tokens(slots.device)) if len(slots) else ():
            yield piece, piece // self.ids.shape[1]


@contextmanager
def held_back(experts: nn.Module, record: Callable[[Tensor, Tensor, Tensor], None]) -> Iterator[None]:
    """Within this, the experts add nothing, and `record` gets their inputs, ids and gates."""

    def forward(inputs: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        record(inputs, ids, gates)
        return torch.zeros_like(inputs)

    experts.forward = forward
    try:
        yield
    finally:
        del experts.forward


def take(rows: Tensor, tokens: Tensor) -> Tensor:
    """Rows of an activation that may have been spilled, on the device of `tokens`."""
    return rows.index_select(0, tokens.to(rows.device)).to(tokens.device)


def add(rows: Tensor, tokens: Tensor, values: Tensor) -> None:
    # No token occurs twice in one expert, so the result does not depend on the order of the additions.
    rows.index_copy_(0, tokens.to(rows.device), (take(rows, tokens) + values).to(rows.device))
