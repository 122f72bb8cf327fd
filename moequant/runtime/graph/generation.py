"""Where transformers' `generate` hands its steps to a `Decoder`. The loop, and so every option of it, stays its own."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import DynamicCache, GenerationMixin
from transformers.utils import ModelOutput

from moequant.runtime.graph.cache import CACHE, KNOWN_LAYERS
from moequant.runtime.graph.decoder import Decoder
from moequant.runtime.graph.trial import tried_decoder
from moequant.runtime.specialize import specialize

_KNOWN_INPUTS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", CACHE}
_LOOP_OPTIONS = {"logits_processor", "stopping_criteria", "generation_config", "streamer", "synced_gpus", "tokenizer"}
_PLAIN = {bool, int, float}
_KNOWN_CODE = "torch.nn.", "transformers.", "moequant."


class GraphedGeneration:
    """For `specialize`. Greedy search and sampling replay CUDA graphs; all else runs as in transformers."""

    fuses_layers = True

    def _sample(self: Any, input_ids: Tensor, **options: Any) -> Any:
        with _serving(self, options) as decoder:
            result = super()._sample(input_ids, **options)  # type: ignore[misc]
            if decoder and options["generation_config"].return_dict_in_generate:
                decoder.copy_to(options[CACHE])
            return result

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        decoder = getattr(inputs.get(CACHE), "stands_for", None)
        if decoder is None:
            return super().__call__(*args, **inputs)  # type: ignore[misc]
        ids, positions = inputs["input_ids"], inputs["position_ids"]
        with _own_modes(ids.device):
            if decoder.has_prompt:
                return ModelOutput(logits=decoder.decode(ids, positions))
            return ModelOutput(logits=decoder.prefill(ids, positions, inputs.get("attention_mask")))


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.decoder: Decoder | None = None
        self.made_of: list[Any] = []  # the model's `_fingerprint` when the decoder was made


# Not kept in the model, which could then no longer be copied.
_states: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()


def add_graphs(stock: Any) -> None:
    """Give one of transformers' own models the graphs alone. It keeps all its kernels."""
    specialize(stock, GraphedGeneration)
    stock.fuses_layers = False


def uses_graphs(model: Any) -> bool:
    """Whether a request has found that the model's steps can be recorded."""
    return model in _states and _states[model].decoder is not None


@contextlib.contextmanager
def _serving(model: Any, options: dict[str, Any]) -> Iterator[Decoder | None]:
    """The decoder, if it may take this request. It serves one thread, and others meanwhile run eagerly."""
    state = _states.setdefault(model, _State())
    if not _is_plain_request(model, options) or not state.lock.acquire(blocking=False):
        yield None
        return
    cache, decoder = options[CACHE], None
    try:
        cache.stands_for = decoder = _current_decoder(model, state)  # the cache stays empty, and marks the loop's calls
        yield decoder
    finally:
        vars(cache).pop("stands_for", None)
        if decoder:
            decoder.finish()
        state.lock.release()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_plain_request(model: Any, options: dict[str, Any]) -> bool:
    cache: Any
    config, cache = options["generation_config"], options.get(CACHE)
    return (
        has_graphs(model.device)
        and getattr(model, "expert_cache", None) is None  # it decides on the host what to fetch
        and model.config._attn_implementation == "sdpa"
        and type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation
        and not (model.training or torch.is_autocast_enabled(model.device.type))
        and not (config.output_attentions or config.output_hidden_states or config.disable_compile)
        and not (
            config.is_assistant or config.prefill_chunk_size or config.cache_implementation not in (None, "dynamic")
        )
        and {name for name, value in options.items() if value is not None} <= _KNOWN_INPUTS | _LOOP_OPTIONS
        and options.get("position_ids") is not None
        and options["position_ids"].ndim == 2
        and type(cache) is DynamicCache
        and not getattr(cache, "_is_user_defined", False)
        and {type(layer) for layer in cache.layers} <= KNOWN_LAYERS
    )


def _current_decoder(model: Any, state: _State) -> Decoder | None:
    """A graph repeats kernels on addresses. It runs no hook, and would not notice a new module, weight or setting."""
    modules = _modules(model)
    if _has_hooks(modules):
        return None
    if _fingerprint(modules) != state.made_of:
        state.decoder, state.made_of = None, []
        if all(type(module).__module__.startswith(_KNOWN_CODE) for module in modules):  # an adapter has switches
            with _own_modes(model.device):
                state.decoder = tried_decoder(model)
        state.made_of = _fingerprint(modules)
    return state.decoder


def _modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, without the time that it takes to name them. Every request waits for this."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def _has_hooks(modules: list[nn.Module]) -> bool:
    """Those of transformers act only when outputs are asked for, and ours only cast."""
    hooks = [*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]
    for module in modules:
        if "forward" in module.__dict__:
            return True
        if module._forward_hooks or module._forward_pre_hooks:
            hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not all(getattr(hook, "__module__", "").startswith(_KNOWN_CODE) for hook in hooks)


def _fingerprint(modules: list[nn.Module]) -> list[Any]:
    tensors = [each for module in modules for held in (module._parameters, module._buffers) for each in held.values()]
    settings = [
        each for owner in (*modules, modules[0].config) for each in vars(owner).values() if type(each) in _PLAIN
    ]
    return [
        *map(id, modules),
        *map(type, modules),
        *(each.data_ptr() for each in tensors if each is not None),
        settings,
    ]


@contextlib.contextmanager
def _own_modes(device: torch.device) -> Iterator[None]:
    """What is made under a caller's inference mode could not be written to in a later request."""
    with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield
