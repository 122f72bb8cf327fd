"""How large a model's 4-bit copy will be, before any weight is read."""

import json
import math
import re
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from moequant.checkpoint.card import licence_header
from moequant.checkpoint.side_files import side_files
from moequant.checkpoint.tensor_files import Entry
from moequant.formats.compressed_tensors import FORMAT, Scheme
from moequant.models.architecture import Architecture
from moequant.models.source import EMBEDDING, ModelSource
from moequant.models.stored import disk_name, expert_modules
from moequant.models.written import needs_head_copy
from moequant.planning.plan import EXPERTS, HEAD, Plan

_HEADER_ENTRY = len('"model.layers.10.":{"dtype":"BF16","shape":[1024,128],"data_offsets":[1234567,1234567]},')
_SHAPE_TENSOR = 16  # bytes: each packed matrix stores its shape as two int64
# Upper limits, in bytes. A tensor is named in its shard's header and in the index.
_DESCRIPTION = 2 * len("language_model.model.layers.999.feed_forward.experts.999.down_proj.weight_packed") + 135
_REPORT = {"model": 12_000, "channel": 7, "shard": 200, "layer": 1_200, "dense matrix": 250, "expert": 210}
_USUAL_TEXTS = 4_000  # always set aside, so that a stated size does not move with the recipe or the data
_DATA_SOURCE = 350  # beside its name, which the manifest and the card each give twice
_ROUTED_EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")  # on disk


def output_size(model: ModelSource, plan: Plan) -> int:
    """Bytes of the shards that `model`, as it is to be written, will take. Reads only the source's headers."""
    return language_model_size(model.architecture, plan, model.checkpoint.dtype.itemsize) + passthrough_size(model)


def folder_limit(model: ModelSource, plan: Plan) -> int:
    """Bytes that the whole output folder will not pass, with its tokenizer, manifest and card."""
    architecture, entries = model.architecture, model.checkpoint.tensors.entries
    schemes, passthrough = _all_schemes(architecture, plan), model.passthrough_tensors()
    itemsize, plain = model.checkpoint.dtype.itemsize, plain_itemsize(model)
    tensors = distinct_tensors(architecture.skeleton)
    total = sum(packed_limit(tensor.shape, schemes.get(name), itemsize, plain) for name, tensor in tensors.items())
    ups = architecture.num_experts * len(architecture.moe_layers)  # stored apart from the gates
    total += ups * (_SHAPE_TENSOR + _DESCRIPTION * len(FORMAT.suffixes))
    # Some are wider than the others. The experts are always packed, so theirs does not matter.
    others = [entries[name] for name in model.used_tensors() if not _ROUTED_EXPERTS.search(name)]
    total += sum(max(0, _copied_size(entry, model) - math.prod(entry.shape) * plain) for entry in others)
    total += head_copy_size(architecture, plain) * (not is_head_copy_optional(architecture, plan))
    total += passthrough_size(model) + sum(_DESCRIPTION + 2 * len(name) for name in passthrough)
    total += sum(path.stat().st_size + _REPORT["shard"] for path in side_files(model.checkpoint)[0].values())
    counts = {
        "model": 1,
        "channel": architecture.hidden_size,
        "shard": len(architecture.layers) + 1 + passthrough_size(model) // 10**9 + bool(passthrough),
        "layer": len(architecture.layers),
        "dense matrix": sum(len(architecture.dense_shapes(index)) for index in range(len(architecture.layers))),
        "expert": (architecture.num_experts + plan.dropped) * len(architecture.moe_layers),
    }
    total += sum(_REPORT[key] * counts[key] for key in _REPORT)
    # What others wrote, and the output repeats, can be of any length.
    texts = len(json.dumps(plan.recipe.description)) + len(licence_header(model.checkpoint.folder))
    texts += sum(_DATA_SOURCE + 4 * len(json.dumps(name)) for name in plan.source_names)
    return total + len(json.dumps(model.config, indent=2)) + max(texts, _USUAL_TEXTS)


def head_copy_size(architecture: Architecture, itemsize: int) -> int:
    """Bytes of the copy of a tied head that SGLang needs, if it needs one."""
    shape = architecture.config.vocab_size, architecture.hidden_size
    return packed_limit(shape, None, itemsize, itemsize) if needs_head_copy(architecture) else 0


def is_head_copy_optional(architecture: Architecture, plan: Plan) -> bool:
    """A budget has better uses for those bytes, but only Mixtral has a config that makes SGLang refuse it then."""
    return bool(plan.budget) and architecture.config.model_type == "mixtral"


def stores_head_copy(model: ModelSource, plan: Plan) -> bool:
    size = head_copy_size(model.architecture, plain_itemsize(model))
    if size and plan.budget and is_head_copy_optional(model.architecture, plan):
        return folder_limit(model, plan) + size <= plan.budget.size
    return bool(size)


def packed_limit(shape: Sequence[int], scheme: Scheme | None, itemsize: int, plain: int) -> int:
    """A tensor's part of `folder_limit`. A stack [E, N, K] is stored as E matrices."""
    if not scheme:
        is_vector = math.prod(shape[:-1]) == 1  # which a family's rewrite may add, in the model's dtype
        return math.prod(shape) * max(plain, itemsize * is_vector) + _DESCRIPTION
    matrices = math.prod(shape[:-2])
    return packed_size(shape, scheme, itemsize) + matrices * (_SHAPE_TENSOR + _DESCRIPTION * len(FORMAT.suffixes))


def passthrough_size(model: ModelSource) -> int:
    """Bytes of what is copied beside the language model."""
    return sum(_copied_size(model.checkpoint.tensors.entries[name], model) for name in model.passthrough_tensors())


def _copied_size(entry: Entry, model: ModelSource) -> int:
    """FP8 is decoded on the way."""
    return entry.size * (model.checkpoint.dtype.itemsize if entry.dtype.startswith("F8") else 1)


def plain_itemsize(model: ModelSource) -> int:
    """What is not packed keeps its dtype, which need not be the config's. The embedding speaks for it."""
    embedding = model.checkpoint.tensors.entries[model.non_layer_names[EMBEDDING]]
    return _copied_size(embedding, model) // math.prod(embedding.shape)


def language_model_size(architecture: Architecture, plan: Plan, itemsize: int) -> int:
    """Bytes on disk, from the config alone. `itemsize` is that of the model's dtype."""
    headers = sum(_headers(architecture, plan, index) for index in range(len(architecture.layers)))
    head = 0 if is_head_copy_optional(architecture, plan) else head_copy_size(architecture, itemsize)
    return sum(tensor_sizes(architecture, plan, itemsize).values()) + headers + head


def tensor_sizes(architecture: Architecture, plan: Plan, itemsize: int) -> dict[str, int]:
    """Bytes of each tensor once quantized, by transformers' full name."""
    schemes = _all_schemes(architecture, plan)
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


def _all_schemes(architecture: Architecture, plan: Plan) -> dict[str, Scheme]:
    return ({f"{HEAD}.weight": plan.head} if plan.head else {}) | {
        f"model.layers.{index}.{name}": scheme
        for index in range(len(architecture.layers))
        for name, scheme in _schemes(architecture, plan, index).items()
    }


def _schemes(architecture: Architecture, plan: Plan, index: int) -> dict[str, Scheme]:
    modules = architecture.dense_shapes(index) if plan.dense or plan.chosen else {}
    schemes = {f"{module}.weight": plan.scheme(index, module) for module in modules}
    if index in architecture.moe_layers:
        schemes |= dict.fromkeys((architecture.gate_up, architecture.down), plan.scheme(index, EXPERTS))
    return {name: scheme for name, scheme in schemes.items() if scheme}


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
