"""Linear modules that read the same input, as one matmul and in no more memory."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from moequant.kernels.layer_dispatch import is_close


def join_linears(linears: list[Any], trial: Tensor) -> list[nn.Module]:
    """One module with their outputs side by side, whose weights they then share. Or, if they differ in kind, all."""
    is_plain = all(type(linear) is nn.Linear for linear in linears)
    is_packed = all(getattr(linear, "kernel", None) == "triton" for linear in linears)
    # The axis along which each tensor holds its rows. A packed weight is [1, strips of rows, ...].
    axes = {name: int(name.startswith("matrix.")) for name in linears[0].state_dict()}
    parts = [linear.state_dict(keep_vars=True) for linear in linears]
    kinds = [{name: (each.dtype, each.shape[axes.get(name, 0) + 1 :]) for name, each in part.items()} for part in parts]
    if not (is_plain or is_packed) or any(kind != kinds[0] for kind in kinds):
        return linears
    if any(each.is_inference() for part in parts for each in part.values()):  # which cannot take other data
        return linears
    tensors = {name: torch.cat([part[name] for part in parts], axis) for name, axis in axes.items()}
    joined = copy.deepcopy(linears[0])
    for name, tensor in joined.state_dict(keep_vars=True).items():
        tensor.data = tensors[name]
    if is_packed:
        joined.matrix.rows = sum(linear.matrix.rows for linear in linears)
    if not is_close(joined(trial), torch.cat([linear(trial) for linear in linears], -1)):  # a strip was padded
        return linears
    for name, axis in axes.items():
        views = tensors[name].split([part[name].shape[axis] for part in parts], axis)
        for part, view in zip(parts, views, strict=True):
            part[name].data = view
    return [joined]
