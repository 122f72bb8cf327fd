"""Our kernels as a contender: the shipped choice, and the other tiles worth timing."""

import functools
from dataclasses import astuple

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.modules import TritonExperts, run_experts
from moequant.kernels.gpu.tiles import Plan, Tile
from scripts.gpu_checks.compiling import compiling_for, inspect

# rows, tokens, blocks, warps, stages
DECODE = (16, 8, 2, 2, 4), (16, 8, 2, 4, 7), (16, 8, 2, 8, 7), (16, 8, 2, 16, 3)
STREAMING = (64, 16, 2, 4, 6), (128, 16, 2, 8, 4), (64, 32, 2, 4, 4), (128, 64, 2, 4, 3)
PREFILL = (128, 128, 2, 4, 2), (128, 128, 2, 8, 4), (256, 128, 1, 8, 5), (128, 256, 2, 8, 3)
CANDIDATES = [Tile(*fields) for fields in DECODE + STREAMING + PREFILL]


class Moequant:
    notes = "shipped: the tiles that users get"

    def __init__(self, gate_up, down, vllm):
        self.module, self.gpu = TritonExperts(gate_up, down), tiles.describe(down.words.device)
        self.layer = self.module.gate_up.weight, self.module.down.weight
        self.race_free = functools.cache(self._race_free)

    def variants(self, tokens, top_k):
        gate_up, down = self.layer
        shipped = tiles.for_experts(self.gpu, tokens, top_k, len(down.words), gate_up.strips, down.strips)
        known, width = [*tiles.shipped(self.gpu), *CANDIDATES], shipped.down.tokens
        plans = [Plan(t, t) for t in known if not t.decodes and width / 2 <= t.tokens <= 2 * width]
        plans = [plan for plan in plans if plan.down.blocks == 2 or self.race_free(plan)]
        if shipped.down.decodes:  # its two launches are independent, so each is varied alone
            plans += [Plan(t, shipped.down) for t in known if t.decodes]
            plans += [Plan(shipped.gate_up, t) for t in known if t.decodes]
        return {"shipped": self.module} | {
            f"gate_up {astuple(plan.gate_up)} down {astuple(plan.down)}": functools.partial(self._run, plan)
            for plan in plans
            if plan != shipped
        }

    def _run(self, plan, hidden, ids, weights):
        return run_experts(hidden, ids, weights, *self.layer, plan)

    def _race_free(self, plan):
        """A race may well give right answers when it is tested, so it is looked for in the machine code."""
        words, scales, _, hidden = self.layer[0]
        with compiling_for(self.gpu) as kernels:
            self._run(plan, scales.new_empty(1, hidden), words.new_empty(1, 1), scales.new_empty(1, 1).float())
        return not any(inspect(kernel)["races"] for kernel in kernels)
