"""What a config says of a model, whether or not moequant can quantize it."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture, parsed_floats
from moequant.models.families import FAMILIES
from moequant.planning.footprint import distinct_tensors

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_KS = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
_UNANNOUNCED_PREDICTION_LAYERS = {"qwen3_next": 1}  # in its checkpoints, but not in its config
_SHARED_EXPERT = re.compile(r"\.shared_(experts?|mlp)\.")


class LenientArchitecture(Architecture):
    """Notes why a model cannot be quantized where `Architecture` refuses it. Only its skeleton is whole then."""

    def __init__(self, config: dict[str, Any], name: str) -> None:
        self.refusal: str | None = None
        try:
            super().__init__(config, name)
        except MoequantError as error:
            if not hasattr(self, "skeleton"):
                raise
            self.refusal = str(error)


class Structure:
    """`architecture` is None if transformers has no class for the model; only the config's own numbers are left."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, name = checkpoint, checkpoint.name
        if not isinstance(checkpoint.config.get("model_type"), str):
            raise MoequantError(f"{name} is not a model's config: it has no model_type")
        self.model_type: str = checkpoint.config["model_type"]
        self.architecture: LenientArchitecture | None = None
        self.obstacle: str | None  # to quantizing it
        if self.model_type in CONFIG_MAPPING or self.model_type in FAMILIES:
            self.architecture = LenientArchitecture(checkpoint.config, name)
            self.obstacle = self.architecture.refusal
        else:
            self.obstacle = f"{name} has the model type {self.model_type}, which transformers has no class for"
        self.experts, self.top_k = self.number(*_EXPERT_COUNTS), self.number(*_TOP_KS)
        self.tensors = distinct_tensors(self.architecture.skeleton) if self.architecture else {}
        self.routed = {name for name, tensor in self.tensors.items() if self._is_routed(name, tensor)}
        self.is_moe = bool(self.routed) if self.architecture else (self.experts or 0) > 1
        if self.is_moe and self.top_k and self.experts and self.top_k > self.experts:
            raise MoequantError(f"the config of {name} is not valid: it picks {self.top_k} of {self.experts} experts")
        if self.is_moe and self.architecture and not self.architecture.moe_layers:
            self.obstacle = f"{name} ({self.model_type}) is not supported: its experts are not in the common layout"

    def setting(self, *keys: str) -> Any:
        """The first of the language model's settings that has a value."""
        raw = self.checkpoint.config
        levels = [level for level in (raw.get("text_config"), raw.get("ffn_config"), raw) if isinstance(level, dict)]
        parsed = [getattr(self.architecture.config, key, None) for key in keys] if self.architecture else []
        return next(filter(None, [*parsed, *(level.get(key) for level in levels for key in keys)]), None)

    def number(self, *keys: str) -> int | None:
        value = self.setting(*keys)
        return value if isinstance(value, int) and value > 0 else None

    @property
    def dtype(self) -> torch.dtype:
        """The config's, or bf16 if it names none."""
        dtype = getattr(torch, str(self.setting("dtype", "torch_dtype")).removeprefix("torch."), None)
        return dtype if isinstance(dtype, torch.dtype) else torch.bfloat16

    @property
    def expert_width(self) -> int | None:
        if self.architecture and hasattr(self.architecture, "expert_width"):
            return self.architecture.expert_width
        return self.number("moe_intermediate_size", "intermediate_size")

    def describe(self) -> dict[str, Any]:
        family = FAMILIES.get(self.model_type)
        moe_layers = {found[0] for name in self.routed if (found := re.search(r"\d+", name))}
        has_shared = any(_SHARED_EXPERT.search(name) for name in self.tensors)
        experts = {
            "moe_layers": len(moe_layers) if self.architecture else None,
            "experts": self.experts,
            "top_k": self.top_k,
            "shared_experts": self.number("n_shared_experts", "num_shared_experts") or int(has_shared),
            "expert_width": self.expert_width,
        }
        return {
            "name": self.checkpoint.name,
            "model_type": self.model_type,
            "family": family.name if family else self.model_type,
            "is_moe": self.is_moe,
            "layers": self.number("num_hidden_layers"),
            "hidden_size": self.number("hidden_size"),
            **(experts if self.is_moe else dict.fromkeys(experts)),
            "dtype": str(self.dtype).removeprefix("torch."),
            "parameters": self._parameters(),
        }

    @cached_property
    def vision_parameters(self) -> int | None:
        """None if there is a vision tower that transformers cannot build."""
        raw = self.checkpoint.config
        if not self.architecture or not raw.get("vision_config"):
            return 0
        settings = {key: value for key, value in parsed_floats(raw).items() if key != "quantization_config"}
        try:
            with torch.device("meta"):
                whole = AutoModelForImageTextToText.from_config(CONFIG_MAPPING[self.model_type].from_dict(settings))
        except Exception:  # its validators raise classes of their own
            return None
        named = whole.named_parameters()
        return _count(weight for name, weight in named if "language_model" not in name and "lm_head" not in name)

    @cached_property
    def prediction_parameters(self) -> int:
        """Of the multi-token-prediction layers, which transformers does not build. Each is like the last layer."""
        raw = self.checkpoint.config.get("text_config") or self.checkpoint.config  # a class's default is no evidence
        standalone = raw.get("num_nextn_predict_layers")
        count = standalone or raw.get("mtp_num_hidden_layers") or _UNANNOUNCED_PREDICTION_LAYERS.get(self.model_type)
        if not isinstance(count, int) or not self.architecture or not self.architecture.layers:
            return 0
        vocabulary, hidden = self._embedding.weight.shape
        own_ends = 2 * vocabulary * hidden if standalone else 0  # DeepSeek and GLM store an embedding and a head too
        joining = 2 * hidden * hidden + 3 * hidden  # a projection of [state, next embedding], and three norms
        return int(count * (_count(self.architecture.layers[-1].parameters()) + joining + own_ends))

    @property
    def _embedding(self) -> Any:
        assert self.architecture
        return self.architecture.skeleton.get_input_embeddings()

    def _parameters(self) -> dict[str, int | None]:
        if not self.architecture:
            return dict.fromkeys(("total", "active", "routed_experts", "embedding", "vision", "prediction_layers"))
        skeleton: nn.Module = self.architecture.skeleton
        language, routed = _count(skeleton.parameters()), _count(self.tensors[name] for name in self.routed)
        active = None if routed else language
        if routed and self.top_k and self.experts:
            active = language - routed + routed * self.top_k // self.experts
        return {
            "total": language + (self.vision_parameters or 0),
            "active": active,
            "routed_experts": routed,
            "embedding": _count(self._embedding.parameters()),
            "vision": self.vision_parameters,
            "prediction_layers": self.prediction_parameters,
        }

    def _is_routed(self, name: str, tensor: Tensor) -> bool:
        is_stack = tensor.ndim == 3 and len(tensor) == self.experts and "conv" not in name
        return is_stack or ".experts." in name


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
