"""How large a model's 4-bit copy will be, before any weight is read."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from moequant.checkpoint.card import licence_header
from moequant.checkpoint.side_files import side_files
from moequant.checkpoint.tensor_files import Entry
from moequant.formats.targets import Part
from moequant.models.architecture import Architecture
from moequant.models.source import EMBEDDING, ModelSource
from moequant.models.stored import disk_name, expert_modules
from moequant.models.written import needs_head_copy
from moequant.planning.plan import Plan
from moequant.schemes.scheme import Scheme

_HEADER_ENTRY = len('"model.layers.10.":{"dtype":"BF16","shape":[1024,128],"data_offsets":[1234567,1234567]},')
# Upper limits, in bytes. A tensor is named in its shard's header and in the index.
_DESCRIPTION = 2 * len("language_model.model.layers.999.feed_forward.experts.999.down_proj.weight_packed") + 135
_REPORT = {"model": 12_000, "channel": 7, "shard": 200, "layer": 1_200, "dense matrix": 250, "expert": 210}
_USUAL_TEXTS = 4_000  # always set aside, so that a stated size does not move with the recipe or the data
_DATA_SOURCE = 350  # beside its name, which the manifest and the card each give twice
_IN_LAYER = re.compile(r"model\.layers\.\d+\.")
_ROUTED_EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")  # on disk


@dataclass(frozen=True)
class Sizes:
    """Bytes on disk: each tensor's data, the format's overhead, and the text that names it."""

    architecture: Architecture
    plan: Plan
    itemsize: int  # of the model's dtype
    plain: int  # the itemsize of what is not packed
    is_limit: bool = False  # then each name counts at its longest, and in the index too

    def of_model(self) -> int:
        """The language model, with the copy of a tied head if it must have one."""
        architecture, packed = self.architecture, {part: scheme for part, scheme in self.plan.schemes.items() if scheme}
        names = {name for part in packed for name in _tensor_names(architecture, part)}
        tensors = distinct_tensors(architecture.skeleton)
        total = sum(self._of_plain(name, tensor.shape) for name, tensor in tensors.items() if name not in names)
        total += sum(self.of_part(part, scheme) for part, scheme in packed.items())
        copies_head = needs_head_copy(architecture) and not is_head_copy_optional(architecture, self.plan)
        return total + self.of_plain_head() * copies_head

    def of_part(self, part: Part, scheme: Scheme | None) -> int:
        """Experts must have a scheme. Each of their matrices is stored by itself."""
        architecture, format = self.architecture, self.plan.format
        if not scheme:
            return self._of_plain(_tensor_names(architecture, part)[0], part.shape)
        shapes, modules = [part.shape], [disk_name(architecture, f"{part.module}.").rstrip(".")]
        if part.is_experts:
            shapes += [part.shape[::-1]] * (len(expert_modules(architecture, 0)) - 1)  # up, and any gate
            modules = [name for e in range(architecture.num_experts) for name in expert_modules(architecture, e)]
        data = sum(format.nbytes(shape, scheme, self.itemsize) + format.overhead(shape[1]) for shape in shapes)
        names = sum(self._of_name(f"{module}.{suffix}") for module in modules for suffix in format.suffixes)
        return data * len(modules) // len(shapes) + names

    def of_plain_head(self) -> int:
        return self.architecture.config.vocab_size * self.architecture.hidden_size * self.plain + _DESCRIPTION

    def _of_plain(self, name: str, shape: Sequence[int]) -> int:
        is_vector = math.prod(shape[:-1]) == 1  # which a family's rewrite may add, in the model's dtype
        data, in_layer = math.prod(shape) * max(self.plain, self.itemsize * is_vector), _IN_LAYER.match(name)
        return data + (self._of_name(name[in_layer.end() :]) if in_layer else _DESCRIPTION * self.is_limit)

    def _of_name(self, within_layer: str) -> int:
        """With small experts these pass 1% of a shard."""
        return _DESCRIPTION if self.is_limit else _HEADER_ENTRY + len(within_layer)


def size_limits(model: ModelSource, plan: Plan, from_config: bool = False) -> Sizes:
    """With `from_config`, no weights are looked at."""
    itemsize = model.checkpoint.dtype.itemsize
    return Sizes(model.architecture, plan, itemsize, itemsize if from_config else _plain_itemsize(model), is_limit=True)


def output_size(model: ModelSource, plan: Plan) -> int:
    """Bytes of the shards that `model`, as it is to be written, will take. Reads only the source's headers."""
    return language_model_size(model.architecture, plan, model.checkpoint.dtype.itemsize) + passthrough_size(model)


def folder_limit(model: ModelSource, plan: Plan) -> int:
    """Bytes that the whole output folder will not pass, with its tokenizer, manifest and card."""
    architecture, entries = model.architecture, model.checkpoint.tensors.entries
    limits, passthrough = size_limits(model, plan), model.passthrough_tensors()
    total = limits.of_model()
    # Some are wider than the others. The experts are always packed, so theirs does not matter.
    others = [entries[name] for name in model.used_tensors() if not _ROUTED_EXPERTS.search(name)]
    total += sum(max(0, _copied_size(entry, model) - math.prod(entry.shape) * limits.plain) for entry in others)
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


def is_head_copy_optional(architecture: Architecture, plan: Plan) -> bool:
    """A budget has better uses for those bytes, but only Mixtral has a config that makes SGLang refuse it then."""
    return bool(plan.budget) and architecture.config.model_type == "mixtral"


def stores_head_copy(model: ModelSource, plan: Plan) -> bool:
    is_needed = needs_head_copy(model.architecture)
    if is_needed and plan.budget and is_head_copy_optional(model.architecture, plan):
        return folder_limit(model, plan) + size_limits(model, plan).of_plain_head() <= plan.budget.size
    return is_needed


def passthrough_size(model: ModelSource) -> int:
    """Bytes of what is copied beside the language model."""
    return sum(_copied_size(model.checkpoint.tensors.entries[name], model) for name in model.passthrough_tensors())


def _copied_size(entry: Entry, model: ModelSource) -> int:
    """FP8 is dequantized on the way."""
    return entry.size * (model.checkpoint.dtype.itemsize if entry.dtype.startswith("F8") else 1)


def _plain_itemsize(model: ModelSource) -> int:
    """What is not packed keeps its dtype, which need not be the config's. The embedding speaks for it."""
    embedding = model.checkpoint.tensors.entries[model.non_layer_names[EMBEDDING]]
    return _copied_size(embedding, model) // math.prod(embedding.shape)


def language_model_size(architecture: Architecture, plan: Plan, itemsize: int) -> int:
    """Bytes on disk, from the config alone. `itemsize` is that of the model's dtype."""
    return Sizes(architecture, plan, itemsize, itemsize).of_model()


def tensor_sizes(architecture: Architecture, plan: Plan, itemsize: int) -> dict[str, int]:
    """Bytes of each tensor in an engine's memory once quantized, by transformers' full name."""
    schemes = {name: scheme for part, scheme in plan.schemes.items() for name in _tensor_names(architecture, part)}
    return {
        name: plan.format.nbytes(tensor.shape, scheme, itemsize)
        if (scheme := schemes.get(name))
        else tensor.numel() * itemsize
        for name, tensor in distinct_tensors(architecture.skeleton).items()
    }


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint stores of a model: a tied head counts once."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _tensor_names(architecture: Architecture, part: Part) -> list[str]:
    """transformers' full names."""
    names = [architecture.gate_up, architecture.down] if part.is_experts else [f"{part.module}.weight"]
    return names if part.layer is None else [f"model.layers.{part.layer}.{name}" for name in names]
