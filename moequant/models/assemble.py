"""Putting weights into modules that were built without storage."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moequant.checkpoint.reader import Weight
from moequant.schemes.packing import PackedWeight


def fill(
    module: nn.Module, weights: Mapping[str, Weight], stored: torch.dtype, compute: torch.dtype, device: torch.device
) -> None:
    """Assign weights, dequantizing packed ones. A tensor kept wider than the model's dtype, `stored`, stays wider."""
    tensors = {}
    for name, weight in weights.items():
        if isinstance(weight, PackedWeight):
            tensors[name] = _dequantized(weight, stored, compute, device)
        elif weight.is_floating_point() and (weight.itemsize <= stored.itemsize or weight.ndim == 3):
            tensors[name] = weight.to(device, compute)
        else:
            tensors[name] = weight.to(device)
    module.load_state_dict(tensors, strict=False, assign=True)
    for name in {name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.itemsize > compute.itemsize}:
        owner = module.get_submodule(name)
        if isinstance(getattr(owner, "weight", None), Tensor) and f"{name}.weight" in tensors:
            _widen(owner, compute)


def route_in_fp32(router: nn.Module) -> None:
    """Make one of transformers' routers compute in FP32. Its logits and weights come out in FP32."""
    _widen(router, None)


def fill_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no checkpoint stores, such as rotary frequencies."""
    for module in model.modules():
        if module._non_persistent_buffers_set and not any(module.parameters(recurse=False)):
            module.to_empty(device=device, recurse=False)
            model._init_weights(module)


def _dequantized(weight: PackedWeight, stored: torch.dtype, compute: torch.dtype, device: torch.device) -> Tensor:
    if len(weight.shape) == 2:
        return weight.to(device).dequantize(stored).to(compute)
    stack = torch.empty(weight.shape, dtype=compute, device=device)
    for expert, matrix in enumerate(stack):  # one at a time, or the temporaries would rival the layer
        matrix.copy_(weight[expert].to(device).dequantize(stored))
    return stack


def _widen(module: nn.Module, output_dtype: torch.dtype | None) -> None:
    def narrow(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        return output.to(output_dtype) if isinstance(output, Tensor) else output

    module.float()
    module.register_forward_pre_hook(lambda _, inputs: tuple(x.float() if x.is_floating_point() else x for x in inputs))
    if output_dtype:
        module.register_forward_hook(narrow)
