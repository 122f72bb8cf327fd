"""The CPU's backend. Few tokens go through torch's int4 matmul; many share the cost of dequantizing the weight."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from moequant.kernels import cpu_layout
from moequant.kernels.activation import SWIGLU, Activation
from moequant.kernels.cpu_layout import ROW_MULTIPLE, shuffle_columns
from moequant.kernels.slots import Slots, Turns, in_place
from moequant.schemes.packing import PackedWeight
from moequant.system.devices import compute_dtype

# The int4 matmul multiplies in FP32 and decodes the weight anew for every four tokens. Beyond this many tokens at
# 4 bits, and half as many at 8, dequantizing it once for a dense matmul is faster. That is for each thread: the matmul
# speeds up with them, and dequantizing hardly does.
DIRECT_TOKENS = 44
_MOST_THREADS = 4  # a cautious bound: it was measured on one thread and on two
_TILE_WEIGHTS = 1 << 21  # dequantized at once, so that they stay in the cache
_TILE_ROWS = 512  # but no fewer rows than this: each tile reads all the tokens again
_TOKEN_MULTIPLE = 4  # oneDNN compiles a kernel for each new token count
_CHUNK_TOKENS = 2048  # bounds the memory of a long prompt, whose every token is answered by several experts


class _Matrices(nn.Module):
    """A stack [E, N, K] in the layout of `cpu_layout`. Its buffers are integers, which no cast of a model touches."""

    strips: Tensor
    pairs: Tensor
    exact_scales: Tensor | None

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        _, self.rows, self.columns = weight.shape
        self.bits, self.width = weight.bits, cpu_layout.matmul_width() or ROW_MULTIPLE // 2
        self.group_size = _usable_group_size(weight)
        self.groups = self.columns // self.group_size
        self._direct_tokens = DIRECT_TOKENS * 4 // self.bits if cpu_layout.matmul_width() else 0
        self._padding = -self.rows % ROW_MULTIPLE
        if self._padding:
            weight = weight.map(lambda tensor: pad(tensor, (0, 0, 0, self._padding)))
        strips = cpu_layout.to_strips(weight, self.width)
        scales = weight.scales.repeat_interleave(weight.scheme.group_size // self.group_size, -1).mT.contiguous()
        pairs = cpu_layout.scales_and_zeros(scales, self.bits, self.width)
        self.register_buffer("strips", strips)
        self.register_buffer("pairs", pairs.view(torch.int32))
        self._scale_dtype = scales.dtype
        is_in_pairs = self.bits == 4 and scales.dtype == torch.bfloat16
        self.register_buffer("exact_scales", None if is_in_pairs else scales.view(torch.uint8))
        self.make_views()

    def make_views(self) -> None:
        """Made once: indexing would cost a decoding step as much as a small matmul does."""
        pairs = self.pairs.view(torch.bfloat16)
        if self.exact_scales is None:
            self._scales = pairs[..., 0].transpose(2, 3)  # [E, groups, nibbles, strips, width]
        else:
            self._scales = self.exact_scales.view(self._scale_dtype).unflatten(2, (8 // self.bits, -1, self.width))
        self._words = cpu_layout.by_position(self.strips, self.group_size)
        self._operands = [
            (matrix.view(-1, self.columns // 2), self.group_size, pair.flatten(1, 3))
            for matrix, pair in zip(self.strips, pairs, strict=True)
        ]

    def direct_tokens(self, dtype: torch.dtype) -> int:
        """How many tokens `direct` should take.

        The int4 matmul is fast in bf16 alone. Rounding fp16 inputs and scales to that is lost in the error of 4 bits,
        but is as large as that of 8.
        """
        is_fast = dtype == torch.bfloat16 or (dtype == torch.float16 and self.bits == 4)
        return self._direct_tokens * min(torch.get_num_threads(), _MOST_THREADS) if is_fast else 0

    def direct(self, inputs: Sequence[Tensor], experts: Sequence[int]) -> Tensor:
        """Each contiguous bf16 input [T_e, K] times its expert's matrix, joined as [sum of T_e, N]."""
        matmul, operands = torch._weight_int4pack_mm_for_cpu, self._operands
        parts = [matmul(x, *operands[expert]) for x, expert in zip(inputs, experts, strict=True)]
        out = cpu_layout.join_nibbles(torch.cat(parts) if len(parts) > 1 else parts[0], self.bits, self.width)
        return out[:, : self.rows] if self._padding else out

    def shuffled(self, x: Tensor) -> Tensor:
        """x [T, K] as `dequantized` takes it."""
        return shuffle_columns(x, self.groups).to(compute_dtype(x.dtype, x.device))

    def dequantized(self, x: Tensor, expert: int) -> Tensor:
        """A shuffled x [T, K] times one matrix, which is dequantized a tile at a time."""
        words, scales = self._words[expert], self._scales[expert]
        nibbles = 8 // self.bits
        step = max(_TILE_ROWS, _TILE_WEIGHTS // self.columns) // (nibbles * self.width)  # in strips
        if step >= words.shape[2]:
            out = x @ cpu_layout.dequantize(words, scales, self.bits, x.dtype)
        else:
            tiles = zip(words.split(step, 2), scales.split(step, 2), strict=True)
            parts = [x @ cpu_layout.dequantize(*tile, self.bits, x.dtype) for tile in tiles]
            out = torch.cat([part.unflatten(1, (nibbles, -1)) for part in parts], 2).flatten(1)
        return out[:, : self.rows] if self._padding else out


class CpuLinear(nn.Module):
    """x [..., K] times a packed weight [N, K], plus a bias [N]."""

    kernel = "cpu"
    bias: Tensor | None

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.matrix = _Matrices(weight[None])
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._matmul(x, self.matrix.direct_tokens(x.dtype))

    def every_way(self, x: Tensor) -> Iterator[Tensor]:
        return (self._matmul(x, limit) for limit in (self.matrix.direct_tokens(x.dtype), 0))

    def _matmul(self, x: Tensor, direct_tokens: int) -> Tensor:
        matrix, bias = self.matrix, self.bias
        if x.shape[-1] != matrix.columns:
            raise ValueError(f"A weight of {matrix.columns} columns cannot take an input of shape {list(x.shape)}.")
        tokens = x.reshape(-1, matrix.columns)
        if 0 < tokens.shape[0] <= direct_tokens:
            out = matrix.direct([tokens.bfloat16().contiguous()], [0])
        else:
            out = matrix.dequantized(matrix.shuffled(tokens), 0)
        return (out if bias is None else out + bias).to(x.dtype).contiguous().view(*x.shape[:-1], matrix.rows)


class CpuExperts(nn.Module):
    """Takes the arguments of `ReferenceExperts`."""

    kernel = "cpu"

    def __init__(self, gate_up: PackedWeight, down: PackedWeight, activation: Activation = SWIGLU) -> None:
        super().__init__()
        self.down, self.activation = _Matrices(down), activation
        # With their rows shuffled, gate and up give the dequantized down its input in the order that it takes.
        rows = torch.arange(gate_up.shape[1], device="cpu").view(activation.projections, -1)
        rows = shuffle_columns(rows, self.down.groups).flatten()
        self.gate_up = _Matrices(gate_up.map(lambda tensor: tensor.index_select(1, rows)))

    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor, slots: Slots | None = None) -> Tensor:
        """The weighted sum [T, H] of each token's experts, from hidden [T, H], ids [T, k] and weights [T, k]."""
        tokens, top_k = ids.shape
        direct_tokens, turns = self.down.direct_tokens(hidden.dtype), slots.turns if slots else in_place
        if tokens == 1 and direct_tokens:
            chosen = ids.tolist()[0]
            for turn in turns(slots.needed if slots else chosen):  # only one: every cache holds a token's experts
                answers = self._direct([hidden.bfloat16().contiguous()] * top_k, [turn[e] for e in chosen], [1] * top_k)
            return torch.mm(weights.float(), answers.float()).to(hidden.dtype)
        if tokens == 0:
            return torch.zeros_like(hidden)
        if tokens <= _CHUNK_TOKENS:
            return self._grouped(hidden, ids, weights, direct_tokens, turns)
        chunks = zip(*(each.split(_CHUNK_TOKENS) for each in (hidden, ids, weights)), strict=True)
        return torch.cat([self._grouped(x, chosen, gates, direct_tokens, turns) for x, chosen, gates in chunks])

    def every_way(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self(hidden, ids, weights), self._grouped(hidden, ids, weights, 0, in_place)

    def _grouped(self, hidden: Tensor, ids: Tensor, weights: Tensor, direct_tokens: int, turns: Turns) -> Tensor:
        """Each expert answers all its tokens at once. In each turn those that have few go first, then the busy ones."""
        top_k, flat_ids = ids.shape[1], ids.flatten()
        load = {expert: count for expert, count in enumerate(flat_ids.bincount().tolist()) if count}
        # By expert: the numbers of its (token, slot) pairs.
        pairs = dict(zip(load, flat_ids.argsort(stable=True).split_with_sizes(list(load.values())), strict=True))
        shuffled = self.gate_up.shuffled(hidden) if max(load.values()) > direct_tokens else hidden
        answers = hidden.new_empty(len(flat_ids), hidden.shape[1], dtype=compute_dtype(hidden.dtype, hidden.device))
        order, start = [], 0  # the pairs, as their answers come

        for turn in turns(list(load)):
            if few := [expert for expert in turn if load[expert] <= direct_tokens]:
                order.append(torch.cat([pairs[expert] for expert in few]))
                counts = [load[expert] for expert in few]
                inputs = hidden.index_select(0, order[-1] // top_k).bfloat16().split_with_sizes(counts)
                answers[start : start + sum(counts)] = self._direct(inputs, [turn[expert] for expert in few], counts)
                start += sum(counts)
            for expert, slot in turn.items():
                if (count := load[expert]) > direct_tokens:
                    order.append(pairs[expert])
                    x = shuffled.index_select(0, pad(pairs[expert] // top_k, (0, -count % _TOKEN_MULTIPLE)))
                    inner = self.activation(self.gate_up.dequantized(x, slot))
                    answers[start : start + count] = self.down.dequantized(inner, slot)[:count]
                    start += count
        places = torch.cat(order).argsort().view(ids.shape)
        out = embedding_bag(places, answers, mode="sum", per_sample_weights=weights.to(answers.dtype))
        return out.to(hidden.dtype)

    def _direct(self, inputs: Sequence[Tensor], experts: list[int], counts: list[int]) -> Tensor:
        down = self.down
        inner = shuffle_columns(self.activation(self.gate_up.direct(inputs, experts)), down.group_size)
        return down.direct(inner.split_with_sizes(counts), experts)


def _usable_group_size(weight: PackedWeight) -> int:
    """A larger group, or one scale a row, is several groups with the same scale."""
    if weight.scheme.group_size % 32:
        raise NotImplementedError(f"it needs groups that are a multiple of 32, not {weight.scheme.group_size}")
    return math.gcd(weight.scheme.group_size, 128)
