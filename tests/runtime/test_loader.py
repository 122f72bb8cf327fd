"""`moequant.load` against stock transformers running the dequantized weights in fp32."""

import copy
import functools
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import moequant
from moequant import MoequantError
from moequant.checkpoint.reader import Checkpoint
from moequant.kernels import dispatch
from moequant.models.stored import StoredModel
from moequant.runtime.loader import kernels_used, load_on_demand
from moequant.runtime.routers import KernelRouter
from tests.reference import dequantized_copy, distance, stock_logits
from tests.runtime.repacking import repacked
from tests.runtime.retyping import retyped
from tests.tiny import FAMILIES, edit_config, edit_tensors, random_ids

OWN_ROUTING = ("phimoe", "llama4_text")  # their rules are not a `Routing`
EXACT = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def pair(quantized, tmp_path_factory):
    """Ours and the stock model, both in fp32, where they must agree to rounding."""

    @functools.cache
    def make(family="mixtral"):
        checkpoint, folder = quantized(family, dense_bits=4), tmp_path_factory.mktemp(family)
        stock = AutoModelForCausalLM.from_pretrained(dequantized_copy(checkpoint, folder / "plain"), dtype="float32")
        return moequant.load(retyped(checkpoint, folder / "fp32", "float32"), "cpu"), stock.requires_grad_(False)

    return make


@pytest.fixture
def model(quantized):
    return moequant.load(quantized(dense_bits=4), "cpu")


def padded_batch():
    ids = random_ids(3, 9)
    return {"input_ids": ids, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()}


def generate(model, **options):
    settings = {"max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 1}
    return model.generate(**settings | options, return_dict_in_generate=True, output_logits=True)


def assert_same_generation(ours, stock, **options):
    actual, expected = generate(ours, **options), generate(stock, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, **EXACT)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_and_padded_generation_match(pair, family):
    ours, stock = pair(family)
    ids = random_ids()
    torch.testing.assert_close(ours(ids).logits, stock(ids).logits, **EXACT)
    assert_same_generation(ours, stock, **padded_batch())
    assert_same_generation(ours, stock, input_ids=ids[:1])


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_stays_packed_and_routes_in_fp32(pair, quantized, family):
    ours, stock = moequant.load(quantized(family, dense_bits=4), "cpu"), pair(family)[1]
    assert isinstance(ours, type(stock)) and ours.dtype == torch.bfloat16 and not ours.training
    assert kernels_used(ours) == ["cpu"]
    assert not any(tensor.is_meta for tensor in (*ours.parameters(), *ours.buffers()))
    packed_bytes = sum(tensor.nbytes for tensor in ours.model.layers.state_dict().values())
    assert packed_bytes < 0.16 * sum(tensor.nbytes for tensor in stock.model.layers.state_dict().values())
    routers = [module for name, module in ours.named_modules() if name.endswith((".gate", ".router"))]
    assert {(each.weight.dtype, isinstance(each, KernelRouter)) for each in routers} == {
        (torch.float32, family not in OWN_ROUTING)
    }

    answer = generate(ours, input_ids=random_ids(1, 100), max_new_tokens=8)
    expected = stock(answer.sequences).logits
    assert distance(ours(answer.sequences).logits.float(), expected) < 0.02
    assert distance(torch.stack(answer.logits, 1), expected[:, 99:-1]) < 0.02


@pytest.mark.parametrize(("dense_bits", "dtype"), [(8, "bfloat16"), (16, "bfloat16"), (4, "float16")])
def test_other_widths_and_dtypes(quantized, tmp_path, dense_bits, dtype):
    checkpoint, ids = quantized(dense_bits=dense_bits), random_ids()
    ours = moequant.load(retyped(checkpoint, tmp_path / "retyped", dtype), "cpu")
    expected = stock_logits(dequantized_copy(checkpoint, tmp_path / "plain"), ids)
    assert ours.dtype == getattr(torch, dtype)
    assert distance(ours(ids).logits.float(), expected) < 0.02
    assert distance(ours(ids[:1, :8]).logits.float(), expected[:1, :8]) < 0.02


@pytest.mark.parametrize("family", ["mixtral", "phimoe"])  # the second one's head has a bias
def test_a_packed_head_and_bits_that_differ_by_layer(quantized, tmp_path, family):
    bits = {"lm_head": 8, "model.layers.0.self_attn.q_proj": 4, "model.layers.1.self_attn.q_proj": 8}
    ours = moequant.load(repacked(quantized(family), tmp_path / "packed", bits), "cpu")
    assert {name: ours.get_submodule(name).matrix.bits for name in bits} == bits
    answer = generate(ours, input_ids=random_ids(1, 60))
    expected = moequant.load(quantized(family), "cpu")(answer.sequences).logits.float()
    assert distance(ours(answer.sequences).logits.float(), expected) < 0.03
    assert distance(torch.stack(answer.logits, 1), expected[:, 59:-1]) < 0.03


def test_an_unquantized_checkpoint_loads_as_it_is(source, tmp_path):
    ours = moequant.load(retyped(source("granitemoe"), tmp_path / "fp32", "float32"), "cpu")
    stock = AutoModelForCausalLM.from_pretrained(source("granitemoe"), dtype="float32")
    assert kernels_used(ours) == []
    assert ours.lm_head.weight is ours.get_input_embeddings().weight
    assert_same_generation(ours, stock, **padded_batch())


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_ways_of_generating(pair, options):
    ours, stock = pair()
    assert_same_generation(ours, stock, **padded_batch(), **options)


def test_a_sliding_window(quantized, tmp_path):
    folder = retyped(quantized(dense_bits=4), tmp_path / "window", "float32")
    edit_config(folder, lambda config: config.update(sliding_window=5))
    stock = AutoModelForCausalLM.from_pretrained(dequantized_copy(folder, tmp_path / "plain"), dtype="float32")
    assert_same_generation(moequant.load(folder, "cpu"), stock, input_ids=random_ids(1, 9))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "phimoe"])
def test_router_logits_hidden_states_and_loss(pair, family):
    ids = random_ids()
    actual, expected = (m(ids, labels=ids, output_router_logits=True, output_hidden_states=True) for m in pair(family))
    assert len(actual.router_logits) == 2
    for name in ("router_logits", "hidden_states", "aux_loss", "loss"):
        torch.testing.assert_close(actual[name], expected[name], **EXACT)


def test_a_copy_can_switch_to_eager_attention_and_show_its_weights(pair):
    answers = []
    for each in map(copy.deepcopy, pair()):
        each.set_attn_implementation("eager")
        answers.append(generate(each, **padded_batch(), output_attentions=True).attentions[1])
    assert len(answers[0]) == 2
    torch.testing.assert_close(*answers, **EXACT)


@pytest.mark.parametrize("family", ["mixtral", "phimoe"])
def test_routing_stays_in_fp32_under_autocast(quantized, family):
    model = moequant.load(quantized(family, dense_bits=4), "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(random_ids(), output_router_logits=True).router_logits[0]
    assert logits.dtype == torch.float32 and not torch.equal(logits, logits.bfloat16().float())


def test_generation_sees_an_edited_head(model):
    ids = random_ids(1, 8)
    first = generate(model, input_ids=ids).sequences[0, 8].item()
    other = (first + 1) % model.config.vocab_size
    model.lm_head.weight.data[[first, other]] = model.lm_head.weight.data[[other, first]]
    assert generate(model, input_ids=ids).sequences[0, 8] == other


def test_asking_for_what_it_has_changes_nothing(model):
    before = model(random_ids()).logits
    assert model.to("cpu", torch.bfloat16).cpu().bfloat16() is model
    model.init_weights()
    assert torch.equal(model(random_ids()).logits, before)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, _: model.to("meta"), "cannot move"),
        (lambda model, _: model.half(), "cannot be cast"),
        (lambda model, _: model.to(torch.float32), "cannot be cast"),
        (lambda model, folder: model.save_pretrained(folder / "saved"), "cannot be saved"),
        (lambda model, folder: model.model.save_pretrained(folder / "saved"), "cannot be saved"),
        (lambda model, _: model.load_state_dict(model.state_dict()), "cannot be replaced"),
        (lambda model, _: model.requires_grad_()(random_ids()), "no gradients"),
    ],
)
def test_what_would_go_wrong_is_refused(model, tmp_path, action, message):
    before = model(random_ids()).logits
    with pytest.raises(MoequantError, match=message):
        action(model, tmp_path)
    assert not list(tmp_path.iterdir())
    with torch.no_grad():
        assert torch.equal(model(random_ids()).logits, before)


def test_generation_settings_come_from_their_file_or_else_the_config(quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "model")
    file = folder / "generation_config.json"
    file.write_text(json.dumps({"max_new_tokens": 3, "eos_token_id": 7, "suppress_tokens": [7]}))
    assert moequant.load(folder, "cpu").generate(random_ids(1, 5)).shape == (1, 8)
    file.write_text(json.dumps({"max_new_tokens": -1}))
    with pytest.raises(MoequantError, match="generation settings"):
        moequant.load(folder, "cpu")
    file.unlink()
    assert moequant.load(folder, "cpu").generation_config.eos_token_id == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("minimax_m2", {"num_local_experts": 8, "head_dim": 64}),
        ("afmoe", {"num_experts": 8, "moe_intermediate_size": 64, "head_dim": 64}),
    ],
)
def test_a_router_that_is_handed_its_bias(source, tmp_path, family, settings):
    output = moequant.quantize(source(family, **settings), tmp_path / "w4", recipe="rtn").path
    ours = moequant.load(retyped(output, tmp_path / "fp32", "float32"), "cpu")
    stock = AutoModelForCausalLM.from_pretrained(dequantized_copy(output, tmp_path / "plain"), dtype="float32")
    assert_same_generation(ours, stock, input_ids=random_ids(1))


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_loading_on_demand_gives_the_same_and_keeps_no_layer(quantized, family):
    output = quantized(family, dense_bits=4)
    on_demand = load_on_demand(StoredModel(Checkpoint(output)), torch.device("cpu"))
    assert_same_generation(on_demand, moequant.load(output, "cpu"), input_ids=random_ids(1))
    assert all(weight.is_meta for weight in on_demand.model.layers.state_dict().values())


def test_a_missing_tensor_is_named(quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w2.weight_scale"))
    with pytest.raises(MoequantError, match=r"experts\.2\.w2\.weight_scale"):
        moequant.load(folder, "cpu")


def test_the_triton_kernels_run_a_whole_model(pair, quantized, monkeypatch):
    pytest.importorskip("triton")
    from scripts.gpu_checks.emulator import emulated_gpu

    family, ids = "deepseek_v3", random_ids(1, 3)
    monkeypatch.setattr(dispatch, "_passes", lambda *_: True)  # slow in emulation, and would hide a wrong kernel
    expected = pair(family)[1](ids).logits
    with emulated_gpu():
        ours = moequant.load(quantized(family, dense_bits=4), "cpu")
        assert kernels_used(ours) == ["triton"]
        assert distance(ours(ids).logits.float(), expected) < 0.02
