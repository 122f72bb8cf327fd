"""Our kernels as contenders: the shipped choice, and the other tiles worth timing."""

import functools
from dataclasses import astuple

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.modules import TritonExperts, run_experts
from moequant.kernels.gpu.tiles import Plan, Tile

GATE_UP = [
    Tile(16, 8, 2 * c, w, s, (), r)
    for c, w, s, r in [
        (4, 4, 1, 80),
        (4, 4, 1, None),
        (2, 8, 1, 48),
        (2, 8, 1, 64),
        (2, 4, 2, 80),
        (2, 4, 1, 64),
        (1, 4, 2, 48),
        (1, 8, 2, 48),
        (1, 16, 1, 32),
        (2, 2, 2, 80),
        (4, 2, 1, 96),
        (1, 4, 1, 40),
    ]
]
DOWN = [
    Tile(16, 8, 2 * c, w, s, (), r)
    for c, w, s, r in [
        (3, 16, 1, 64),
        (3, 16, 2, 128),
        (2, 8, 1, 64),
        (2, 8, 2, 96),
        (2, 16, 2, 96),
        (2, 16, 1, 64),
        (2, 32, 1, 64),
        (1, 32, 2, 64),
        (1, 16, 2, 64),
        (4, 8, 2, 128),
        (4, 16, 1, 96),
        (2, 4, 2, 96),
    ]
]
GROUPED = [
    Tile(*fields)
    for fields in [
        (64, 16, 2, 4, 3),
        (64, 16, 4, 4, 3),
        (128, 32, 4, 4, 3, (16,)),
        (128, 8, 4, 4, 1, (), 80, True),
        (64, 8, 2, 4, 1, (), 64, True),
        (128, 16, 2, 4, 1, (8,), 96, True),
        (256, 16, 4, 4, 1, (8,), 128, True),
        (128, 32, 2, 4, 1, (8, 16), 128, True),
        (256, 16, 2, 4, 3),
        (256, 32, 2, 4, 3, (16,)),
        (64, 16, 2, 4, 6),
        (128, 16, 2, 4, 4),
        (128, 16, 2, 8, 4),
        (256, 16, 2, 8, 3),
        (64, 32, 2, 4, 4, (16,)),
        (128, 32, 2, 4, 3, (16,)),
        (128, 32, 2, 8, 4, (16,)),
        (256, 32, 2, 8, 3, (16,)),
        (128, 64, 2, 4, 3, (16, 32)),
        (128, 64, 2, 8, 3, (16, 32)),
        (256, 64, 2, 8, 3, (16, 32), 128),
        (128, 96, 2, 8, 3, (32, 64), 128),
        (128, 96, 2, 4, 3, (32, 64)),
        (128, 128, 2, 4, 3, (32, 64, 96)),
        (128, 128, 2, 8, 2, (32, 64, 96), 128),
        (256, 128, 2, 8, 4, (32, 64, 96)),
        (256, 128, 2, 16, 4, (32, 64, 96)),
        (128, 256, 2, 8, 3, (64, 128, 160, 192)),
        (256, 160, 2, 8, 3, (32, 64, 96, 128)),
    ]
]


class Moequant:
    """The tiles that users get."""

    def __init__(self, gate_up, down, vllm):
        self.module = TritonExperts(gate_up, down)

    def variants(self, tokens, top_k):
        return {"shipped": self.module}


class Candidates:
    """A slice of the other tiles, each at the token counts where it could win."""

    def __init__(self, part, gate_up, down, vllm):
        module, self.part, self.gpu = TritonExperts(gate_up, down), part, tiles.describe(down.words.device)
        self.layer = module.gate_up.weight, module.down.weight

    def variants(self, tokens, top_k):
        gate_up, down = self.layer
        shipped = tiles.for_experts(self.gpu, tokens, top_k, len(down.words), gate_up.strips, down.strips)
        if shipped.down.decodes:  # its two launches are independent, so each is varied alone
            plans = [Plan(tile, shipped.down) for tile in GATE_UP[self.part]]
            plans += [Plan(shipped.gate_up, tile) for tile in DOWN[self.part]]
        else:
            width = shipped.down.tokens
            plans = [Plan(tile, tile) for tile in GROUPED[self.part] if width / 2 <= tile.tokens <= 4 * width]
        return {
            f"gate_up {astuple(plan.gate_up)} down {astuple(plan.down)}": functools.partial(self._run, plan)
            for plan in plans
        }

    def _run(self, plan, hidden, ids, weights):
        return run_experts(hidden, ids, weights, *self.layer, plan)
