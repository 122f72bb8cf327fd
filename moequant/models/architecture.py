"""A model's structure, from its config alone."""

import copy
import re
import sys
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeTopKRouter

from moequant.errors import MoequantError, brief
from moequant.kernels.activation import SWIGLU, Activation
from moequant.models.families import FAMILIES, VALUES, Family, unlisted_family
from moequant.models.input_scaled import InputScaledBlock
from moequant.models.wiring import ExpertMLP, LayerSpec, Site

# By the ends of a config's keys. Far past any real model, and short of what would take minutes to build or to list.
_LIMITS = {
    r"(hidden_|num_|n_)layers?|depth": 1024,
    r"experts": 4096,
    r"(hidden|intermediate|vocab)_size|_dim|_heads|_rank": 1 << 24,
}
# Left by training. They choose how a model is run and what it returns, not what it computes.
_WAYS_TO_RUN = (
    *("experts_implementation", "gradient_checkpointing"),
    *("return_dict", "output_attentions", "output_hidden_states"),
)
_ROUTED = re.compile("expert|router", re.IGNORECASE)  # in the name of a module
# How transformers marks experts that are not plain, with each flag's plain value and what the other means.
_PLAIN_EXPERTS = {
    "has_bias": (False, "biases"),
    "is_concatenated": (True, "gate and up interleaved"),
    "has_post_expert_norm": (False, "a norm on their output"),
    "is_transposed": (False, "transposed weights"),
}


def parsed_floats(config: dict[str, Any]) -> dict[str, Any]:
    """A copy, with numbers for what transformers saves as {"__float__": "Infinity"}."""
    parsed: dict[str, Any] = PreTrainedConfig._decode_special_floats(config)
    return parsed


class Architecture:
    """Names here are transformers' own, relative to a decoder layer: "mlp.experts", "self_attn.q_proj"."""

    def __init__(self, config: dict[str, Any], name: str = "this model") -> None:
        self.name = name
        model_type = str(config.get("model_type"))
        listed = FAMILIES.get(model_type)
        self._traits = traits = listed or Family(model_type)
        self.config = self._parse(dict(traits.native_defaults) | config, traits.native_type or model_type)
        self.skeleton = self.build()
        self.layers: list[nn.Module] = list(getattr(getattr(self.skeleton, "model", None), "layers", ()))

        found = [self._find_experts(layer) for layer in self.layers]
        self.moe_layers = [index for index, experts in enumerate(found) if experts]
        if not self.moe_layers and any(_ROUTED.search(name) for name, _ in self.skeleton.named_modules()):
            raise MoequantError(f"{name} ({model_type}) is not supported: its experts are not stacked SwiGLU ones")
        if not self.moe_layers:
            raise MoequantError(
                f"{name} ({model_type}) is a dense model, with no routed experts; use a tool such as llm-compressor"
            )
        self.experts = str(found[self.moe_layers[0]])
        self.block = self.experts.rpartition(".")[0]
        layer = self.layers[self.moe_layers[0]]
        self._require_plain_experts(layer.get_submodule(self.experts), model_type)
        self.family = listed or self._unlisted(model_type)
        shape = layer.get_parameter(f"{self.experts}.down_proj").shape
        self.num_experts, self.hidden_size, self.expert_width = shape
        self.top_k: int = getattr(self.config, "num_experts_per_tok", 0)
        if not isinstance(self.top_k, int) or not 1 <= self.top_k <= self.num_experts:
            raise MoequantError(f"{name} is not supported: num_experts_per_tok must be from 1 to {self.num_experts}")
        self.context: int = getattr(self.config, "max_position_embeddings", sys.maxsize) or 0  # in tokens
        self._require_usable_settings()
        self.router = self._find_router(layer)
        self.gate_up = f"{self.experts}.{'gate_up_proj' if traits.activation.gated else 'up_proj'}"
        self.down = f"{self.experts}.down_proj"

    def build(self, dtype: torch.dtype = torch.float32) -> Any:
        """A fresh transformers model with no storage behind its tensors."""
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
                if self._traits.scales_expert_input:
                    InputScaledBlock.install(model)
                if self._traits.softmax_router:
                    self._install_softmax_routers(model)
        except Exception as error:  # its classes take the config on trust, and fail in every way
            reason = brief(error)
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
                reason = f"it has no text-only causal class for {self.config.model_type}"
            raise MoequantError(f"transformers cannot build {self.name} as a language model: {reason}") from error
        return model.eval().requires_grad_(False)

    @cached_property
    def specs(self) -> list[LayerSpec]:
        """The wiring of each layer."""
        experts = ExpertMLP(self.num_experts, self.expert_width, self.family.activation)
        return [
            LayerSpec(self._sites(layer), experts if index in self.moe_layers else None)
            for index, layer in enumerate(self.layers)
        ]

    @cached_property
    def non_layer_tensors(self) -> dict[str, torch.Tensor]:
        """With shapes and no storage, by transformers' full name."""
        return {name: each for name, each in self.skeleton.state_dict().items() if not name.startswith("model.layers.")}

    def prev_op_rows(self, index: int, site: Site) -> torch.Tensor:
        """For each channel of a site, the row of its prev_op that it comes from. Query heads share value heads."""
        layer = self.layers[index]
        rows = torch.arange(len(layer.get_parameter(f"{site.prev_op}.weight")))
        if site.prev_op != VALUES:
            return rows
        heads = rows.view(self.config.num_key_value_heads, -1)
        return heads.repeat_interleave(self.config.num_attention_heads // len(heads), dim=0).flatten()

    def dense_shapes(self, index: int) -> dict[str, torch.Size]:
        """The matrices of one layer that `--dense-bits` covers, by module."""
        linears = [linear for site in self.specs[index].sites for linear in site.linears]
        return {linear: self.layers[index].get_parameter(f"{linear}.weight").shape for linear in linears}

    def _sites(self, layer: nn.Module) -> tuple[Site, ...]:
        # A shared expert may have a width of zero, and then has nothing to quantize.
        empty = {name.removesuffix(".weight") for name, weight in layer.named_parameters() if not weight.numel()}
        modules = dict(layer.named_modules()).keys() - empty
        # Clipped values do not commute with a scale or a rotation.
        foldable = modules - {VALUES} if getattr(self.config, "clip_qkv", None) else modules

        def present(names: tuple[str, ...]) -> tuple[str, ...]:
            named = (name.format(block=self.block, router=self.router) for name in names)
            return tuple(name for name in named if name in modules)

        sites = []
        for site in self.family.sites:
            prev_op = next((name for name in present((site.prev_op or "none",)) if name in foldable), None)
            sites.append(Site(prev_op, present(site.linears), present(site.unquantized), site.feeds))
        return tuple(site for site in sites if site.linears or site.feeds == "mlp")

    def _parse(self, config: dict[str, Any], model_type: str) -> Any:
        if model_type not in CONFIG_MAPPING:
            raise MoequantError(f"{self.name} has the model type {model_type}, which transformers has no class for")
        settings = parsed_floats(config)
        for level in (settings, *(part for key, part in settings.items() if key.endswith("_config"))):
            if isinstance(level, dict):
                self._require_within_limits(level)
        for level in (settings, settings.get("text_config") or {}):
            for key in ("quantization_config", "auto_map", *_WAYS_TO_RUN):
                level.pop(key, None)
            if level.get("attn_implementation") != "eager":  # the others are speed-ups, which may not be installed
                level.pop("attn_implementation", None)
        del settings["model_type"]
        try:
            parsed = CONFIG_MAPPING[model_type].from_dict(settings).get_text_config()
        except Exception as error:  # its validators raise classes of their own
            raise MoequantError(f"the config of {self.name} is not valid: {' '.join(str(error).split())}") from error
        parsed.output_router_logits = False  # a training setting, which would add a loss to every call
        return parsed

    def _require_usable_settings(self) -> None:
        """Those that transformers takes on trust, until the first token fails."""
        config, fault = self.config, None
        is_greedy = config.model_type == "deepseek_v2" and config.topk_method == "greedy"
        if self.family.listed and hasattr(config, "n_group") and not is_greedy:
            groups, kept = config.n_group or 0, config.topk_group or 0
            if not 1 <= kept <= groups or self.num_experts % groups:
                fault = f"n_group must divide the {self.num_experts} experts, and topk_group be from 1 to n_group"
        if self.context < 2:
            fault = "max_position_embeddings must be at least 2"
        if fault:
            raise MoequantError(f"the config of {self.name} is not valid: {fault}")

    def _require_within_limits(self, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            for ending, limit in _LIMITS.items():
                if isinstance(value, int) and value > limit and re.search(f"({ending})$", key):
                    raise MoequantError(f"the config of {self.name} sets {key} to {value}; the limit is {limit:,}")

    @staticmethod
    def _install_softmax_routers(model: Any) -> None:
        settings = SimpleNamespace(**vars(model.config), num_experts=model.config.n_routed_experts)
        for layer in model.model.layers[model.config.first_k_dense_replace :]:
            layer.mlp.gate = Qwen2MoeTopKRouter(settings).to(model.dtype)

    @staticmethod
    def _find_experts(layer: nn.Module) -> str | None:
        stacks = (name for name, weight in layer.named_parameters() if name.endswith(".down_proj") and weight.ndim == 3)
        return next((name.removesuffix(".down_proj") for name in stacks), None)

    def _find_router(self, layer: nn.Module) -> str:
        """By role: the experts' sibling that has one row for each of them."""
        for name, module in layer.get_submodule(self.block).named_children():
            if any(weight.shape == (self.num_experts, self.hidden_size) for weight in module.parameters()):
                return f"{self.block}.{name}"
        raise MoequantError(f"{self.name} is not supported: no router beside its experts has just one row for each")

    def _require_plain_experts(self, experts: nn.Module, model_type: str) -> None:
        activation = self._traits.activation
        flags = {"has_gate": (activation.gated, "no gate" if activation.gated else "a gate")} | _PLAIN_EXPERTS
        odd = [fault for flag, (plain, fault) in flags.items() if getattr(experts, flag, plain) != plain]
        gate = getattr(getattr(experts, "_apply_gate", None), "__name__", "")
        if activation == SWIGLU and gate != "_default_apply_gate":  # it may clamp beyond the values that are tried
            odd.append("a gate of its own")
        if not odd and not _computes(experts, activation):
            odd.append("another activation")
        if odd:
            raise MoequantError(
                f"{self.name} ({model_type}) is not supported: moequant calibrates, writes and runs only plain "
                f"{activation.name} experts, and these differ ({', '.join(odd)})"
            )

    def _unlisted(self, model_type: str) -> Family:
        rules = get_model_conversion_mapping(self.skeleton)
        family = unlisted_family(model_type, " ".join(pattern for rule in rules for pattern in rule.source_patterns))
        if family is None:
            raise MoequantError(
                f"{self.name} ({model_type}) is not supported: transformers has no rule for loading its experts one "
                "by one, so it would silently give a quantized copy random ones"
            )
        names = self.layers[self.moe_layers[0]].state_dict()
        targets = {target for rule in rules for target in rule.target_patterns if "experts" not in target} - {".mlp."}
        for target in sorted(target for target in targets if any(target in name for name in names)):
            raise MoequantError(f"{self.name} ({model_type}) is not supported: it stores {target} under another name")
        return family


def _computes(experts: Any, activation: Activation) -> bool:
    """Judged by results: transformers' activation may be a module or a function, under any name."""
    inputs = torch.linspace(-20, 20, 41, device="cpu").repeat(1, activation.projections)
    try:
        actual = experts._apply_gate(inputs) if activation.gated else experts.act_fn(inputs)
        return torch.allclose(actual, activation(inputs))
    except (AttributeError, RuntimeError, TypeError):  # it has none, has weights of its own, or takes other inputs
        return False
