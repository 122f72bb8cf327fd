"""`moequant.load(expert_cache=...)` against the resident model, bit for bit."""

import copy
import gc
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import moequant
from moequant import MoequantError
from moequant.kernels import cpu, dispatch
from moequant.runtime.expert_cache import layer
from moequant.runtime.expert_cache.policy import HALF_LIFE, DecayedFrequency
from moequant.runtime.loader import kernels_used
from tests.runtime.repacking import repacked
from tests.runtime.retyping import retyped
from tests.tiny import FAMILIES, edit_tensors, random_ids

EXPERT = 3 * 128 * (64 + 4)  # bytes: three matrices, whose every row has 128 codes, a scale and a zero


def load(folder, slots=None):
    return moequant.load(folder, "cpu", expert_cache=slots and slots * EXPERT)


def outputs(model):
    """A prompt with busy and idle experts, a batch, and single tokens."""
    options = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    steps = [model.generate(random_ids(rows, 3), pad_token_id=1, **options).logits for rows in (5, 1)]
    return model(random_ids(2, 88)).logits, steps


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_identical_with_few_slots(quantized, family):
    cached = load(quantized(family), 3)
    assert_identical(outputs(cached), outputs(load(quantized(family))))
    assert cached.expert_cache.stats.misses and kernels_used(cached) == ["cpu"]


@pytest.mark.parametrize("slots", [2, 9, 99])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_size_and_dtype_is_identical(quantized, tmp_path, monkeypatch, slots, dtype):
    monkeypatch.setattr(cpu, "_CHUNK_TOKENS", 160)
    folder = retyped(quantized("qwen3_moe", dense_bits=4), tmp_path / "model", dtype)
    size = slots * (EXPERT + (0 if dtype == "bfloat16" else 3 * 128 * getattr(torch, dtype).itemsize))
    resident, cached = load(folder), moequant.load(folder, "cpu", expert_cache=size)
    assert_identical(outputs(cached), outputs(resident))
    cache = cached.expert_cache
    assert cache.size == min(size, cache.total_size)
    assert resident.get_memory_footprint() - cached.get_memory_footprint() == cache.total_size - cache.size
    assert (cache.stats.bytes_moved == 0) == (slots == 99)


@pytest.mark.parametrize("file_format", ["awq", "gptq"])
def test_other_formats_are_identical(quantized, file_format):
    folder = quantized(format=file_format)
    assert_identical(outputs(load(folder, 2)), outputs(load(folder)))


def test_the_reference_kernel_is_identical(quantized, monkeypatch):
    monkeypatch.setattr(dispatch, "_passes", lambda *_: False)
    cached = load(quantized(), 2)
    assert kernels_used(cached) == ["reference"]
    assert_identical(outputs(cached), outputs(load(quantized())))


def test_layers_of_different_bits_share_the_bytes(quantized, tmp_path):
    modules = [f"model.layers.1.block_sparse_moe.experts.{e}.w{n}" for e in range(4) for n in (1, 2, 3)]
    folder = repacked(quantized(), tmp_path / "mixed", dict.fromkeys(modules, 8))
    cached = load(folder, 10)
    assert_identical(outputs(cached), outputs(load(folder)))
    assert len(cached.expert_cache.stores) == 2 and cached.expert_cache.size <= 10 * EXPERT
    with pytest.raises(MoequantError, match="smallest that works is 159kB"):
        load(folder, 6)


def test_a_cache_too_small_names_a_size_that_works(quantized):
    with pytest.raises(MoequantError, match=r"the 2 experts .* the smallest that works is 52\.3kB$"):
        moequant.load(quantized(), "cpu", expert_cache=2 * EXPERT - 1)
    assert moequant.load(quantized(), "cpu", expert_cache="52.3kB").expert_cache.size == 2 * EXPERT


def test_what_cannot_work_is_refused(source, quantized, monkeypatch, tmp_path):
    for size in ("8", "lots", "", 0):
        with pytest.raises(MoequantError, match="must be a size"):
            moequant.load(quantized(), "cpu", expert_cache=size)
    with pytest.raises(MoequantError, match="is for packed experts"):
        load(source(), 4)
    with pytest.raises(MoequantError, match="cannot be copied"):
        copy.deepcopy(load(quantized(), 4))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(MoequantError, match="set TMPDIR"):
        load(quantized(), 4)


def held(model):
    return sorted(model.model.layers[0].mlp.experts.pool.policy.slots)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[0, 9, 0, 1], [0, 0, 4, 6]], [1, 3, 6, 7]),
        ([[0, 0, 0, 0, 5, 5], [0, 0, 0, 0]], [0, 1, 4, 5]),  # from before pruning, and all zero
        (["many", None], [0, 1, 4, 5]),
        (None, [0, 1, 4, 5]),
    ],
)
def test_it_starts_from_the_manifests_counts_or_else_evenly(quantized, tmp_path, counts, expected):
    folder = shutil.copytree(quantized(), tmp_path / "model")
    manifest = json.loads((folder / "moequant.json").read_text())
    (folder / "moequant.json").unlink()
    if counts:
        for record, tokens in zip(manifest["layers"], counts, strict=True):
            record["experts"]["tokens"] = tokens
        (folder / "moequant.json").write_text(json.dumps(manifest))
    assert held(load(folder, 4)) == expected


def test_the_statistics_count_what_was_needed_and_what_was_read(quantized, monkeypatch):
    model, read, preadv = load(quantized("qwen3_moe"), 5), [], os.preadv
    stats = model.expert_cache.stats
    assert (stats.hits, stats.bytes_moved, stats.p95_token_ms) == (0, 0, None)
    store = model.expert_cache.stores[0]
    start = store.start
    monkeypatch.setattr(store, "start", lambda key, slot: (start(key, slot), store.wait(slot)))  # wrong guesses too
    monkeypatch.setattr(os, "preadv", lambda *arguments: read.append(preadv(*arguments)) or read[-1])
    model(random_ids(1, 80))  # needs all 8 experts of both layers
    for token in random_ids(1, 10).split(1, 1):
        model(token)
    assert stats.hits + stats.misses == 2 * 8 + 10 * 2 * 2
    assert stats.bytes_moved == sum(read) > stats.misses * EXPERT
    assert len(stats.token_seconds) == 10 and stats.p95_token_ms <= 1e3 * max(stats.token_seconds)
    stats.reset()
    assert (stats.misses, stats.p95_token_ms) == (0, None)


def test_a_hit_whose_bytes_are_still_on_their_way_is_late(quantized, monkeypatch):
    def slow_disk(file, targets, offset, flags=0):
        if flags:
            raise BlockingIOError
        return preadv(file, targets, offset)

    preadv, folder, token = os.preadv, quantized("qwen3_moe"), random_ids(1, 1, seed=1)
    model = load(folder, 4)  # starts with experts 0 and 1 of each layer
    expected = load(folder)(token, output_router_logits=True)
    first, second = (set(logits[0].topk(2).indices.tolist()) for logits in expected.router_logits)
    monkeypatch.setattr(os, "preadv", slow_disk)
    monkeypatch.setattr(layer, "guess_experts", lambda *_: list(second))
    assert_identical(model(token).logits, expected.logits)
    stats = model.expert_cache.stats
    assert stats.misses == len(first - {0, 1}) and 0 < stats.late == stats.bytes_moved // EXPERT - stats.misses


def test_a_right_guess_leaves_the_next_layer_no_misses(quantized, tmp_path, monkeypatch):
    def silence_what_lies_between(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight_scale")):
                tensor.zero_()
            elif "post_attention_layernorm" in name:
                tensor.fill_(1)

    folder = shutil.copytree(quantized("qwen3_moe"), tmp_path / "model")
    edit_tensors(folder, silence_what_lies_between)

    def second_layer_misses():
        model, marks = load(folder, 4), []
        stats, experts = model.expert_cache.stats, model.model.layers[1].mlp.experts
        experts.register_forward_pre_hook(lambda *_: marks.append(-stats.misses))
        experts.register_forward_hook(lambda *_: marks.append(stats.misses))
        for token in random_ids(1, 12).split(1, 1):
            assert len(model(token, output_router_logits=True).router_logits) == 2  # the guess is not recorded
        return sum(marks)

    assert second_layer_misses() == 0
    monkeypatch.setattr(layer, "guess_experts", lambda *_: [])
    assert second_layer_misses() > 5


@pytest.mark.parametrize("method", ["start", "wait"])
def test_an_interruption_leaves_no_wrong_expert_behind(quantized, monkeypatch, method):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, resident = load(quantized("qwen3_moe"), 4), load(quantized("qwen3_moe"))
    for token in random_ids(1, 4, seed=1).split(1, 1):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model.expert_cache.stores[0], method, interrupt)
            model(token)
        assert_identical(model(token).logits, resident(token).logits)


def test_threads_can_share_a_model(quantized):
    model, resident = load(quantized("qwen3_moe"), 3), load(quantized("qwen3_moe"))
    batches = [random_ids(1, 5, seed) for seed in range(12)]
    with ThreadPoolExecutor(3) as threads:
        assert_identical([out.logits for out in threads.map(model, batches)], [resident(x).logits for x in batches])


def test_the_file_has_no_name_and_goes_with_the_model(quantized, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model = load(quantized(), 8)
    file = model.expert_cache.stores[0].file
    assert os.fstat(file.fileno()).st_size == 8 * EXPERT and not list(tmp_path.iterdir())
    del model
    gc.collect()
    assert file.closed


def test_eviction_goes_by_frequency_which_decays():
    def evicted_after(tokens):
        policy = DecayedFrequency(numpy.array([[0.9, 0.1, 0]]), 2)
        for _ in range(tokens):
            policy.observe(0, numpy.array([0, 1, 0]), 1)
        [(_, slot)] = policy.admit([2])
        return slot

    assert evicted_after(1) == 1  # least recently used would be 0
    assert evicted_after(HALF_LIFE) == 0


def test_busy_slots_and_wanted_experts_are_never_evicted():
    policy = DecayedFrequency(numpy.array([[0.9, 0.2, 0.1, 0, 0]]), 3)
    assert policy.admit([4, 3, 1], busy=[2]) == [(4, 0)]
    assert policy.admit([3], busy=[0, 1, 2]) == []
