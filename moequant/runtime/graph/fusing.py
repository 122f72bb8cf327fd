"""A twin of a model, on the same weights, with a fused module wherever one gives the results of the model's own.

A module's attributes suggest what it computes, and only a trial on random inputs decides. The model keeps its modules.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from moequant.kernels.layer_dispatch import Noise, is_close
from moequant.kernels.layer_reference import Norm
from moequant.runtime.graph.cache import CACHE, StepCache, Store
from moequant.runtime.graph.fused_modules import FusedAttention, FusedLayer, FusedLinear, FusedNorm, FusedRouter
from moequant.runtime.graph.joining import join_linears
from moequant.runtime.routers import KernelRouter

_PROJECTIONS = "q_proj", "k_proj", "v_proj"
_HEAD_NORMS = "q_norm", "k_norm"
_LAYER_NORMS = "input_layernorm", "post_attention_layernorm"
_MISMATCHES = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError  # it is of another kind
_SIZES = 1e-3, 1.0, 300.0  # of a trial's inputs: an epsilon shows in the first, and clipping in the last
_TRIAL_ATTENTION = "moequant_trial"


def twin(module: Any, **children: Any) -> Any:
    """A module with the same attributes, but for these children."""
    other = copy.copy(module)
    other._modules = module._modules | children
    return other


def fused_twin(model: Any) -> Any:
    return _fused(model, Noise(model.device, model.dtype))


def _fused(module: nn.Module, noise: Noise) -> nn.Module:
    if isinstance(module, KernelRouter):
        return FusedRouter(module)
    if type(module) is nn.Linear and module.weight.numel() and not module._forward_pre_hooks:
        return FusedLinear(module)
    children = {name: _fused(child, noise) for name, child in module.named_children()}
    if isinstance(module, nn.ModuleList):
        for layer, following in itertools.pairwise(children.values()):
            if isinstance(layer, FusedLayer) and isinstance(following, FusedLayer):
                layer.next_norm = following.norms[0]
    for attempt in (_as_norm, _as_attention, _as_layer):
        try:
            if fused := attempt(module, children, noise):
                return fused
        except torch.OutOfMemoryError:
            raise
        except _MISMATCHES:
            continue
    return twin(module, **children) if children else module


def _as_norm(own: Any, children: dict[str, Any], noise: Noise) -> FusedNorm | None:
    if children or [*own.state_dict()] != ["weight"] or own.weight.ndim != 1 or own.weight.dtype != noise.dtype:
        return None
    eps = own.variance_epsilon if hasattr(own, "variance_epsilon") else own.eps
    inputs = [(noise(2, len(own.weight)) + 1) * size for size in _SIZES]  # off centre, unlike a LayerNorm's output
    for norm in (Norm(own.weight, float(eps), offset) for offset in (False, True)):
        if is_close(norm(torch.stack(inputs)), own(torch.stack(inputs))):
            return FusedNorm(norm)
    return None


def _as_attention(own: Any, children: dict[str, Any], noise: Noise) -> FusedAttention | None:
    """Compares what each would hand to the attention function, and checks what the module does with the answer."""
    if children.keys() - set(_HEAD_NORMS) != {*_PROJECTIONS, "o_proj"} or own._parameters or not own.is_causal:
        return None
    norms = (children["q_norm"].norm, children["k_norm"].norm) if len(children) > 4 else None
    if norms and norms[0][1:] != norms[1][1:]:
        return None
    rows, tokens, config = 1, len(_SIZES), own.config
    hidden = torch.stack([noise(rows, config.hidden_size) * size for size in _SIZES], 1)
    turned = int(own.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    rotation = noise(rows, tokens, turned // 2).repeat(1, 1, 2), noise(rows, tokens, turned // 2).repeat(1, 1, 2)

    watched, trial = twin(own), _TrialCache(noise)
    watched.config = copy.copy(config)
    watched.config._attn_implementation_internal = _TRIAL_ATTENTION
    AttentionInterface.register(_TRIAL_ATTENTION, lambda *args, trial, **options: trial.attend(*args, **options))
    output, _ = watched(hidden, rotation, None, trial=trial, **{CACHE: trial})
    options = {name for name, value in trial.options.items() if value is not None}
    if options - {"dropout", "scaling", "sliding_window"} or not is_close(output, own.o_proj(trial.answer.flatten(2))):
        return None

    projections = [_fused(each, noise) for each in join_linears([own._modules[name] for name in _PROJECTIONS], hidden)]
    fused = FusedAttention(twin(own, **children), projections, norms, trial.heads[1].shape[1], trial.options["scaling"])
    store = Store(config)
    store.grow(rows * tokens)
    start = torch.zeros((), dtype=torch.int64, device=noise.device)
    queries, keys, values = fused.heads(hidden, rotation, StepCache(store, rows, tokens, start, is_prompt=True))
    by_token = zip((queries.transpose(0, 1), keys, values), trial.heads, strict=True)
    agrees = all(all(map(is_close, ours, theirs.permute(2, 0, 1, 3))) for ours, theirs in by_token)
    return fused if agrees else None


class _TrialCache:
    """Stands in for the cache and the attention function, late in a long sequence."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 1 << 20

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._stored = keys, values
        return keys, values

    def attend(self, _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any) -> Any:
        if key is not self._stored[0] or value is not self._stored[1]:
            raise ValueError("it changes what it reads from the cache")
        self.heads, self.options = (query, key, value), options
        self.answer = self._noise(*query.transpose(1, 2).shape)
        return self.answer, None


def _as_layer(own: Any, children: dict[str, Any], noise: Noise) -> FusedLayer | None:
    """Runs the layer with cheap functions for its four parts, which shows how it wires them."""
    [feed_forward] = children.keys() - {"self_attn", *_LAYER_NORMS}
    norms = children[_LAYER_NORMS[0]].norm, children[_LAYER_NORMS[1]].norm
    multiplier = float(getattr(own, "residual_multiplier", 1))
    parts: dict[str, Callable[..., Any]] = {
        "self_attn": lambda hidden_states, **_: (hidden_states.roll(1, -1), None),
        feed_forward: lambda hidden: hidden.roll(2, -1),
        **dict(zip(_LAYER_NORMS, (torch.sin, torch.cos), strict=True)),
    }
    hidden = noise(1, 3, len(norms[0].weight)).float()
    middle = hidden + hidden.sin().roll(1, -1) * multiplier
    expected = middle + middle.cos().roll(2, -1) * multiplier
    if own._parameters or not torch.allclose(twin(own, **parts)(hidden), expected, atol=1e-5):
        return None
    return FusedLayer(norms, children["self_attn"], children[feed_forward], multiplier)
