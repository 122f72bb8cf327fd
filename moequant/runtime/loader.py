"""A checkpoint as an ordinary transformers model whose weights stay packed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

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
from moequant.runtime.expert_cache.cache import ExpertCache
from moequant.runtime.generation_config import read_generation_config
from moequant.runtime.packed_model import PackedLanguageModel, PackedModel
from moequant.runtime.routers import prepare_router
from moequant.runtime.specialize import specialize
from moequant.sizes import parse_size


@torch.no_grad()
def load(
    path: str | Path,
    device: str | torch.device | None = None,
    *,
    expert_cache: str | int | None = None,
    progress: Progress = SILENT,
) -> Any:
    """Load a folder or a Hub model for inference, on the GPU if there is one. Unquantized weights load as they are.

    With `expert_cache`, a size such as "8GB" or a number of bytes, the device holds only that much of the experts.
    """
    device = choose_device(device)
    cache_bytes = None if expert_cache is None else parse_size(expert_cache, "--expert-cache")
    stored = StoredModel(Checkpoint(path))
    stored.checkpoint.require_packed()
    stored.used_tensors()  # a missing tensor shows now, not after minutes of loading
    architecture, dtype = stored.architecture, stored.checkpoint.dtype
    model = architecture.build(dtype)
    model.name_or_path = model.model.name_or_path = model.config.name_or_path = str(path)
    model.generation_config = read_generation_config(stored.checkpoint)

    def take_experts(weights: dict[str, Weight]) -> nn.Module | None:
        return _take_experts(weights, architecture, dtype, device)

    try:
        cache = None if cache_bytes is None else ExpertCache(cache_bytes, stored, take_experts, device)
        fill_buffers(model, device)
        _load_outer(model, stored, device)
        for index in progress.track(range(len(architecture.layers)), "Loading"):
            layer, weights = model.model.layers[index], stored.layer(index)
            if (experts := take_experts(weights)) is not None:
                layer.set_submodule(architecture.experts, cache.adopt(index, experts) if cache else experts)
            _install_linears(layer, weights, dtype, device)
            fill(layer, weights, dtype, dtype, device)
            if index in architecture.moe_layers:
                prepare_router(layer.get_submodule(architecture.router), architecture.top_k)
        if cache:
            cache.open(model)
    except torch.OutOfMemoryError as error:
        advice = "--expert-cache keeps the experts off it" if cache_bytes is None else "try a smaller --expert-cache"
        raise MoequantError(f"{path} does not fit in the free memory of {device}; {advice}") from error
    model.expert_cache = cache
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


def _take_experts(
    weights: dict[str, Weight], architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> nn.Module | None:
    """A kernel's module for a layer's experts, if they are packed. They are taken out of `weights`."""
    gate_up, down = weights.get(architecture.gate_up), weights.get(architecture.down)
    if not isinstance(gate_up, PackedWeight) or not isinstance(down, PackedWeight):
        return None
    del weights[architecture.gate_up], weights[architecture.down]
    return prepare_experts(_placed(gate_up, dtype, device), _placed(down, dtype, device))


def _install_linears(parent: nn.Module, weights: dict[str, Weight], dtype: torch.dtype, device: torch.device) -> None:
    """Replace each plain Linear that is packed. A subclass, such as a router, has code of its own and is expanded."""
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
