"""A checkpoint on disk, plain, FP8 or quantized, read one weight at a time."""

import contextlib
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moequant.checkpoint.adapters import require_merged
from moequant.checkpoint.hub import fetch_config, fetch_folder, local_folder
from moequant.checkpoint.spellings import is_base_model, use_usual_names
from moequant.checkpoint.stale_config import PLAIN_DTYPES, has_own_head, is_leftover, with_setting
from moequant.checkpoint.tensor_files import TensorFiles
from moequant.errors import MoequantError
from moequant.formats import fp8
from moequant.formats.base import Format
from moequant.formats.quantization_config import require_well_formed
from moequant.formats.registry import FORMATS
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Scheme
from moequant.system.devices import HOST

Weight = Tensor | PackedWeight
TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def is_finite(weight: Weight) -> bool:
    values = weight.scales if isinstance(weight, PackedWeight) else weight
    return not values.numel() or bool(torch.stack(values.aminmax()).isfinite().all())


class Checkpoint:
    """Opening one downloads its config alone; the weights are fetched when first needed."""

    def __init__(self, model: str | Path, config_file: Path | None = None, dequantize: bool = False) -> None:
        """`config_file` is for an output that is yet to be given its config.

        With `dequantize` no weight is read packed. A source is opened so, since what rewrites it needs plain tensors.
        """
        self.name, self._config_file, self._dequantizes = str(model), config_file, dequantize
        self.config = fetch_config(config_file or model)
        if not isinstance(self.config.get("text_config") or {}, dict):
            raise MoequantError(f"the text_config of {model} must be a JSON object")
        self.quantization: dict[str, Any] = self._setting("quantization_config") or {}
        require_well_formed(self.quantization, self.name)
        self._entry_point = self.config.pop("transformers_weights", None)  # an output has files of its own
        if not config_file and (self.is_quantized or self._setting("tie_word_embeddings")):
            with contextlib.suppress(MoequantError):  # faults of the files are told when the files are needed
                self._correct_config()

    @property
    def is_quantized(self) -> bool:
        """Whether it holds fewer than 8 bits a weight, or integers. FP8 counts as a source."""
        return bool(self.quantization) and not fp8.is_fp8_config(self.quantization)

    @cached_property
    def format(self) -> Format | None:
        if not self.is_quantized:
            return None
        method = self.quantization.get("quant_method")
        try:
            if method not in FORMATS:
                raise MoequantError(f"moequant reads {', '.join(FORMATS)} and FP8")
            FORMATS[method].check(self.quantization)
        except MoequantError as error:
            raise MoequantError(f"{self.name} is quantized with {method} and cannot be read: {error}") from error
        return FORMATS[method]

    @cached_property
    def packing_obstacle(self) -> str | None:
        """Why its quantized matrices are read as plain tensors, if they are."""
        return self.format.packing_obstacle(self.quantization) if self.format else None

    def require_packed(self) -> None:
        if self.packing_obstacle:
            raise MoequantError(
                f"{self.name} can be scored with `moequant eval`, but not run or verified: {self.packing_obstacle}, "
                "and moequant's kernels take symmetric 4- or 8-bit integer weights with 16-bit activations"
            )

    @cached_property
    def folder(self) -> Path:
        return fetch_folder(self.name)

    @cached_property
    def tensors(self) -> TensorFiles:
        tensors = self._open(self.folder)
        require_merged(tensors, self.name, is_from_hub=bool(self.revision))
        return tensors

    @property
    def short_name(self) -> str:
        """Its Hub name, or the last part of its path."""
        path = Path(self.name).expanduser()
        return Path(os.path.abspath(path)).name if path.exists() else self.name  # noqa: PTH100  (links are not followed)

    @property
    def default_output(self) -> str:
        """The folder that `quantize` writes when it is given none."""
        return f"{self.short_name.rpartition('/')[2]}-w4"

    @property
    def revision(self) -> str | None:
        """The Hub commit, if it came from there."""
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype that engines serve it in: the config's, else that of its largest float tensor."""
        name = self._setting("dtype") or self._setting("torch_dtype")
        if str(name) not in _DTYPES:
            if not (floats := [entry for entry in self.tensors.entries.values() if entry.dtype in PLAIN_DTYPES]):
                raise MoequantError(f"{self.name} holds no bf16, fp16 or fp32 tensor")
            name = PLAIN_DTYPES[max(floats, key=lambda entry: entry.size).dtype]
        return _DTYPES[name]

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in TOKENIZER_FILES)

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

        # Without its files, transformers would build an empty tokenizer and say nothing.
        if not self.has_tokenizer:
            raise MoequantError(f"{self.name} has no tokenizer files")
        # A model type that transformers has no class for cannot pick the tokenizer, and its config may not parse.
        config = None if self.config.get("model_type") in CONFIG_MAPPING else PreTrainedConfig()
        try:
            if config is None and self._config_file:
                config = AutoConfig.from_pretrained(self._config_file, trust_remote_code=False)
            return AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=trust_remote_code)
        except Exception as error:  # the tokenizers library raises no narrower class
            needs_trust = "trust_remote_code" in str(error)
            reason = "it runs the repository's own code; allow that with --trust-remote-code" if needs_trust else error
            raise MoequantError(f"cannot load the tokenizer of {self.name}: {reason}") from error

    def parts(self, name: str) -> list[str]:
        """The tensors on disk that make up the weight `name`; none if it is absent."""
        module, is_weight = name.removesuffix(".weight"), name.endswith(".weight")
        if self.format and self._has_no_scheme(name):
            candidates = [f"{module}.{suffix}" for suffix in (*self.format.suffixes, *self.format.other_suffixes)]
        elif self.format and is_weight and f"{module}.{self.format.marker}" in self.tensors:
            candidates = [f"{module}.{suffix}" for suffix in self.format.suffixes]
        elif name in self.tensors and self._may_be_scaled(name):
            candidates = [name, *(name + suffix for suffix in (*fp8.SCALE_SUFFIXES, fp8.ZERO_POINT_SUFFIX))]
        else:
            candidates = [name]
        return [candidate for candidate in candidates if candidate in self.tensors]

    def read(self, name: str, columns: int | None = None, device: torch.device = HOST) -> Weight:
        """One weight. FP8 is decoded. A quantized matrix needs its width given, and stays packed if it can.

        A plain or FP8 weight is read onto `device`.
        """
        module = name.removesuffix(".weight")
        if self.format and columns and (self._has_no_scheme(name) or (name not in self.tensors and self.parts(name))):
            try:
                return self._decode(self.format, module, columns)
            except MoequantError as error:
                raise MoequantError(f"{module} in {self.name} cannot be read: {error}") from error
        tensor = self.tensors.read(name, device)
        if self.format and columns and tensor.ndim == 2 and (declared := self._declared_by_name(module)):
            raise MoequantError(f"{self.name} stores {module} unquantized, but its config says {declared.name}")
        if columns and tensor.ndim > 1 and not tensor.is_floating_point():
            raise MoequantError(f"{self.name} stores {name} as {tensor.dtype}, which its config does not explain")
        try:
            return self._scaled(name, tensor)
        except MoequantError as error:
            raise MoequantError(f"{name} in {self.name} cannot be read: {error}") from error

    def _open(self, folder: Path) -> TensorFiles:
        tensors = TensorFiles(folder, entry_point=self._entry_point and str(self._entry_point))
        if not self.is_quantized:
            use_usual_names(tensors, is_tied=bool(self._setting("tie_word_embeddings")))
        return tensors

    def _correct_config(self) -> None:
        """Where its weights are at hand and contradict it."""
        if not (folder := local_folder(self.name)):
            return
        is_given = Path(self.name).expanduser().is_dir()  # else it is in the Hub's cache, and may be outdated
        tensors = self.tensors if is_given else self._open(folder)
        if self.is_quantized and is_leftover(self.quantization, tensors):
            self.config, self.quantization = with_setting(self.config, "quantization_config", None), {}
            vars(self).pop("tensors", None)  # they were opened as those of a quantized model
            tensors = self._open(folder)
        if is_base_model(tensors) and isinstance(classes := self.config.get("architectures"), list):
            self.config["architectures"] = [re.sub("(Text)?Model$", "ForCausalLM", str(name)) for name in classes]
        if not self.is_quantized and self._setting("tie_word_embeddings") and has_own_head(tensors):
            self.config = with_setting(self.config, "tie_word_embeddings", False)

    @cached_property
    def _has_no_scales(self) -> bool:
        """As when a whole model was cast to FP8 to save space."""
        return not self.quantization and not any("scale" in name for name in self.tensors.entries)

    def _may_be_scaled(self, name: str) -> bool:
        """A script that widens FP8 weights may leave their scales behind, applied or not."""
        return self.tensors.entries[name].is_fp8 or (not self.is_quantized and name.endswith((".weight", "_proj")))

    def _scaled(self, name: str, tensor: Tensor) -> Tensor:
        """The value of a tensor that may hold FP8 codes."""
        scales = [name + suffix for suffix in fp8.SCALE_SUFFIXES if name + suffix in self.tensors]
        if not self.tensors.entries[name].is_fp8:
            if not scales or not self._may_be_scaled(name) or tensor.ndim < 2 or not tensor.is_floating_point():
                return tensor
            if not fp8.holds_fp8_codes(tensor):
                if self.quantization:  # engines would scale it once more
                    raise MoequantError(
                        f"it has a scale, {scales[0]}, but does not hold FP8 values; if the weights are decoded "
                        "already, remove quantization_config from config.json"
                    )
                return tensor
        if not scales and self._has_no_scales and fp8.looks_unscaled(tensor):
            return tensor.to(self.dtype)
        if len(scales) != 1:
            fault = f"has two scales, {' and '.join(scales)}" if scales else f"lacks its scale, {name}_scale_inv"
            raise MoequantError(f"it is stored in FP8 but {fault}")
        foreign = [
            part for suffix in fp8.FOREIGN_PARTS if (part := name.removesuffix("weight") + suffix) in self.tensors
        ]
        if (zeros := name + fp8.ZERO_POINT_SUFFIX) in self.tensors and self.tensors[zeros].float().any():
            foreign.append(zeros)
        if foreign:
            raise MoequantError(f"it is FP8 that needs {foreign[0]} beside its scale, and that is not decoded")
        return fp8.dequantize_fp8(tensor, self.tensors.read(scales[0], tensor.device), self.quantization, self.dtype)

    def _has_no_scheme(self, name: str) -> bool:
        return bool(self.packing_obstacle) and name.endswith(".weight") and f"{name}_scale" in self.tensors

    def _decode(self, format: Format, module: str, columns: int) -> Weight:
        def stored(suffix: str) -> Tensor:
            return self.tensors[f"{module}.{suffix}"]

        weight = format.read(
            self.quantization, module, stored, lambda each: f"{module}.{each}" in self.tensors, columns
        )
        if isinstance(weight, Tensor):
            return weight.to(self.dtype)
        return weight.dequantize(self.dtype) if self._dequantizes else weight

    def _declared_by_name(self, module: str) -> Scheme | None:
        """A target by class is left out: whether a module is a Linear differs between engines."""
        return self.format.declared(self.quantization, module, by_class=False) if self.format else None

    def _setting(self, key: str) -> Any:
        """A config value, which a multimodal model may keep under `text_config`."""
        return self.config.get(key) or (self.config.get("text_config") or {}).get(key)
