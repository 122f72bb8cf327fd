"""A checkpoint as an ordinary transformers model whose weights stay packed."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moequant.checkpoint.reader import Checkpoint, Weight
from moequant.errors import MoequantError
from moequant.kernels.activation import Activation
from moequant.kernels.dispatch import prepare_experts, prepare_linear
from moequant.kernels.reference import ReferenceExperts, ReferenceLinear
from moequant.models.assemble import fill, fill_buffers
from moequant.models.stored import StoredModel
from moequant.progress import SILENT, Progress
from moequant.runtime.cpu_layers import streamline
from moequant.runtime.expert_cache.cache import ExpertCache
from moequant.runtime.generation_config import read_generation_config
from moequant.runtime.packed_model import PackedLanguageModel, PackedModel
from moequant.runtime.routers import prepare_router
from moequant.runtime.specialize import specialize
from moequant.schemes.packing import PackedWeight
from moequant.system.devices import choose_device
from moequant.system.sizes import parse_size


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
    loader = _Loader(stored, device)
    try:
        cache = None if cache_bytes is None else ExpertCache(cache_bytes, stored, loader.take_experts, device)
        model = loader.shell()
        for index in progress.track(range(len(stored.architecture.layers)), "Loading"):
            loader.fill_layer(model.model.layers[index], index, cache)
        if cache:
            cache.open(model)
    except torch.OutOfMemoryError as error:
        advice = "--expert-cache keeps the experts off it" if cache_bytes is None else "try a smaller --expert-cache"
        raise MoequantError(f"{path} does not fit in the free memory of {device}; {advice}") from error
    return loader.finish(model, cache)


@torch.no_grad()
def load_on_demand(stored: StoredModel, device: torch.device) -> Any:
    """The model of `load`, with each decoder layer loaded when it is called and dropped when it returns.

    On a GPU its matmuls are the reference's. Triton's would take minutes to compile for a few tokens, and `load`
    compares them with that same reference before it uses them.
    """
    loader = _Loader(stored, device)
    if device.type != "cpu":
        loader = replace(loader, make_experts=ReferenceExperts, make_linear=ReferenceLinear)
    model = loader.shell()
    shared = {id(model.model.config): model.model.config}

    def visit(index: int, blank: nn.Module, *args: Any, **kwargs: Any) -> Any:
        layer = copy.deepcopy(blank, dict(shared))
        loader.fill_layer(layer, index)
        loader.speed_up(model, layer)
        return layer(*args, **kwargs)

    blanks = copy.deepcopy(model.model.layers, dict(shared))
    loader.finish(model)
    for index, (layer, blank) in enumerate(zip(model.model.layers, blanks, strict=True)):
        layer.forward = partial(visit, index, blank)
    return model


def kernels_used(model: nn.Module) -> list[str]:
    """The backends that run the model's packed weights: cpu, triton or reference."""
    return sorted({kernel for module in model.modules() if isinstance(kernel := getattr(module, "kernel", None), str)})


@dataclass(frozen=True)
class _Loader:
    stored: StoredModel
    device: torch.device
    make_experts: Callable[[PackedWeight, PackedWeight, Activation], nn.Module] = prepare_experts
    make_linear: Callable[[PackedWeight, Tensor | None], nn.Module] = prepare_linear

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.checkpoint.dtype

    def shell(self) -> Any:
        """The model with all its weights but those of the decoder layers."""
        stored, dtype = self.stored, self.dtype
        model = stored.architecture.build(dtype)
        model.name_or_path = model.model.name_or_path = model.config.name_or_path = stored.checkpoint.name
        model.generation_config = read_generation_config(stored.checkpoint)
        fill_buffers(model, self.device)
        self._fill(model, {name: w.to(dtype) if isinstance(w, Tensor) else w for name, w in stored.non_layer().items()})
        if stored.is_tied:
            model.lm_head.weight = model.get_input_embeddings().weight
        return model

    def fill_layer(self, layer: nn.Module, index: int, cache: ExpertCache | None = None) -> None:
        architecture, weights = self.stored.architecture, self.stored.layer(index)
        if (experts := self.take_experts(weights)) is not None:
            layer.set_submodule(architecture.experts, cache.adopt(index, experts) if cache else experts)
        self._fill(layer, weights)
        if index in architecture.moe_layers:
            prepare_router(layer.get_submodule(architecture.router), architecture.top_k)

    def finish(self, model: Any, cache: ExpertCache | None = None) -> Any:
        model.expert_cache = cache
        self.speed_up(model, model)
        for module in model.modules():
            module._is_hf_initialized = True  # or `init_weights` would draw the loaded ones anew
        specialize(model.model, PackedModel)
        specialize(model, PackedLanguageModel)
        return model.eval().requires_grad_(False)

    def speed_up(self, model: Any, part: nn.Module) -> None:
        """Swap in the device's leaner modules. `part` is the model itself, or one of its layers."""
        if self.device.type == "cpu":
            streamline(model, part)

    def take_experts(self, weights: dict[str, Weight]) -> nn.Module | None:
        """A kernel's module for a layer's experts, if they are packed. They are taken out of `weights`."""
        architecture = self.stored.architecture
        gate_up, down = weights.get(architecture.gate_up), weights.get(architecture.down)
        if not isinstance(gate_up, PackedWeight) or not isinstance(down, PackedWeight):
            return None
        del weights[architecture.gate_up], weights[architecture.down]
        return self.make_experts(self._placed(gate_up), self._placed(down), architecture.family.activation)

    def _fill(self, parent: nn.Module, weights: dict[str, Weight]) -> None:
        """A plain Linear stays packed. A subclass, such as a router, has code of its own and is dequantized."""
        for name, module in list(parent.named_modules()):
            weight = weights.get(f"{name}.weight")
            if isinstance(weight, PackedWeight) and type(module) is nn.Linear:
                del weights[f"{name}.weight"]
                stored_bias = weights.pop(f"{name}.bias", None)
                bias = stored_bias.to(self.device, self.dtype) if isinstance(stored_bias, Tensor) else None
                parent.set_submodule(name, self.make_linear(self._placed(weight), bias))
        fill(parent, weights, self.dtype, self.dtype, self.device)

    def _placed(self, weight: PackedWeight) -> PackedWeight:
        """With its scales in the model's dtype, as vLLM casts them."""
        return weight.map(lambda each: each.to(self.device, self.dtype if each.is_floating_point() else None))
