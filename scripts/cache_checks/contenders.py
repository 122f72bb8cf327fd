"""Ways to run a model under a cap on its weights in memory. Each returns the model and the open files it reads from."""

import ctypes
from pathlib import Path

import accelerate
from torch import nn
from transformers import AutoModelForCausalLM

import moequant
from moequant.checkpoint.reader import Checkpoint
from moequant.kernels.slots import rebind
from moequant.models.stored import StoredModel


def resident(checkpoint):
    return moequant.load(checkpoint, "cpu"), []


def cached(checkpoint, size):
    model = moequant.load(checkpoint, "cpu", expert_cache=size)
    return model, [store.file for store in model.expert_cache.stores]


def accelerate_source(source, cap, folder):
    """What transformers offers. It would dequantize a 4-bit checkpoint to the same 16 bits."""
    checkpoint = Checkpoint(source)
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=checkpoint.dtype, device_map="auto", max_memory={"cpu": cap}, offload_folder=folder
    )
    return model, _opened(*checkpoint.folder.glob("*.safetensors"), *Path(folder).rglob("*"))


def accelerate_packed(checkpoint, cap, folder):
    """Our weights and kernels, with accelerate offloading the experts of as many layers as the cap requires."""
    model, architecture = moequant.load(checkpoint, "cpu"), StoredModel(Checkpoint(checkpoint)).architecture
    excess = model.get_memory_footprint() - cap
    for index in architecture.moe_layers:
        if excess > 0:
            layer = model.model.layers[index]
            experts = _Offloadable(layer.get_submodule(architecture.experts))
            excess -= sum(stack.nbytes for stack in experts.buffers())
            layer.set_submodule(architecture.experts, experts)
            accelerate.disk_offload(experts, f"{folder}/{index}", execution_device="cpu", offload_buffers=True)
    ctypes.CDLL(None).malloc_trim(0)  # the offloaded layers were in memory first, which is no fault of accelerate's
    return model, _opened(*Path(folder).rglob("*"))


class _Offloadable(nn.Module):
    """Owns a kernel's stacks, and lends them for one call: the kernel's views would keep them in memory."""

    def __init__(self, experts):
        super().__init__()
        for number, stack in enumerate(experts.buffers()):
            self.register_buffer(f"stack{number}", stack)
        stubs = [stack[:1].clone() for stack in experts.buffers()]
        self._bound_to = lambda stacks: rebind(experts, stacks or stubs)
        self._bound_to(None)

    def forward(self, *inputs):
        out = self._bound_to(list(self.buffers()))(*inputs)
        self._bound_to(None)
        return out


def _opened(*paths):
    return [path.open("rb") for path in paths if path.is_file() and path.stat().st_size]
