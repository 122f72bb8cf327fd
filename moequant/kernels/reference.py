"""Slow, obvious torch in FP32: what the other backends are compared with, and what runs when they cannot."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moequant.kernels.activation import SWIGLU, Activation
from moequant.kernels.slots import Slots, in_place
from moequant.schemes.packing import PackedWeight


class ReferenceLinear(nn.Module):
    """x [..., K] times a packed weight [N, K], plus a bias [N]."""

    kernel = "reference"
    words: Tensor
    bias: Tensor | None

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self._scheme, self._param_names = weight.scheme, list(weight.params)
        for name, tensor in {"words": weight.words, **weight.params, "bias": bias}.items():
            self.register_buffer(name, tensor)

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(self._scheme, self.words, {name: getattr(self, name) for name in self._param_names})

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return linear(x.float(), self.weight.dequantize(torch.float32), bias).to(x.dtype)


class ReferenceExperts(nn.Module):
    """gate_up is [E, 2I, H] with the gate's rows first, or [E, I, H] without a gate. down is [E, H, I]."""

    kernel = "reference"

    def __init__(self, gate_up: PackedWeight, down: PackedWeight, activation: Activation = SWIGLU) -> None:
        super().__init__()
        self.gate_up, self.down, self.activation = ReferenceLinear(gate_up), ReferenceLinear(down), activation

    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor, slots: Slots | None = None) -> Tensor:
        """The weighted sum [T, H] of each token's experts, from hidden [T, H], ids [T, k] and weights [T, k]."""
        answers = hidden.new_zeros(*ids.shape, hidden.shape[1], dtype=torch.float32)  # [T, k, H]
        for turn in slots.turns(slots.needed) if slots else in_place(ids.unique().tolist()):
            for expert, slot in turn.items():
                token, rank = torch.where(ids == expert)
                neurons = self.activation(ReferenceLinear(self.gate_up.weight[slot])(hidden[token].float()))
                answers[token, rank] = ReferenceLinear(self.down.weight[slot])(neurons).float()
        return answers.mul_(weights[..., None].float()).sum(1).to(hidden.dtype)
