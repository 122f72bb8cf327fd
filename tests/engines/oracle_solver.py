"""What auto-gptq's own solver makes of some matrices.

python -I oracle_solver.py PROBLEMS.pt RESULT.pt
"""

import sys

import torch
from auto_gptq.quantization import GPTQ

torch.cuda.synchronize = lambda: None  # it calls this even on a CPU


@torch.no_grad()
def solve(weight, rows, bits, group_size, act_order):
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.copy_(weight)
    solver = GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=True)
    solver.add_batch(rows, None)
    # Static groups take their scales from the source's weights, as ours do.
    solver.fasterquant(percdamp=0.01, group_size=group_size, actorder=act_order, static_groups=True)
    return layer.weight.data


if __name__ == "__main__":
    torch.save([solve(**problem) for problem in torch.load(sys.argv[1])], sys.argv[2])
