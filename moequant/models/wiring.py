"""How a decoder layer is wired. Names are transformers' own, relative to the layer."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from moequant.algorithms.ldl import take_rows
from moequant.kernels.activation import Activation


@dataclass(frozen=True)
class Site:
    """An activation inside a layer: what makes it, and every matrix that reads it.

    Dividing prev_op's channels by a scale and multiplying those matrices' columns by it changes nothing.
    """

    prev_op: str | None  # a norm, or a matrix whose rows make the channels; None if nothing can take a scale
    linears: tuple[str, ...]  # quantized under --dense-bits
    unquantized: tuple[str, ...] = ()  # read it too, but are never quantized
    feeds: Literal["attention", "mlp"] | None = None  # the block whose input it is. Routed experts are part of "mlp".


@dataclass(frozen=True)
class ExpertMLP:
    """A layer's routed experts: down(activation(gate_up(x))). Without a gate, gate_up is up alone."""

    count: int
    width: int  # I, the neurons of each
    activation: Activation

    @property
    def rows(self) -> list[slice]:
        """Of each projection within gate_up. The last is up."""
        return [slice(part * self.width, (part + 1) * self.width) for part in range(self.activation.projections)]

    def neurons(self, inputs: Tensor, gate_up: Tensor) -> Tensor:
        """inputs [n, H] through one expert's gate_up, to what its down projection reads, [n, I]."""
        return self.activation(inputs @ gate_up.T)

    def permuted(self, gate_up: Tensor, order: Tensor) -> Tensor:
        """A stack of gate_up, with each expert's neurons in order [E, I]."""
        return take_rows(gate_up, torch.cat([order + rows.start for rows in self.rows], dim=1))

    def divide_neurons_(self, gate_up: Tensor, scales: Tensor) -> None:
        """Change a stack of gate_up so that its neurons come out divided by scales [E, I]."""
        assert self.activation.fold_power
        gate_up[:, self.rows[-1]] /= scales[:, :, None] ** self.activation.fold_power


@dataclass(frozen=True)
class LayerSpec:
    sites: tuple[Site, ...]  # none if the family's wiring is not known
    experts: ExpertMLP | None

    @property
    def mlp_norm(self) -> str | None:
        """The norm whose output the router and the experts read."""
        return next((site.prev_op for site in self.sites if site.feeds == "mlp"), None)
