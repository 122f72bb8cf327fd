"""GPTQ: round one column at a time, and let the columns still to come make up for its error.

This is the LDL form of the method (Chee et al. 2023, after Frantar et al. 2022). Column k is rounded not to its own
value but to that plus Σ_{j<k} Δ_j U_jk, where Δ is the error so far and U comes from `ldl.factor`.
"""

import torch
from torch import Tensor

from moequant.algorithms.ldl import LdlFactor, take_rows
from moequant.schemes.integer import IntegerLevels
from moequant.schemes.scheme import Levels, Params, Scheme
from moequant.system.first_use import is_trusted

_LEAF = 8  # columns rounded in a plain loop; all feedback over longer distances is a matmul


def gptq_round(weight: Tensor, params: Params, inputs: LdlFactor, scheme: Scheme) -> Tensor:
    """Levels [E, N, K], as floats, for weight [E, N, K] and fixed params."""
    levels, (scales, offsets) = scheme.levels, scheme.affine(params)
    if offsets is not None:  # moving a weight and its rounded value alike leaves the error as it is
        weight = weight - offsets.repeat_interleave(scheme.group_size, -1)
    leaf, round_leaf = _LEAF, _round_leaf
    if isinstance(levels, IntegerLevels) and is_trusted("rounding", _kernel_agrees, weight.device, levels):
        from moequant.kernels.gpu import rounding as gpu_rounding

        leaf, round_leaf = gpu_rounding.LEAF, gpu_rounding.round_leaf
    # Transposed, so that a column of the weight is a contiguous row of every expert.
    targets = take_rows(weight.mT.contiguous(), inputs.order)  # [E, K, N]; ends as the levels
    errors = targets.clone()  # starts as the weight and ends as Δ
    groups = inputs.order // scheme.group_size
    scales = scales.mT.contiguous()  # [E, G, N]
    experts = torch.arange(len(weight), device=weight.device)[:, None]
    for start in range(0, weight.shape[-1], leaf):
        stop = start + leaf
        span = slice(start, stop)
        steps = scales[experts, groups[:, span]]
        round_leaf(targets[:, span], errors[:, span], steps, inputs.feedback[:, span, span], levels)
        # As in a binary tree: each finished run of 2^n columns passes its error to the next run of that length.
        width = stop & -stop
        done, following = slice(stop - width, stop), slice(stop, stop + width)
        targets[:, following] += inputs.feedback[:, done, following].mT @ errors[:, done]
    return take_rows(targets, inputs.order.argsort(1)).mT


def _round_leaf(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, levels: Levels) -> None:
    """targets, errors and steps are [E, c, N]; feedback is [E, c, c]."""
    columns = zip(
        targets.split(1, 1), errors.split(1, 1), steps.split(1, 1), feedback[..., None].unbind(1), strict=True
    )
    for k, (target, error, step, spread) in enumerate(columns, 1):
        error.addcmul_(levels.round(target.div_(step), out=target), step, value=-1)
        targets[:, k:].addcmul_(spread[:, k:], error)


def _kernel_agrees(device: torch.device, levels: Levels) -> bool:
    """On small multiples of 1/8. Their sums are exact in any order, so every bit must agree, ties included."""
    from moequant.kernels.gpu import rounding as gpu_rounding

    generator, columns = torch.Generator().manual_seed(0), gpu_rounding.LEAF - 1

    def eighths(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, (2, *shape), generator=generator, device="cpu").to(device) / 8

    weight, steps = eighths(-32, 32, columns + 1, 11), eighths(-3, 3, columns, 11) * 2 + 1 / 8
    feedback = eighths(-1, 2, columns, columns).triu(1) + torch.eye(columns, device=device)
    results = []
    for round_leaf in (_round_leaf, gpu_rounding.round_leaf):
        results.append(torch.stack((weight, weight)))
        targets, errors = results[-1][:, :, 1:]
        round_leaf(targets, errors, steps, feedback, levels)
    return torch.equal(*results)
