"""The Triton backend's modules. They choose a regime by token count and never wait for the device."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moequant.kernels.activation import SWIGLU, Activation
from moequant.kernels.gpu import decode, grouped, tiles
from moequant.kernels.gpu.layout import Repacked, repack
from moequant.kernels.gpu.tiles import Tile, TilePlan
from moequant.kernels.slots import Slots
from moequant.schemes.packing import PackedWeight


class TritonExperts(nn.Module):
    """SwiGLU experts: gate_up is [E, 2I, H] with the gate's rows first, and down is [E, H, I]."""

    kernel = "triton"

    def __init__(self, gate_up: PackedWeight, down: PackedWeight, activation: Activation = SWIGLU) -> None:
        super().__init__()
        if activation != SWIGLU:
            raise NotImplementedError(f"it has SwiGLU built in, not {activation.name}")
        self.gate_up, self.down = _Buffers(gate_up, gated=True), _Buffers(down)

    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor, slots: Slots | None = None) -> Tensor:
        """The weighted sum [T, H] of each token's experts, from hidden [T, H], ids [T, k] and weights [T, k]."""
        if torch.compiler.is_compiling():
            buffers = self.gate_up.words, self.gate_up.scales, self.down.words, self.down.scales
            return torch.ops.moequant.experts(hidden, ids, weights, *buffers, self.down.columns)
        return run_experts(hidden, ids, weights, self.gate_up.weight, self.down.weight, slots=slots)

    def needs_one_turn(self, ids: Tensor) -> bool:
        """Whether all the experts of ids [T, k] are summed within one launch."""
        return tiles.decodes(*ids.shape)

    def every_way(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Tensor]:
        """The result of each shipped tile that can take this many tokens."""
        for tile in tiles.shipped(tiles.describe(hidden.device)):
            if not tile.decodes or len(hidden) <= tile.tokens:
                yield run_experts(hidden, ids, weights, self.gate_up.weight, self.down.weight, TilePlan(tile, tile))


class TritonLinear(nn.Module):
    """x [..., K] times a packed weight [N, K], plus a bias [N]."""

    kernel = "triton"
    bias: Tensor | None

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.matrix = _Buffers(weight[None])
        self.register_buffer("bias", None if bias is None else bias.detach().contiguous())

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.moequant.linear(x, self.matrix.words, self.matrix.scales, self.bias, self.matrix.rows)
        return run_linear(x, self.matrix.weight, self.bias)

    def every_way(self, x: Tensor) -> Iterator[Tensor]:
        """The result of each shipped tile."""
        for tile in tiles.shipped(tiles.describe(x.device)):
            yield run_linear(x, self.matrix.weight, self.bias, tile)


class _Buffers(nn.Module):
    words: Tensor
    scales: Tensor

    def __init__(self, weight: PackedWeight, gated: bool = False) -> None:
        super().__init__()
        words, scales, self.rows, self.columns = repack(weight, gated)
        self.register_buffer("words", words)
        self.register_buffer("scales", scales)

    @property
    def weight(self) -> Repacked:
        return Repacked(self.words, self.scales, self.rows, self.columns)


def run_experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, gate_up: Repacked, down: Repacked, plan: TilePlan | None = None,
    slots: Slots | None = None,
) -> Tensor:  # fmt: skip
    if hidden.shape != (len(ids), gate_up.columns) or ids.shape != weights.shape:
        shapes = f"hidden {list(hidden.shape)}, ids {list(ids.shape)} and weights {list(weights.shape)}"
        raise ValueError(f"Experts of width {gate_up.columns} cannot take {shapes}.")
    if ids.numel() == 0:
        return hidden.new_zeros(hidden.shape)
    gpu, experts = tiles.describe(hidden.device), slots.experts if slots else len(down.words)
    plan = plan or tiles.for_experts(gpu, len(ids), ids.shape[1], experts, gate_up.strips, down.strips)
    regime = decode if plan.gate_up.decodes else grouped
    inputs = hidden.to(down.scales.dtype).contiguous(), ids.contiguous(), weights.contiguous()
    with torch.cuda.device_of(hidden):
        return regime.experts(*inputs, gate_up, down, plan, gpu, slots).to(hidden.dtype)


def run_linear(x: Tensor, weight: Repacked, bias: Tensor | None, tile: Tile | None = None) -> Tensor:
    if x.shape[-1] != weight.columns:
        raise ValueError(f"A weight of {weight.columns} columns cannot take an input of shape {list(x.shape)}.")
    if x.numel() == 0:
        return x.new_empty(*x.shape[:-1], weight.rows)
    tokens = x.reshape(-1, weight.columns).to(weight.scales.dtype).contiguous()
    gpu = tiles.describe(x.device)
    tile = tile or tiles.for_linear(gpu, len(tokens), weight.strips)
    with torch.cuda.device_of(x):
        out = (decode if tile.decodes else grouped).linear(tokens, weight, bias, tile, gpu)
    return out.to(x.dtype).view(*x.shape[:-1], weight.rows)


# To torch.compile each matmul is one opaque operator, so a new token count needs no new graph. Eager calls go round
# the operators, whose dispatch would add to the host time of every layer.


@torch.library.custom_op("moequant::experts", mutates_args=())
def _experts_operator(
    hidden: Tensor, ids: Tensor, weights: Tensor, gate_up_words: Tensor, gate_up_scales: Tensor, down_words: Tensor,
    down_scales: Tensor, inner: int,
) -> Tensor:  # fmt: skip
    gate_up = Repacked(gate_up_words, gate_up_scales, 2 * inner, hidden.shape[1])
    return run_experts(hidden, ids, weights, gate_up, Repacked(down_words, down_scales, hidden.shape[1], inner))


@torch.library.custom_op("moequant::linear", mutates_args=())
def _linear_operator(x: Tensor, words: Tensor, scales: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    return run_linear(x, Repacked(words, scales, rows, x.shape[-1]), bias)


_experts_operator.register_fake(lambda hidden, *rest: hidden.new_empty(hidden.shape))
_linear_operator.register_fake(lambda x, words, scales, bias, rows: x.new_empty(*x.shape[:-1], rows))
