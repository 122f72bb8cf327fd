"""Record a model's routing once, and replay it token by token through the cache's own pool under several policies."""

import argparse
import inspect
import json
from functools import partial

import numpy
import torch

import moequant
from moequant.checkpoint.reader import Checkpoint
from moequant.cli.terminal import print_table
from moequant.models.stored import StoredModel
from moequant.runtime.expert_cache.cache import routing_frequencies
from moequant.runtime.expert_cache.policy import DecayedFrequency
from moequant.runtime.expert_cache.pool import Pool
from moequant.runtime.expert_cache.stats import CacheStats
from moequant.runtime.routers import guess_experts

TOKENS = 512
SHARES = (0.25, 0.5, 0.75)
TUNED_ON = ("wiki", "chat")  # the half-life and the way of guessing were chosen on these alone


class LeastRecentlyUsed(DecayedFrequency):
    clock = 1  # above every frequency, which orders the experts that are yet to be used

    def observe(self, layer, counts, tokens):
        self.clock += 1
        self.scores[layer, counts > 0] = self.clock


class LeastFrequentlyUsed(DecayedFrequency):
    def observe(self, layer, counts, tokens):
        self.scores[layer] += counts


class Optimum(DecayedFrequency):
    """Belady's rule: evict the expert whose next use is furthest off. No policy moves fewer bytes from this start."""

    def __init__(self, frequencies, capacity, counts):
        super().__init__(frequencies, capacity)
        calls = numpy.arange(counts[..., 0].size).reshape(*counts.shape[:2], 1)
        uses = numpy.concatenate([numpy.where(counts, calls, calls.size), numpy.full_like(counts[:1], calls.size)])
        next_use = numpy.minimum.accumulate(uses[::-1])[::-1]  # [T + 1, L, E]
        self.scores[:] = -next_use[0]
        self._later = iter(next_use[1:].reshape(calls.size, -1))

    def observe(self, layer, counts, tokens):
        self.scores[layer] = -next(self._later)


class NoCopies:
    start = wait = release = staticmethod(lambda *_: False)


def read_texts(data):
    def rows(file):
        return map(json.loads, (data / file).read_text(encoding="utf-8").splitlines())

    files = {"wiki": "wikitext2/test.txt", "zh": "texts/zh_xquad.txt", "de": "texts/de_xquad.txt"}
    return {name: (data / file).read_text(encoding="utf-8") for name, file in files.items()} | {
        "chat": "\n\n".join(
            turn["content"] for row in rows("texts/chat_selfinstruct.jsonl") for turn in row["messages"]
        ),
        "maths": "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows("gsm8k/test.jsonl")),
        "code": inspect.getsource(argparse.HelpFormatter),
    }


def record(stored, data):
    """By text, [2, T, L, k]: the experts chosen, and those guessed from the layer before (none for the first)."""
    architecture, tokenizer = stored.architecture, stored.checkpoint.tokenizer()
    model, calls = moequant.load(stored.checkpoint.name, "cpu"), []
    layers = [model.model.layers[index] for index in architecture.moe_layers]
    for layer in layers:
        layer.get_submodule(architecture.experts).register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    traces = {"expert_bytes": sum(each[0].nbytes for each in layers[0].get_submodule(architecture.experts).buffers())}
    for name, text in read_texts(data).items():
        calls.clear()
        model.model(torch.tensor([tokenizer(text[: 16 * TOKENS])["input_ids"][:TOKENS]]))
        chosen = numpy.stack([ids.numpy() for _, ids, _ in calls], 1)
        guessed = numpy.full_like(chosen, -1)
        for at, layer in enumerate(layers[1:], 1):
            router = layer.get_submodule(architecture.router)
            guessed[:, at] = [guess_experts(router, row, architecture.top_k) for row in calls[at - 1][0].split(1)]
        traces[name] = numpy.stack((chosen, guessed))
    return traces


def replay(policy, counts, trace, prefetch, expert_bytes):
    stats = CacheStats()
    pool = Pool(policy, NoCopies, expert_bytes, stats)
    for token_counts, chosen, guessed in zip(counts, *trace.tolist(), strict=True):
        for layer, experts in enumerate(chosen):
            policy.observe(layer, token_counts[layer], 1)
            guess = guessed[layer + 1] if prefetch and layer + 1 < len(chosen) else []
            for _ in pool.turns(layer, partial(pool.prefetch, layer + 1, guess), experts):
                pass
    return stats.hit_rate, stats.bytes_moved / len(counts)


def compare(trace, frequencies, capacity, expert_bytes):
    """By policy, its hit rate and the bytes that it moves for a token."""
    counts = (trace[0][..., None] == numpy.arange(frequencies.shape[1])).sum(2)  # [T, L, E]
    even = numpy.full_like(frequencies, frequencies.mean())
    policies = {
        "LRU": LeastRecentlyUsed(frequencies, capacity),
        "LFU": LeastFrequentlyUsed(frequencies, capacity),
        "decayed": DecayedFrequency(frequencies, capacity),
        "optimum": Optimum(frequencies, capacity, counts),
        "LRU, prefetch": LeastRecentlyUsed(frequencies, capacity),
        "decayed, prefetch": DecayedFrequency(frequencies, capacity),
        "decayed, prefetch, no counts": DecayedFrequency(even, capacity),
    }
    return {name: replay(policy, counts, trace, "prefetch" in name, expert_bytes) for name, policy in policies.items()}


def measure(checkpoint, data, trace_file):
    stored = StoredModel(Checkpoint(checkpoint))
    traces = dict(numpy.load(trace_file)) if trace_file and trace_file.exists() else record(stored, data)
    if trace_file:
        numpy.savez(trace_file, **traces)
    expert_bytes = int(traces.pop("expert_bytes"))
    frequencies = numpy.stack(list(routing_frequencies(stored).values()))
    unseen, rows = [name for name in traces if name not in TUNED_ON], []
    for share in SHARES:
        capacity = round(share * frequencies.size)
        by_text = {name: compare(trace, frequencies, capacity, expert_bytes) for name, trace in traces.items()}
        for policy in by_text[unseen[0]]:
            figures = {name: each[policy] for name, each in by_text.items()}
            figures["unseen"] = numpy.mean([figures[name] for name in unseen], 0).tolist()
            rates = {name: round(rate, 4) for name, (rate, _) in figures.items()}
            moved = {name: round(size) for name, (_, size) in figures.items()}
            rows.append({"resident": share, "policy": policy, "hit_rate": rates, "bytes_a_token": moved})
    print_table(["Policy", "Resident", *rows[0]["hit_rate"], "MB a token"], map(_cells, rows))
    return {"tokens_a_text": TOKENS, "tuned_on": TUNED_ON, "unseen": unseen, "expert_bytes": expert_bytes, "rows": rows}


def _cells(row):
    rates = (f"{rate:.1%}" for rate in row["hit_rate"].values())
    return [row["policy"], f"{row['resident']:.0%}", *rates, f"{row['bytes_a_token']['unseen'] / 1e6:.1f}"]
