"""Our kernels as contenders: the shipped choice, and the candidates that only a timing can promote."""

import functools
from dataclasses import astuple
from types import ModuleType
from typing import NamedTuple

from moequant.kernels.gpu import decode, grouped, tiles
from moequant.kernels.gpu.modules import TritonExperts
from moequant.kernels.gpu.tiles import Tile, TilePlan
from scripts.gpu_checks.candidates import decode as lane_decode
from scripts.gpu_checks.candidates import streaming


class Candidate(NamedTuple):
    kernels: ModuleType  # with a function `experts`
    plan: TilePlan

    def __str__(self):
        tiles = " ".join(dict.fromkeys(str(astuple(tile)) for tile in self.plan[:2]))
        return f"{self.kernels.__name__.split('.', 2)[-1]} {tiles}"

    def run(self, layer, gpu, hidden, ids, weights):
        return self.kernels.experts(hidden, ids, weights, *layer, self.plan, gpu)


def _lane_tile(steps, warps, stages, registers):
    """Told of a register limit, ptxas uses it to issue loads early. Otherwise it asks for each just before its use."""
    return Tile(16, 8, 2 * steps, warps, stages, registers=registers)


def _sorted(kernels, *fields):
    return Candidate(kernels, TilePlan(Tile(*fields), Tile(*fields), overlaps=True, sort_parts=8))


# The two decode launches are independent, so each is varied beside the first tile of the other.
_GATE_UP = (2, 4, 2, 80), (4, 4, 1, 96), (2, 8, 1, 64), (2, 4, 1, 64), (1, 4, 2, 56), (1, 8, 2, 56), (2, 2, 2, 80)
_DOWN = (2, 16, 2, 128), (3, 16, 1, 128), (2, 8, 1, 80), (2, 8, 2, 128), (1, 32, 2, 64), (1, 16, 2, 64), (2, 4, 2, 128)
_ONE_WAVE = Tile(16, 8, 2, 4, 3)  # three stages, so that all the programs of one token fit on the card at once

# The fields are rows, tokens, blocks, warps, stages, narrower widths and registers.
CANDIDATES = [
    Candidate(decode, TilePlan(_ONE_WAVE, tiles.WIDE)),
    *(Candidate(lane_decode, TilePlan(_lane_tile(*each), _lane_tile(*_DOWN[0]))) for each in _GATE_UP),
    *(Candidate(lane_decode, TilePlan(_lane_tile(*_GATE_UP[0]), _lane_tile(*each))) for each in _DOWN[1:]),
    _sorted(streaming, 128, 8, 4, 4, 1, (), 112),
    _sorted(streaming, 64, 8, 2, 4, 1, (), 64),
    _sorted(streaming, 128, 16, 2, 4, 1, (8,), 96),
    _sorted(streaming, 128, 32, 2, 4, 1, (8, 16), 168),
    _sorted(grouped, 64, 16, 2, 4, 4),
    _sorted(grouped, 128, 16, 2, 4, 4),
    _sorted(grouped, 128, 16, 2, 8, 4),
    _sorted(grouped, 64, 32, 2, 4, 4, (16,)),
    _sorted(grouped, 128, 32, 2, 4, 3, (16,)),
    _sorted(grouped, 256, 32, 2, 8, 3, (16,)),
    _sorted(grouped, 128, 64, 2, 4, 3, (16, 32)),
    _sorted(grouped, 128, 64, 2, 8, 3, (16, 32)),
    _sorted(grouped, 128, 96, 2, 8, 3, (32, 64), 128),
    _sorted(grouped, 128, 96, 2, 4, 3, (32, 64)),
    _sorted(grouped, 128, 128, 2, 4, 3, (32, 64, 96)),
    _sorted(grouped, 256, 128, 2, 8, 4, (32, 64, 96)),
    _sorted(grouped, 256, 128, 2, 16, 4, (32, 64, 96)),
    _sorted(grouped, 128, 256, 2, 8, 3, (64, 128, 160, 192)),
]


class Moequant:
    """The tiles that users get."""

    def __init__(self, gate_up, down, vllm):
        self.module = TritonExperts(gate_up, down)

    def variants(self, tokens, top_k):
        return {"shipped": self.module}


class Candidates:
    """A slice of the candidates, each at the token counts where it could win."""

    def __init__(self, part, gate_up, down, vllm):
        module, self.part, self.gpu = TritonExperts(gate_up, down), part, tiles.describe(down.words.device)
        self.layer = module.gate_up.weight, module.down.weight

    def variants(self, tokens, top_k):
        gate_up, down = self.layer
        shipped = tiles.for_experts(self.gpu, tokens, top_k, len(down.words), gate_up.strips, down.strips).down
        return {
            str(each): functools.partial(each.run, self.layer, self.gpu)
            for each in CANDIDATES[self.part]
            if each.plan.down.decodes == shipped.decodes and 0.5 <= each.plan.down.tokens / shipped.tokens <= 4
        }
