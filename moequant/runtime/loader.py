"""A checkpoint as an ordinary transformers model whose weights stay packed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from moequant.checkpoint.hub import read_json
from moequant.checkpoint.reader import Checkpoint, Weight
from moequant.devices import choose_device
from moequant.errors import MoequantError
from moequant.kernels.dispatch import prepare_experts, prepare_linear
from moequant.models.architecture import Architecture
from moequant.models.assemble import fill, fill_buffers
from moequant.models.stored import StoredModel
from moequant.packing import PackedWeight
from moequant.progress import SILENT, Progress
from moequant.runtime.cpu_layers import streamline
from moequant.runtime.packed_model import PackedLanguageModel, PackedModel
from moequant.runtime.routers import prepare_router
from moequant.runtime.specialize import specialize


@torch.no_grad()
def load(path: str | Path, device: str | torch.device | None = None, *, progress: Progress = SILENT) -> Any:
    """Load a folder or a Hub model for inference, on the GPU if there is one. Unquantized weights load as they are."""
    device = choose_device(device)
    stored = StoredModel(Checkpoint(path))
    stored.used_tensors()  # a missing tensor shows now, not after minutes of loading
    architecture, dtype = stored.architecture, stored.checkpoint.dtype
    model = architecture.build(dtype)
    model.name_or_path = model.model.name_or_path = model.config.name_or_path = str(path)
    model.generation_config = _generation_config(stored.checkpoint)
    try:
        fill_buffers(model, device)
        _load_outer(model, stored, device)
        for index in progress.track(range(len(architecture.layers)), "Loading"):
            layer, weights = model.model.layers[index], stored.layer(index)
            _install_experts(layer, weights, architecture, dtype, device)
            _install_linears(layer, weights, dtype, device)
            fill(layer, weights, dtype, dtype, device)
            if index in architecture.moe_layers:
                prepare_router(layer.get_submodule(architecture.router), architecture.top_k)
    except torch.OutOfMemoryError as error:
        raise MoequantError(f"{path} does not fit in the free memory of {device}") from error
    if device.type == "cpu":
        streamline(model)
    for module in model.modules():
        module._is_hf_initialized = True  # or `init_weights` would draw the loaded ones anew
    specialize(model.model, PackedModel)
    specialize(model, PackedLanguageModel)
    return model.eval().requires_grad_(False)


def kernels_used(model: nn.Module) -> list[str]:
    """The backends that run the model's packed weights: cpu, triton or reference."""
    return sorted({kernel for module in model.modules() if isinstance(kernel := getattr(module, "kernel", None), str)})


def _load_outer(model: Any, stored: StoredModel, device: torch.device) -> None:
    dtype = stored.checkpoint.dtype
    weights = {name: each.to(dtype) if isinstance(each, Tensor) else each for name, each in stored.outer().items()}
    _install_linears(model, weights, dtype, device)
    fill(model, weights, dtype, dtype, device)
    if stored.is_tied:
        model.lm_head.weight = model.get_input_embeddings().weight


def _install_experts(
    layer: nn.Module, weights: dict[str, Weight], architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> None:
    """Replace the experts by a kernel's, if they are packed, and take them out of `weights`."""
    gate_up, down = weights.get(architecture.gate_up), weights.get(architecture.down)
    if isinstance(gate_up, PackedWeight) and isinstance(down, PackedWeight):
        del weights[architecture.gate_up], weights[architecture.down]
        experts = prepare_experts(_placed(gate_up, dtype, device), _placed(down, dtype, device))
        layer.set_submodule(architecture.experts, experts)


def _install_linears(parent: nn.Module, weights: dict[str, Weight], dtype: torch.dtype, device: torch.device) -> None:
    """Likewise for each plain Linear. A subclass, such as a router, has code of its own and is expanded."""
    for name, module in list(parent.named_modules()):
        weight = weights.get(f"{name}.weight")
        if isinstance(weight, PackedWeight) and type(module) is nn.Linear:
            del weights[f"{name}.weight"]
            stored_bias = weights.pop(f"{name}.bias", None)
            bias = stored_bias.to(device, dtype) if isinstance(stored_bias, Tensor) else None
            parent.set_submodule(name, prepare_linear(_placed(weight, dtype, device), bias))


def _placed(weight: PackedWeight, dtype: torch.dtype, device: torch.device) -> PackedWeight:
    """With its scales in the model's dtype, as vLLM casts them."""
    return PackedWeight(weight.words.to(device), weight.scales.to(device, dtype), weight.bits)


def _generation_config(checkpoint: Checkpoint) -> Any:
    file = checkpoint.folder / "generation_config.json"
    try:
        if file.is_file():
            return GenerationConfig.from_dict(read_json(file))
        return GenerationConfig.from_model_config(dict(checkpoint.config))
    except (TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise MoequantError(f"the generation settings of {checkpoint.name} are not valid: {reason}") from error
