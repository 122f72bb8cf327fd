"""The engines that answer lm-eval's requests. Each runs every model with the source's tokenizer and settings."""

import contextlib
import gc
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from moequant.errors import MoequantError
from moequant.evaluation.vllm_args import missing_vllm, parse_vllm_args, require_backend
from moequant.models.attention import use_cpu_attention
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.runtime.generation_config import read_generation_config
from moequant.system.devices import compute_dtype, free_memory
from moequant.system.sizes import format_size

_GENERATION_ROWS = 16


class TransformersBackend:
    """Packed weights are dequantized, so that all models share one arithmetic and only their weights differ."""

    loads_for_each_call = False

    def __init__(self, source: StoredModel, device: torch.device, trust_remote_code: bool) -> None:
        self._device = device
        self._generation = read_generation_config(source.checkpoint)
        self._tokenizer = source.checkpoint.tokenizer(trust_remote_code)
        self.settings: dict[str, Any] = {"backend": "hf", "lm_eval": version("lm_eval")}
        dtype = compute_dtype(source.checkpoint.dtype, device)
        needed = source.architecture.skeleton.num_parameters() * dtype.itemsize
        if needed > (free := free_memory(device)):
            raise MoequantError(
                f"task scores need a whole model in memory ({format_size(needed)}), and {device} has "
                f"{format_size(free)} free; --backend vllm can spread it over GPUs, and KL needs no --tasks"
            )

    @contextlib.contextmanager
    def open(self, model: StoredModel, requests: Sequence[Any]) -> Iterator[Any]:
        from moequant.evaluation.harness import SharedPrefixLM

        whole = StreamedModel(model, self._device, fp32_routing=False).whole()
        use_cpu_attention(whole)
        whole.generation_config = self._generation
        with contextlib.redirect_stderr(io.StringIO()):  # it warns that it was handed a model, not a name
            language_model = SharedPrefixLM(whole, tokenizer=self._tokenizer, batch_size=_GENERATION_ROWS)
        yield language_model


class VllmBackend:
    """The checkpoint as it would be served, through lm-eval's own `vllm` model."""

    def __init__(self, source: StoredModel, arguments: Mapping[str, Any], trust_remote_code: bool) -> None:
        try:
            release = version("vllm")  # lm-eval asks by this name too
        except PackageNotFoundError as error:
            raise missing_vllm() from error
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # standard output is for results
        source.checkpoint.tokenizer(trust_remote_code)  # so that a missing one is named before any long work
        self._source = source
        self._arguments = {"trust_remote_code": trust_remote_code, **arguments}
        # With data parallelism lm-eval keeps no engine: each call starts Ray workers, which load the model and end.
        self.loads_for_each_call = arguments.get("data_parallel_size", 1) != 1
        self.settings: dict[str, Any] = {
            "backend": "vllm",
            "lm_eval": version("lm_eval"),
            "vllm": release,
            "vllm_args": dict(arguments),
        }

    @contextlib.contextmanager
    def open(self, model: StoredModel, requests: Sequence[Any]) -> Iterator[Any]:
        from lm_eval.models.vllm_causallms import VLLM

        arguments: dict[str, Any] = {"tokenizer": str(self._source.checkpoint.folder)}
        if self._arguments.get("max_length") is None:  # lm-eval's other name for it; it refuses both at once
            arguments["max_model_len"] = self._longest(requests)
        try:
            language_model = VLLM(str(model.checkpoint.folder), **arguments | self._arguments)
        except (AssertionError, ImportError, TypeError, ValueError, RuntimeError) as error:
            raise MoequantError(f"vLLM cannot load {model.checkpoint.name}: {error}") from error
        try:
            yield language_model
        finally:
            if not self.loads_for_each_call:
                language_model.model.llm_engine.engine_core.shutdown()

    def _longest(self, requests: Sequence[Any]) -> int:
        """vLLM would reserve room for the model's longest context. No text has more tokens than bytes."""
        from lm_eval.models.utils import normalize_gen_kwargs

        def bound(argument: str | dict[str, Any]) -> int:
            return (
                len(argument.encode()) if isinstance(argument, str) else normalize_gen_kwargs(argument)["max_gen_toks"]
            )

        needed = max(sum(map(bound, request.args)) for request in requests) + 8  # and special tokens
        return min(needed, self._source.architecture.context)


Backend = TransformersBackend | VllmBackend


def choose_backend(
    name: str,
    source: StoredModel,
    device: torch.device,
    vllm_args: str | Mapping[str, Any] | None,
    trust_remote_code: bool,
) -> Backend:
    require_backend(name, vllm_args)
    if name == "hf":
        return TransformersBackend(source, device, trust_remote_code)
    return VllmBackend(source, parse_vllm_args(vllm_args), trust_remote_code)


def release_memory() -> None:
    """Models hold reference cycles, and the next one needs the room."""
    gc.collect()
    torch.cuda.empty_cache()
