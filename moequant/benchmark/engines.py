"""The engines that `bench` times. Each generates greedily, ignores stop tokens, and notes when every token came."""

import contextlib
import copy
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.runtime.expert_cache.stats import CacheStats
from moequant.runtime.graph.generation import GraphedGeneration, add_graphs, has_graphs, uses_graphs
from moequant.runtime.loader import kernels_used, load

Prompts = list[list[int]]


@dataclass(frozen=True)
class Setup:
    model: str
    backend: str
    device: torch.device
    rows: int  # of the largest batch
    length: int  # of the longest sequence, with its new tokens
    tokens: int  # in the largest batch, with its new tokens
    vllm_args: Mapping[str, Any]
    expert_cache: int | None = None  # bytes


class TransformersEngine:
    """A quantized checkpoint in our runtime, and any other in stock transformers with its default settings."""

    def __init__(self, checkpoint: Checkpoint, setup: Setup) -> None:
        from transformers import AutoModelForCausalLM, GenerationConfig

        if checkpoint.is_quantized:
            self._model = load(setup.model, setup.device, expert_cache=setup.expert_cache)
            self._kernel = "moequant " + "+".join(kernels_used(self._model))
        else:
            self._model, report = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                dtype=checkpoint.dtype,
                device_map=setup.device if setup.device.type == "cuda" else None,
                use_safetensors=True,
                output_loading_info=True,
            )
            if report["missing_keys"]:
                raise MoequantError(f"{setup.model} lacks the tensor {min(report['missing_keys'])}")
            self._model.to(setup.device)
            self._kernel = "transformers " + str(self._model.config.get_text_config()._experts_implementation)
        self._model.generation_config = GenerationConfig()
        self.expert_cache = getattr(self._model, "expert_cache", None)
        self.weight_bytes: int | None = self._model.get_memory_footprint()

    @property
    def kernel(self) -> str:
        return self._kernel + " + CUDA graph" * uses_graphs(self._model)

    def add_graphs(self) -> bool:
        if isinstance(self._model, GraphedGeneration) or not has_graphs(self._model.device):
            return False
        add_graphs(self._model)
        self.token_times([[0]], 2)
        return uses_graphs(self._model)

    def token_times(self, prompts: Prompts, new_tokens: int) -> list[float]:
        """Seconds from the request until every row has its first token, its second, and so on."""
        ids, clock = torch.tensor(prompts, device=self._model.device), _Clock()
        self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, streamer=clock)
        return clock.times[1:]  # the prompt is streamed first


class _Clock:
    """A streamer. transformers copies each token to the host before it calls one, and so waits for the device."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._start = time.perf_counter()

    def put(self, _tokens: Any = None) -> None:
        self.times.append(time.perf_counter() - self._start)

    def end(self) -> None:
        """Called after the last token, which has been noted."""


class VllmEngine:
    kernel = "vllm"
    weight_bytes = None
    expert_cache = None

    def __init__(self, checkpoint: Checkpoint, setup: Setup) -> None:
        from vllm import LLM

        settings = {
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "enable_prefix_caching": False,  # prompts are repeated
            "max_model_len": setup.length,
            "max_num_seqs": setup.rows,
            "max_num_batched_tokens": setup.tokens,
            # Left alone, the first engine would take nearly all memory for its cache.
            "kv_cache_memory_bytes": _cache_bytes(Architecture(checkpoint.config).config, setup),
            "gpu_memory_utilization": 0.05,
        }
        self._engine = LLM(str(checkpoint.folder), **settings | dict(setup.vllm_args)).llm_engine

    def token_times(self, prompts: Prompts, new_tokens: int) -> list[float]:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        lengths, clock = {str(row): 0 for row in range(len(prompts))}, _Clock()
        rendered = self._engine.renderer.render_cmpl([{"prompt_token_ids": prompt} for prompt in prompts])
        for name, prompt in zip(lengths, rendered, strict=True):
            self._engine.add_request(name, prompt, sampling)
        while self._engine.has_unfinished_requests():
            lengths |= {each.request_id: len(each.outputs[0].token_ids) for each in self._engine.step()}
            while len(clock.times) < min(lengths.values()):
                clock.put()
        return clock.times


def _cache_bytes(config: Any, setup: Setup) -> int:
    """Twice what the keys and values need at 16 bits, with room for vLLM's largest blocks of tokens."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    tokens = setup.tokens + 128 * setup.rows
    return max(1 << 27, 2 * tokens * config.num_hidden_layers * 2 * heads * head_size * 2)


ENGINES: dict[str, type[TransformersEngine | VllmEngine]] = {"hf": TransformersEngine, "vllm": VllmEngine}


class Session:
    """One model in one engine. It has a process to itself, so that the peak of memory is its own."""

    def __init__(self, setup: Setup) -> None:
        self._setup, checkpoint = setup, Checkpoint(setup.model)
        if setup.backend == "vllm":
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its steps and its memory are in this process
            os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
            import vllm.entrypoints.llm  # noqa: F401
        Architecture(checkpoint.config, checkpoint.name)  # imports the model's code, which is not the model's memory
        self._idle_bytes = psutil.Process().memory_info().rss
        self._engine = ENGINES[setup.backend](checkpoint, setup)

    def add_graphs(self) -> bool:
        """From now on a stock model runs with our CUDA graphs. False if it is no such model, or cannot."""
        added = isinstance(self._engine, TransformersEngine) and self._engine.add_graphs()
        if added and self._setup.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._setup.device)
        return added

    def token_times(self, prompts: Prompts, new_tokens: int) -> list[float]:
        if self._engine.expert_cache:
            self._engine.expert_cache.stats.reset()
        return self._engine.token_times(prompts, new_tokens)

    def cache_stats(self) -> CacheStats | None:
        """Of the last request."""
        return copy.copy(self._engine.expert_cache.stats) if self._engine.expert_cache else None

    def summary(self) -> dict[str, Any]:
        setup, engine = self._setup, self._engine
        peak: int | None
        if any(key.endswith("parallel_size") and size != 1 for key, size in setup.vllm_args.items()):
            peak = None  # the model is in other processes
        elif setup.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(setup.device)
        else:
            peak = peak_resident_bytes() - self._idle_bytes
        cache = {"expert_cache_bytes": engine.expert_cache.size} if engine.expert_cache else {}
        return {"kernel": engine.kernel, "weight_bytes": engine.weight_bytes, "peak_bytes": peak, **cache}


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where getrusage starts from the peak of the parent process
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class RemoteSession:
    """A `Session` in a new process."""

    def __init__(self, pool: ProcessPoolExecutor, setup: Setup) -> None:
        self._pool, self._setup = pool, setup

    def token_times(self, prompts: Prompts, new_tokens: int) -> list[float]:
        times: list[float] = self._ask("token_times", prompts, new_tokens)
        return times

    def add_graphs(self) -> bool:
        return bool(self._ask("add_graphs"))

    def cache_stats(self) -> CacheStats | None:
        stats: CacheStats | None = self._ask("cache_stats")
        return stats

    def summary(self) -> dict[str, Any]:
        return dict(self._ask("summary"))

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return self._pool.submit(_answer, self._setup, method, *arguments).result()
        except BrokenProcessPool as error:
            raise MoequantError(f"the process that ran {self._setup.model} died, perhaps for lack of memory") from error


@contextlib.contextmanager
def open_session(setup: Setup) -> Iterator[RemoteSession]:
    """The model loads when it is first asked for something."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker) as pool:
        yield RemoteSession(pool, setup)


_sessions: list[Session] = []  # a worker's one


def _start_worker() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    os.dup2(2, 1)  # standard output is for the parent's results
    signal.signal(signal.SIGINT, lambda *_: os._exit(1))  # Ctrl-C reaches the parent too, which reports it
    threading.Thread(target=end_with_parent, daemon=True).start()


def _answer(setup: Setup, method: str, *arguments: Any) -> Any:
    try:
        if not _sessions:
            _sessions.append(Session(setup))
        return getattr(_sessions[0], method)(*arguments)
    except MoequantError:
        raise
    except Exception as error:  # engines raise classes of their own, which may not survive the way to the parent
        reason = " ".join(str(error).split()) or type(error).__name__
        raise MoequantError(f"the {setup.backend} backend cannot run {setup.model}: {reason}") from None
