"""--prune and the stage `refit`, read back by stock transformers."""

import json
import shutil

import pytest
import torch

import moequant
from moequant import MoequantError
from moequant.pipeline import loop as pipeline
from tests.pipeline.test_pipeline import files, ids_file, plant_super_expert
from tests.reference import dequantized_copy, stock_logits
from tests.tiny import FAMILIES, add_draft_layer, edit_tensors, make_tiny, random_ids, read_tensors

SMALL = {"samples": 8, "seq_len": 64}
ONLY_PRUNED = {"prune": 0.25, "expert_bits": 16}
COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def divergence(folder, source, ids):
    expected, actual = (stock_logits(each, ids).log_softmax(-1) for each in (source, folder))
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def recipe_file(folder, stages):
    (folder / "recipe.yaml").write_text(f"stages: {{{stages}}}")
    return folder / "recipe.yaml"


def kept(result, index):
    return result.manifest["layers"][index]["pruning"]["kept"]


@pytest.mark.parametrize("expert_bits", [4, 16])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loses_a_quarter_of_its_experts(source, tmp_path, family, expert_bits):
    options = {"prune": 0.25, "expert_bits": expert_bits, "recipe": "per-expert-gptq"}
    result = moequant.quantize(source(family), tmp_path / "out", **options, **SMALL)
    before, after = (
        next(config_of(folder)[key] for key in COUNT_KEYS if key in config_of(folder))
        for folder in (source(family), result.path)
    )
    assert after == len(kept(result, 1)) == before * 3 // 4
    assert ("quantization_config" in config_of(result.path)) == (expert_bits == 4)
    plain = dequantized_copy(result.path, tmp_path / "plain") if expert_bits == 4 else result.path
    assert divergence(plain, source(family), random_ids()) < 0.1
    expected, actual = stock_logits(plain, random_ids()), moequant.load(result.path, "cpu")(random_ids()).logits
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_experts_that_no_token_reaches_go_without_a_trace(tmp_path):
    model = make_tiny(tmp_path / "model", "deepseek_v3", torch_dtype="float32")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    edit_tensors(model, lambda tensors: tensors[bias].index_fill_(0, torch.tensor([1, 6]), -9))
    result = moequant.quantize(model, tmp_path / "out", **ONLY_PRUNED, **SMALL)
    assert kept(result, 1) == [0, 2, 3, 4, 5, 7]
    assert torch.equal(read_tensors(result.path)[bias], read_tensors(model)[bias][kept(result, 1)])
    torch.testing.assert_close(*(stock_logits(each, random_ids()) for each in (result.path, model)), atol=1e-3, rtol=0)


def test_each_routing_group_loses_equally_many(tmp_path):
    model = make_tiny(tmp_path / "model", "deepseek_v3")

    def silence(tensors):
        for expert in (0, 1):
            tensors[f"model.layers.1.mlp.experts.{expert}.down_proj.weight"].mul_(1e-3)

    edit_tensors(model, silence)
    survivors = kept(moequant.quantize(model, tmp_path / "out", **ONLY_PRUNED, **SMALL), 1)
    assert [sum(expert // 4 == group for expert in survivors) for group in (0, 1)] == [3, 3]
    assert not {0, 1} <= set(survivors)


def test_a_super_expert_stays_though_it_scores_least(tmp_path):
    model = make_tiny(tmp_path / "model")
    ids = plant_super_expert(model)
    edit_tensors(model, lambda tensors: tensors["model.layers.0.block_sparse_moe.experts.1.w2.weight"].mul_(1e-7))
    data = ids_file(tmp_path / "ids.jsonl", ids)
    result = moequant.quantize(model, tmp_path / "out", data=data, **ONLY_PRUNED, **SMALL)
    scores = result.manifest["layers"][0]["pruning"]["scores"]
    assert scores.index(min(scores)) == 1
    assert 1 in kept(result, 0)


@pytest.mark.parametrize("stages", ["prune: {%s}", "gptq: {}, %s"], ids=["pruning", "rounding"])
def test_refitting_lowers_the_error_on_other_text(source, tmp_path, stages):
    ids = random_ids(rows=260, length=64) % 24
    options = {"data": ids_file(tmp_path / "ids.jsonl", ids[:256]), "samples": 254, "seq_len": 64}
    is_pruning, errors = "prune" in stages, []
    options |= {"expert_bits": 16} if is_pruning else {"dense_bits": 4}
    for name, refit in enumerate(("refit: false", "refit: true") if is_pruning else ("", "refit: {}")):
        recipe = recipe_file(tmp_path, stages % refit)
        output = moequant.quantize(source("qwen2_moe"), tmp_path / f"out-{name}", recipe=recipe, **options).path
        plain = output if is_pruning else dequantized_copy(output, tmp_path / f"plain-{name}")
        errors.append(divergence(plain, source("qwen2_moe"), ids[256:]))
    assert errors[1] < 0.9 * errors[0]


def test_a_writer_takes_up_the_rounding_of_the_matrices_before_it(tmp_path):
    """With heads that attend alike, much of v's error can be read off o's input."""
    model, ids, errors = make_tiny(tmp_path / "model", num_key_value_heads=2), random_ids(rows=36, length=64), []

    def flatten_attention(tensors):
        for index in (0, 1):
            tensors[f"model.layers.{index}.self_attn.q_proj.weight"].zero_()
            tensors[f"model.layers.{index}.self_attn.o_proj.weight"].mul_(20)

    edit_tensors(model, flatten_attention)
    options = {"data": ids_file(tmp_path / "ids.jsonl", ids[:32]), "samples": 32, "seq_len": 64, "dense_bits": 4}
    for refit in ("false", "true"):
        recipe = recipe_file(tmp_path, f"gptq: {{refit_writers: {refit}}}")
        output = moequant.quantize(model, tmp_path / refit, recipe=recipe, **options).path
        errors.append(divergence(dequantized_copy(output, tmp_path / f"plain-{refit}"), model, ids[32:]))
    assert errors[1] < 0.85 * errors[0]


def test_tokens_sent_on_to_a_loud_expert_do_not_take_over_the_refit(tmp_path):
    model = make_tiny(tmp_path / "model", "qwen3_moe")
    edit_tensors(model, lambda tensors: tensors["model.layers.0.mlp.experts.1.down_proj.weight"].mul_(1000))
    output = moequant.quantize(model, tmp_path / "out", samples=4, seq_len=32, **ONLY_PRUNED).path
    before, after = (read_tensors(each)["model.layers.0.self_attn.o_proj.weight"].float() for each in (model, output))
    assert (after - before).norm() < 0.2 * before.norm()


def test_the_damage_is_told_for_each_source_on_text_that_calibration_did_not_see(source, tmp_path, run_cli):
    ids = random_ids(rows=12, length=64)
    low, high = ids_file(tmp_path / "low.jsonl", ids % 8), ids_file(tmp_path / "high.jsonl", ids)
    flags = "--prune", 0.5, "--expert-bits", 16, "--data", low, "--data", high, "--samples", 8, "--seq-len", 64
    ran = run_cli("quantize", source("qwen3_moe"), "-o", tmp_path / "out", *flags)
    assert "4 of each layer's 8 experts are dropped" in ran.stderr
    manifest = json.loads((tmp_path / "out" / "moequant.json").read_text())
    assert [each["rows"] for each in manifest["data"]] == [4, 4]
    damage = {each["source"]: each["kl"] for each in manifest["damage"]}
    assert {"low.jsonl", "high.jsonl", "bundled Chinese", "bundled code"} <= damage.keys()
    assert damage["high.jsonl"] == pytest.approx(divergence(tmp_path / "out", source("qwen3_moe"), ids[4:6]), rel=0.2)
    for text in (ran.stdout, (tmp_path / "out" / "README.md").read_text()):
        assert all(name in text for name in damage)


def test_a_draft_layer_is_left_out_and_the_config_says_so(tmp_path):
    model = make_tiny(tmp_path / "model", "glm4_moe", num_hidden_layers=3, num_nextn_predict_layers=1)
    add_draft_layer(model)
    with pytest.warns(UserWarning, match="multi-token-prediction layers are left out"):
        output = moequant.quantize(model, tmp_path / "out", recipe="rtn", prune=0.25, **SMALL).path
    assert config_of(output)["num_nextn_predict_layers"] == 0
    assert not any(".layers.2." in name for name in read_tensors(output))


def test_verify_holds_a_pruned_model_to_its_list_of_survivors(source, quantized, tmp_path):
    output = shutil.copytree(quantized("qwen3_moe", "per-expert-gptq", prune=0.25), tmp_path / "out")
    manifest = json.loads((output / "moequant.json").read_text())
    survivors = manifest["layers"][1]["pruning"]["kept"]
    for claimed, message in ((survivors[::-1], "layer 1 is unlike its source"), (survivors[1:], "is damaged")):
        manifest["layers"][1]["pruning"]["kept"] = claimed
        (output / "moequant.json").write_text(json.dumps(manifest))
        with pytest.raises(MoequantError, match=message):
            moequant.verify(output, source("qwen3_moe"))


def test_an_interrupted_pruning_resumes_to_the_same_bytes(source, quantized, tmp_path, monkeypatch):
    solve, options = pipeline.solve_layer, {"recipe": "max-quality", "prune": 0.25, "samples": 16, "seq_len": 64}
    with monkeypatch.context() as patched:
        patched.setattr(pipeline, "solve_layer", lambda state: 1 / (1 - state.index) and solve(state))
        with pytest.raises(ZeroDivisionError):
            moequant.quantize(source("qwen3_moe"), tmp_path / "out", **options)
    assert any((tmp_path / "out").glob("model-00001-*"))
    resumed = moequant.quantize(source("qwen3_moe"), tmp_path / "out", **options).path
    assert files(resumed) == files(quantized("qwen3_moe", "max-quality", prune=0.25))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"prune": 25}, "--prune must be a number from 0 to 0.75"),
        ("mixtral", {"prune": 0.05}, "what works is from 0.25 to 0.5"),
        ("mixtral", {"prune": 0.75}, "each token takes 2"),
        ("deepseek_v3", {"prune": 0.1}, "8 experts in 2 groups"),
        ("mixtral", {"expert_bits": 16}, "for pruning alone"),
        ("mixtral", {"prune": 0.25, "expert_bits": 16, "dense_bits": 4}, "for pruning alone"),
        ("mixtral", {"expert_bits": 8, "format": "awq"}, "4-bit experts only"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_from_the_config(source, tmp_path, family, options, message):
    (tmp_path / "model").mkdir()
    shutil.copy(source(family) / "config.json", tmp_path / "model")
    with pytest.raises(MoequantError, match=message):
        moequant.quantize(tmp_path / "model", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
