"""How large a model's 4-bit copy will be, before any weight is read."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from moequant.checkpoint.formats import FORMAT, Scheme
from moequant.models.architecture import Architecture
from moequant.models.stored import StoredModel, disk_name, expert_modules
from moequant.plan import Plan

_HEADER_ENTRY = len('"model.layers.10.":{"dtype":"BF16","shape":[1024,128],"data_offsets":[1234567,1234567]},')
_SHAPE_TENSOR = 16  # bytes: each packed matrix stores its shape as two int64


def output_size(model: StoredModel, plan: Plan) -> int:
    """Bytes of the shards that `model`, as it is to be written, will take. Reads only the source's headers."""
    return language_model_size(model.architecture, plan, model.checkpoint.dtype.itemsize) + carried_size(model)


def carried_size(model: StoredModel) -> int:
    """Bytes of what is copied beside the language model. FP8 is decoded on the way."""
    entries, itemsize = model.checkpoint.tensors.entries, model.checkpoint.dtype.itemsize
    carried = [entries[name] for name in model.carried_tensors()]
    return sum(entry.size * (itemsize if entry.dtype.startswith("F8") else 1) for entry in carried)


def language_model_size(architecture: Architecture, plan: Plan, itemsize: int) -> int:
    """Bytes on disk, from the config alone. `itemsize` is that of the model's dtype."""
    headers = sum(_headers(architecture, plan, index) for index in range(len(architecture.layers)))
    return sum(tensor_sizes(architecture, plan, itemsize).values()) + headers


def tensor_sizes(architecture: Architecture, plan: Plan, itemsize: int) -> dict[str, int]:
    """Bytes of each tensor once quantized, by transformers' full name."""
    schemes = {
        f"model.layers.{index}.{name}": scheme
        for index in range(len(architecture.layers))
        for name, scheme in _schemes(architecture, plan, index).items()
    }
    return {
        name: packed_size(tensor.shape, schemes[name], itemsize) if name in schemes else tensor.numel() * itemsize
        for name, tensor in distinct_tensors(architecture.skeleton).items()
    }


def packed_size(shape: Sequence[int], scheme: Scheme, scale_itemsize: float) -> int:
    """Bytes of the codes and scales of a weight [..., N, K]."""
    count, group_size = math.prod(shape), scheme.group_size if scheme.group_size > 0 else shape[-1]
    return count * scheme.bits // 8 + int(count // group_size * scale_itemsize)


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint stores of a model: a tied head counts once."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _schemes(architecture: Architecture, plan: Plan, index: int) -> dict[str, Scheme]:
    schemes = {f"{module}.weight": plan.dense for module in architecture.dense_shapes(index)} if plan.dense else {}
    if index in architecture.moe_layers:
        schemes |= {architecture.gate_up: plan.experts, architecture.down: plan.experts}
    return schemes


def _headers(architecture: Architecture, plan: Plan, index: int) -> int:
    """What a layer's shard spends on describing its tensors. With small experts that passes 1%."""

    def modules(name: str) -> Iterator[str]:
        if name == architecture.down:
            for expert in range(architecture.num_experts):
                yield from expert_modules(architecture, expert)
        elif name != architecture.gate_up:
            yield disk_name(architecture, name).removesuffix(".weight")

    packed = _schemes(architecture, plan, index)
    plain = sum(_HEADER_ENTRY + len(name) for name in architecture.layers[index].state_dict() if name not in packed)
    each = _SHAPE_TENSOR + sum(_HEADER_ENTRY + len(f".{suffix}") for suffix in FORMAT.suffixes)
    return plain + sum(each + len(FORMAT.suffixes) * len(module) for name in packed for module in modules(name))
