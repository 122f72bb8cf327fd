"""Time and memory beside accelerate's offloading. Each contender has a process of its own, and they take turns.

The system's page cache would let any of them use memory beyond the cap. So each is timed twice: with its files left
in the page cache, and with them dropped from it after every token, off the clock.
"""

import contextlib
import ctypes
import hashlib
import mmap
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy
import psutil
import torch
from transformers import GenerationConfig

from moequant.benchmark.engines import peak_resident_bytes
from moequant.checkpoint.reader import Checkpoint
from moequant.cli.terminal import print_table
from moequant.data.windows import HELD_OUT, WindowReader
from moequant.models.stored import StoredModel
from scripts.cache_checks import contenders

PROMPT_TOKENS = 16
NEW_TOKENS = 33
FEW_TOKENS = 4  # for accelerate, which takes up to seconds for each
STATES = ("files_dropped", "files_cached")


def page_cache_bytes(file):
    """How much of an open file the system holds in memory."""
    with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as pages:
        flags = numpy.zeros(-(-len(pages) // mmap.PAGESIZE), numpy.uint8)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), ctypes.c_void_p(flags.ctypes.data)):
            raise OSError("mincore failed")
    return int((flags & 1).sum()) * mmap.PAGESIZE


class Runner:
    """One contender, in its own process. It is the streamer of its own `generate` too."""

    current = None

    def __init__(self, build, *arguments):
        StoredModel(Checkpoint(arguments[0]))  # imports the model's code, which is not the model's memory
        self.idle = psutil.Process().memory_info().rss
        self.model, self.files = build(*arguments)
        self.model.generation_config = GenerationConfig()
        self.cache = getattr(self.model, "expert_cache", None)
        self.load_peak = peak_resident_bytes() - self.idle
        for file in self.files:
            os.fsync(file.fileno())  # pages that are yet to be written cannot be dropped
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
        Runner.current = self

    def sizes(self):
        weights = sum(each.nbytes for each in (*self.model.parameters(), *self.model.buffers()) if not each.is_meta)
        peaks = {"loading_peak_bytes": self.load_peak, "running_peak_bytes": peak_resident_bytes() - self.idle}
        return {"weight_bytes": weights, **peaks}

    def expert_bytes(self):
        return sum(each.nbytes for name, each in self.model.named_buffers() if ".experts." in name)

    def request(self, prompt, new_tokens, state):
        self.state, self.seconds, self.page_cache, self.since = state, [], [], 0.0
        if state == "files_cached":
            for file in self.files:
                for offset in range(0, os.fstat(file.fileno()).st_size, 1 << 20):
                    os.pread(file.fileno(), 1 << 20, offset)
        options = {"max_new_tokens": new_tokens, "return_dict_in_generate": True, "output_logits": True}
        logits = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=self, **options).logits
        digest = hashlib.sha256(torch.stack(logits).numpy().tobytes()).hexdigest()
        # The streamer is given the prompt first, and then the first token, which is no decoding step.
        result = {"seconds": self.seconds[2:], "page_cache": self.page_cache[2:], "logits": digest}
        return result | {"stats": self.cache and self.cache.stats}

    def put(self, _tokens):
        self.seconds.append(time.perf_counter() - self.since)
        if self.state == "files_dropped" or len(self.seconds) == 3:
            self.page_cache.append(sum(map(page_cache_bytes, self.files)))
        else:
            self.page_cache.append(0)
        if self.state == "files_dropped":
            for file in self.files:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if self.cache and len(self.seconds) == 2:
            self.cache.stats.reset()
        self.since = time.perf_counter()

    def end(self):
        """Called after the last token, which has been noted."""


def _call(method, *arguments):
    return getattr(Runner.current, method)(*arguments)


def summarize(requests):
    steps = 1e3 * numpy.concatenate([each["seconds"] for each in requests])
    result = {f"p{rank}_ms": round(numpy.percentile(steps, rank), 1) for rank in (50, 95)}
    result |= {"steps": len(steps), "page_cache_bytes": max(max(each["page_cache"]) for each in requests)}
    if stats := [each["stats"] for each in requests if each["stats"]]:  # every request needs equally many experts
        for name in ("hit_rate", "late_rate"):
            result[name] = round(numpy.mean([getattr(each, name) for each in stats]), 4)
        result["bytes_a_token"] = sum(each.bytes_moved for each in stats) // len(steps)
    return result


def measure(checkpoint, source, rounds):
    reader = WindowReader(StoredModel(Checkpoint(checkpoint)), torch.device("cpu"))
    windows = reader.read(HELD_OUT, 2 * rounds, 512).ids  # far apart, so that each request has a topic of its own
    prompts, processes = iter(windows[:, :PROMPT_TOKENS].split(1)), {}

    def ask(name, *arguments):
        return processes[name].submit(_call, *arguments).result()

    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), Runner, arguments)
            processes[name] = stack.enter_context(pool)
            return ask(name, "sizes")["weight_bytes"]

        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")))
        start("resident", contenders.resident, checkpoint)
        cap = start("expert cache", contenders.cached, checkpoint, ask("resident", "expert_bytes") // 2)
        start("accelerate, 4-bit", contenders.accelerate_packed, checkpoint, cap, f"{folder}/packed")
        start("accelerate, source", contenders.accelerate_source, source, cap, f"{folder}/source")
        requests = {(name, state): [] for name in processes for state in STATES}
        for state in STATES:
            for number in range(rounds):
                prompt = next(prompts)
                for name in list(processes)[:: -1 if number % 2 else 1]:
                    tokens = FEW_TOKENS if name.startswith("accelerate") else NEW_TOKENS
                    requests[name, state].append(ask(name, "request", prompt, tokens, state))
        results = {
            name: ask(name, "sizes") | {state: summarize(requests[name, state]) for state in STATES}
            for name in processes
        }
    ours, theirs = ([r["logits"] for s in STATES for r in requests[name, s]] for name in ("expert cache", "resident"))
    _print(results)
    print(f"Cap: {cap / 1e6:.0f} MB of weights. Logits identical to the resident model's: {ours == theirs}")
    settings = {"accelerate": version("accelerate"), "rounds": rounds, "load_average": round(os.getloadavg()[0], 1)}
    return settings | {"cap_bytes": cap, "identical_logits": ours == theirs, "contenders": results}


def _print(results):
    sizes = "weight_bytes", "loading_peak_bytes", "running_peak_bytes"
    print_table(
        ["", "State", "Weights MB", "Loading peak", "Running peak", "Page cache", "P50 ms", "P95", "Hits", "Late"],
        (
            [
                name,
                state,
                *(f"{size / 1e6:,.0f}" for size in (*(each[key] for key in sizes), each[state]["page_cache_bytes"])),
                *(f"{each[state][key]:,.1f}" for key in ("p50_ms", "p95_ms")),
                *(f"{each[state][key]:.1%}" if key in each[state] else "" for key in ("hit_rate", "late_rate")),
            ]
            for state in STATES
            for name, each in results.items()
        ),
    )
