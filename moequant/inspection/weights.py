"""The size of a model's weights as they are, and as `quantize` would write them."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.checkpoint.reader import Checkpoint
from moequant.formats.compressed_tensors import FORMAT
from moequant.formats.fp8 import is_fp8_config
from moequant.formats.registry import FORMATS
from moequant.formats.targets import HEAD
from moequant.inspection.structure import Structure
from moequant.models.rotated import Rotated, residual_obstacle
from moequant.models.source import ModelSource
from moequant.models.stored import StoredModel, disk_name
from moequant.models.written import as_written
from moequant.planning.footprint import language_model_size, passthrough_size
from moequant.planning.plan import Plan
from moequant.recipe import Recipe
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.scheme import Scheme

ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.")
_MXFP4 = IntegerScheme(4, 32)  # is as large, with scales of one byte


def has_weights(checkpoint: Checkpoint) -> bool:
    """Whether they can be looked at without a download."""
    path = Path(checkpoint.name).expanduser()
    return path.is_dir() and any(path.glob("*.safetensors"))


class Described(StoredModel):
    """A model that can be quantized. Without its weights, the config says what lies beside the language model."""

    def __init__(self, structure: Structure) -> None:
        assert structure.architecture
        super().__init__(structure.checkpoint, structure.architecture)
        self._extra = {"vision": structure.vision_parameters or 0, "mtp": structure.prediction_parameters}
        self._itemsize = structure.dtype.itemsize

    def passthrough_tensors(self) -> list[str]:
        if has_weights(self.checkpoint):
            return super().passthrough_tensors()
        return [part for part, count in self._extra.items() if count]

    def written(self, recipe: Recipe) -> ModelSource:
        """Granite is written as Mixtral, and rotating the residual stream unties a tied head."""
        written, rotate = as_written(self), recipe.stages.rotate
        if rotate and rotate.residual and not residual_obstacle(self):
            rotation = Rotation(self.architecture.hidden_size, rotate.seed)
            written = Rotated(written, rotation, False, rotate.seed, self.architecture.skeleton.device)
        return written

    def predicted_size(self, plan: Plan) -> int:
        is_local = has_weights(self.checkpoint)
        itemsize = self.checkpoint.dtype.itemsize if is_local else self._itemsize
        passthrough = passthrough_size(self) if is_local else sum(self._extra.values()) * itemsize
        return language_model_size(self.written(plan.recipe).architecture, plan, itemsize) + passthrough


def current_size(structure: Structure) -> int | None:
    """Bytes on disk: measured if the weights are here, else worked out from the config."""
    if has_weights(structure.checkpoint):
        return structure.checkpoint.tensors.size
    itemsize = structure.dtype.itemsize
    if not (sizes := stored_sizes(structure, itemsize)):
        return None
    in_layers = 1 if is_fp8_config(structure.checkpoint.quantization) else itemsize
    extra = (structure.vision_parameters or 0) * itemsize + structure.prediction_parameters * in_layers
    return sum(sizes.values()) + extra


def stored_sizes(structure: Structure, itemsize: int) -> dict[str, int] | None:
    """Bytes of each tensor of the language model as it is now. None if its quantization's layout is not known."""
    quantization = structure.checkpoint.quantization
    sizes = {name: tensor.numel() * itemsize for name, tensor in structure.tensors.items()}
    matrices = {name: tensor for name, tensor in structure.tensors.items() if _is_layer_matrix(name, tensor)}
    method = quantization.get("quant_method")
    if is_fp8_config(quantization):
        sizes |= {name: tensor.numel() for name, tensor in matrices.items()}
    elif method == "mxfp4":
        sizes |= {name: _MXFP4.nbytes(matrices[name].shape, 1) for name in structure.routed & matrices.keys()}
    elif _declares_schemes(quantization):
        scale = 1 if "fp4" in str(quantization.get("format")) else itemsize
        for name, scheme in declared_schemes(structure).items():
            sizes[name] = FORMATS[str(method)].nbytes(structure.tensors[name].shape, scheme, scale)
    elif quantization:
        return None
    return sizes or None


def declared_schemes(structure: Structure) -> dict[str, Scheme]:
    """The matrices that a compressed-tensors, awq or gptq config packs. As in vLLM, expert 0 speaks for its layer."""
    architecture, quantization = structure.architecture, structure.checkpoint.quantization
    if not architecture or not _declares_schemes(quantization):
        return {}
    schemes, layout = {}, FORMATS[quantization["quant_method"]]
    for name, tensor in structure.tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 3 and not architecture.refusal:
            # By its up projection: a config that excepts the router as "gate" does not mean gate_proj.
            module = f"{disk_name(architecture, name).rpartition('.')[0]}.0.{architecture.family.projections[-2]}"
        is_head = name == f"{HEAD}.weight"  # which engines quantize only if it is named
        if (is_head or _is_layer_matrix(name, tensor)) and (
            scheme := layout.declared(quantization, module, not is_head)
        ):
            schemes[name] = scheme
    return schemes


def _declares_schemes(quantization: dict[str, Any]) -> bool:
    if (method := quantization.get("quant_method")) == FORMAT.name:
        return bool(quantization.get("config_groups"))
    return method in ("awq", "gptq") and isinstance(quantization.get("bits"), int)


def _is_layer_matrix(name: str, tensor: Tensor) -> bool:
    return tensor.ndim > 1 and ".layers." in name and not ROUTER.search(name) and not re.search("conv|bias", name)
