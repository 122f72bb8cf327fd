"""`generate` through recorded steps against transformers' own loop: with CUDA graphs on a GPU, and else with tapes."""

import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from transformers import DynamicCache, StoppingCriteriaList

import moequant
from moequant.kernels import layer_dispatch
from moequant.runtime import replies
from moequant.runtime.graph import decoder, generation
from moequant.runtime.graph.cache import CACHE
from moequant.runtime.graph.fused_modules import FusedAttention, FusedLayer, FusedRouter
from moequant.runtime.graph.fusing import fused_twin
from moequant.runtime.routers import KernelRouter
from tests.runtime.graphs import watch_graphs
from tests.runtime.retyping import retyped
from tests.tiny import FAMILIES, VOCABULARY, random_ids

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
RECURRENT = ("qwen3_next", "qwen3_5_moe_text")
EXACT = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def fp32(source, tmp_path_factory):
    """In FP32 the two paths must choose the same tokens. Packed weights would not run in it on a GPU."""
    return functools.cache(
        lambda family, **changes: retyped(source(family, **changes), tmp_path_factory.mktemp(family) / "m", "float32")
    )


@pytest.fixture
def load(fp32):
    def make(family="qwen3_moe", **changes):
        model = moequant.load(fp32(family, **changes), DEVICE)
        model.config._attn_implementation = "sdpa"  # as on a GPU
        for name, experts in model.named_modules():
            if name.endswith(".experts"):
                experts.config._experts_implementation = "batched_mm"  # which does not wait for the host
        return model

    return make


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(decoder, "SMALLEST_CAPACITY", 16)
    monkeypatch.setattr(decoder, "SMALLEST_PROMPT", 4)
    return watch_graphs(monkeypatch, DEVICE)


def prompt(rows=1, length=9, seed=0):
    """All rows but the first are padded."""
    mask = torch.arange(length) >= torch.arange(rows)[:, None] * (length - 1) // rows
    return {"input_ids": random_ids(rows, length, seed).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def generate(model, **options):
    torch.manual_seed(0)
    settings = {"max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 1}
    return model.generate(**settings | options, return_dict_in_generate=True, output_logits=True)


def assert_as_eager(model, **options):
    actual, expected = generate(model, **options), generate(model, **options, disable_compile=True)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, **EXACT)
    return actual, expected


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_eager_tokens(load, replays, family):
    model = load(family)
    assert_as_eager(model, **prompt(3, 13), max_new_tokens=6)  # outgrows its first capacity
    assert_as_eager(model, **prompt(1, 5))
    assert replays == ([] if family == "phimoe" else [3, 2, 3] if family in RECURRENT else [1, 3, 2, 1, 3])
    assert_as_eager(model, **prompt(3, 2, seed=1))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"sliding_window": 6}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}),
        ("llama4_text", {"attention_chunk_size": 6, "floor_scale": 4}),
        ("olmoe", {"clip_qkv": 0.5}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
    ],
)
def test_windows_chunks_and_other_variations(load, replays, family, changes):
    assert_as_eager(load(family, **changes), **prompt(3), max_new_tokens=10)
    assert sum(replays) == 10


def test_requests_of_other_lengths_share_graphs_and_a_distant_limit_costs_nothing(load, replays):
    model = load()
    for seed, length in enumerate((12, 9, 11)):
        stop = StoppingCriteriaList([lambda ids, _: torch.full_like(ids[:, 0], ids.shape[1] >= 15, dtype=torch.bool)])
        assert_as_eager(model, **prompt(2, length, seed), max_new_tokens=10**6, stopping_criteria=stop)
    assert replays == [3, 2 + 5 + 3]
    assert generation._states[model].decoder._store.slots == 2 * 16


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (2, 9), (1, 9)])
def test_a_long_prompt_is_not_recorded(load, replays, monkeypatch, rows, length):
    monkeypatch.setattr(decoder, "RECORDED_PROMPT_TOKENS", 0)
    assert_as_eager(load(), **prompt(rows, length))
    assert replays == [3]


def test_sampling_streaming_and_stop_tokens(load, replays):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    model, streamer = load(), Streamer()
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2, **prompt(2)}
    free, _ = assert_as_eager(model, **options)
    stopped, _ = assert_as_eager(model, **options, eos_token_id=free.sequences[0, -3].item())
    assert stopped.sequences[0, -2:].tolist() == [1, 1]
    generate(model, **options, streamer=streamer)
    assert torch.equal(torch.column_stack(streamer[:-1]), free.sequences.cpu()) and streamer[-1] is None
    assert sum(replays) == 12


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_next", {}), ("mixtral", {"sliding_window": 6}), ("deepseek_v3", {})]
)
def test_the_returned_cache_is_the_callers_to_go_on_with(load, replays, family, changes):
    model = load(family, **changes)
    ours, eager = assert_as_eager(model, **prompt())
    generate(model, **prompt(seed=1))  # writes over the store
    ids = torch.cat((ours.sequences, prompt()["input_ids"]), 1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    actual, expected = (generate(model, **inputs, **{CACHE: each[CACHE]}) for each in (ours, eager))
    torch.testing.assert_close(actual.logits, expected.logits, **EXACT)
    assert replays[-1] == 6 and type(ours[CACHE]) is DynamicCache


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"use_cache": False}, {"output_hidden_states": True}, {"prompt_lookup_num_tokens": 2}],
    ids=str,
)
def test_other_ways_to_generate_run_eagerly(load, replays, options):
    assert_as_eager(load(), **prompt(), **options)
    assert not replays


def test_guidance_calls_the_model_in_the_middle_of_a_request(load, replays):
    assert_as_eager(load(), **prompt(), guidance_scale=1.5)
    assert sum(replays) == 4


def test_positions_that_the_host_reads_keep_the_model_eager(load, replays):
    model = load()
    model.model.rotary_emb.rope_type = "dynamic"
    assert_as_eager(model, **prompt())
    assert not replays


@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, lambda queries, *_: 9 * queries], ids=["raises", "is wrong"])
def test_graphs_that_fail_their_trial_are_not_used(load, replays, monkeypatch, fault):
    monkeypatch.setattr(layer_dispatch, "attend", fault)
    with pytest.warns(UserWarning, match="CUDA graph kernel cannot be used") as warned:
        assert_as_eager(model := load(), **prompt())
        assert_as_eager(model, **prompt())
    assert not replays and sum("CUDA graph" in str(each.message) for each in warned) == 1


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("qwen3_moe", {}, {FusedLayer, FusedAttention}),
        ("granitemoe", {}, {FusedLayer, FusedAttention}),
        ("glm4_moe", {}, {FusedLayer, FusedAttention}),
        ("olmoe", {}, {FusedLayer, FusedAttention}),
        ("olmoe", {"clip_qkv": 8.0}, {FusedLayer}),
        ("deepseek_v3", {}, {FusedLayer}),
    ],
)
def test_modules_are_fused_by_what_they_compute(load, family, changes, fused):
    model = load(family, **changes)
    before = copy.deepcopy(model.state_dict())
    kinds = {type(each) for each in fused_twin(model).modules()}
    assert kinds & {FusedLayer, FusedAttention} == fused
    assert (FusedRouter in kinds) == any(isinstance(each, KernelRouter) for each in model.modules())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_hooks_run_for_every_token_and_graphs_return_when_they_go(load, replays):
    model, calls = load(), []
    generate(model, **prompt())
    with model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1)):
        generate(model, **prompt())
    generate(model, **prompt())
    assert len(calls) == 4 and replays == [2, 6]


def test_changes_to_the_model_reach_later_requests(load, replays):
    class Switched(nn.Module):
        gain = 1

        def forward(self, hidden):
            return hidden * self.gain

    model = load()
    layer = model.model.layers[0]
    generate(model, **prompt())
    layer.self_attn.k_proj.weight.data.mul_(-1)
    assert_as_eager(model, **prompt())
    assert len(replays) == 2
    layer.self_attn.v_proj.weight.data = layer.self_attn.v_proj.weight.flip(0)
    assert_as_eager(model, **prompt())
    model.lm_head = nn.Linear(128, VOCABULARY, device=DEVICE)
    assert_as_eager(model, **prompt())
    assert len(replays) == 6
    layer.self_attn.scaling *= 2
    assert_as_eager(model, **prompt())
    model.model.norm = Switched()
    for model.model.norm.gain in (1, -1):
        assert_as_eager(model, **prompt())


def test_nothing_is_left_of_a_request_that_failed(load, replays):
    def fail(ids, scores):
        raise KeyboardInterrupt

    model = load("deepseek_v3")
    with torch.inference_mode(), pytest.raises(KeyboardInterrupt):
        generate(model, **prompt(2), stopping_criteria=[fail])
    for tensor in generation._states[model].decoder._store.tensors.values():
        tensor.fill_(torch.nan)
    assert_as_eager(model, **prompt(2))
    assert replays == [2, 3]


def test_a_model_loaded_in_inference_mode_is_fused_too(load, replays):
    with torch.inference_mode():
        model = load()
    assert_as_eager(model, **prompt())
    assert FusedAttention in map(type, generation._states[model].decoder._model.modules())


def test_a_second_thread_does_not_disturb_the_first(load, replays):
    model, answers = load(), []

    def interrupt(ids, scores):
        thread = threading.Thread(target=lambda: answers.append(generate(model, **prompt(seed=1)).sequences))
        thread.start()
        thread.join()
        return scores

    assert_as_eager(model, **prompt(), logits_processor=[interrupt], max_new_tokens=2)
    assert all(torch.equal(answer, answers[-1]) for answer in answers) and len(answers) == 4


def test_memory_is_bounded_and_goes_with_the_model(load, replays, monkeypatch):
    model = load()
    monkeypatch.setattr(decoder, "KEPT_GRAPHS", 2)
    for length in (3, 7, 3):
        assert_as_eager(model, **prompt(1, length))
    assert replays == [1, 9, 1, 1]
    assert_as_eager(copy.deepcopy(model), **prompt())
    monkeypatch.setattr(decoder, "KEPT_BYTES", 0)
    for _ in range(2):
        assert_as_eager(model, **prompt())
        assert not generation._states[model].decoder._store.nbytes
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_the_generate_command_replays_graphs(fp32, load, replays, monkeypatch):
    monkeypatch.setattr(replies, "load", lambda *_, **__: load())
    replies.reply(fp32("qwen3_moe"), "Hello", lambda text: None, max_new_tokens=4)
    assert replays == [1, 3]  # the prompt, and each later token
