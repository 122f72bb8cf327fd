"""Budgets and pruning on sources and inputs that are out of the ordinary, and every command on what comes of them."""

import json
import shutil

import pytest
import torch

import moequant
from tests.engines.sources import make_source
from tests.planning.test_budget import folder_size, smallest
from tests.tiny import edit_config, edit_tensors, make_tiny, read_tensors, store_in_fp8

SMALL = {"samples": 4, "seq_len": 32}


def claiming(folder, dtype):
    edit_config(folder, lambda config: config.update(torch_dtype=dtype))
    return folder


def with_a_wide_embedding(folder):
    name = "model.embed_tokens.weight"
    edit_tensors(make_tiny(folder, "granitemoe"), lambda tensors: tensors.update({name: tensors[name].float()}))
    return folder


SOURCES = {
    "FP8 with a draft layer": lambda folder: store_in_fp8(make_source(folder, "glm4_moe_mtp")),
    "fp16": lambda folder: make_tiny(folder, "qwen2_moe", torch_dtype="float16"),
    "vision tower": lambda folder: make_source(folder, "llama4"),
    "unlisted": lambda folder: make_tiny(folder, "flex_olmo", num_experts=4),
    "fp32 called bf16": lambda folder: claiming(make_tiny(folder, "qwen3_moe", torch_dtype="float32"), "bfloat16"),
    "bf16 called fp32": lambda folder: claiming(make_tiny(folder, "deepseek"), "float32"),
    "tied fp32 embedding": with_a_wide_embedding,
}


@pytest.mark.filterwarnings("ignore:the (residual|multi-token)", "ignore:nothing is refitted")
@pytest.mark.parametrize("kind", SOURCES)
def test_the_smallest_size_that_is_stated_works_and_is_not_far_off(tmp_path, kind):
    model, options = SOURCES[kind](tmp_path / "model"), SMALL | {"recipe": "max-quality"}
    budget = smallest(model, tmp_path / "out", **options)
    output = moequant.quantize(model, tmp_path / "out", target_size=budget, **options).path
    assert budget - 45_000 < folder_size(output) <= budget


def test_long_texts_that_the_output_repeats_count_towards_the_budget(source, tmp_path):
    model = shutil.copytree(source(), tmp_path / "model")
    (model / "README.md").write_text(f"---\nlicense_name: {'é' * 20_000}\n---\n", encoding="utf-8")
    (tmp_path / "mine.yaml").write_text(f"description: {'é' * 20_000}", encoding="utf-8")
    data = [tmp_path / f"{'潮' * 80}{number}.jsonl" for number in range(48)]
    for file in data:
        file.write_text(json.dumps({"input_ids": list(range(16))}))
    options = {"recipe": tmp_path / "mine.yaml", "data": data, "samples": 96, "seq_len": 4}
    budget = smallest(model, tmp_path / "out", **options)
    assert folder_size(moequant.quantize(model, tmp_path / "out", target_size=budget, **options).path) <= budget


def test_a_budget_past_all_need(source, tmp_path):
    result = moequant.quantize(source(), tmp_path / "out", recipe="rtn", target_size="999999999TB", **SMALL)
    assert result.manifest["schemes"]["experts"]["bits"] == 8


def test_groups_stay_equal_even_if_the_config_calls_its_routing_greedy(source, tmp_path):
    model = source("deepseek_v3", topk_method="greedy")  # which this class does not heed
    assert moequant.quantize(model, tmp_path / "out", recipe="rtn", prune=0.15, **SMALL).manifest["pruned_experts"] == 2


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_calibration_sees_every_token_whichever_experts_the_config_asks_for(source, tmp_path, implementation):
    model = source(experts_implementation=implementation)
    layers = moequant.quantize(model, tmp_path / "out", **SMALL).manifest["layers"]
    assert [sum(layer["experts"]["tokens"]) for layer in layers] == [4 * 32 * 2] * 2


@pytest.mark.parametrize(("dtype", "peak"), [("bfloat16", 1e6), ("float16", 6e4)])
def test_a_huge_weight_leaves_everything_finite(tmp_path, dtype, peak):
    model, name = make_tiny(tmp_path / "model", torch_dtype=dtype), "model.layers.1.block_sparse_moe.experts.1.w2"
    edit_tensors(model, lambda tensors: tensors[f"{name}.weight"][0, 0].fill_(peak))
    tensors = read_tensors(moequant.quantize(model, tmp_path / "out", **SMALL).path)
    assert all(torch.isfinite(tensor).all() for tensor in tensors.values())


@pytest.mark.parametrize(
    "options",
    [
        {"prune": 0.25, "expert_bits": 16},
        {"prune": 0.25, "format": "awq", "tp": 2},
        {"expert_bits": 8, "dense_bits": 8},
        {"target_size": "1070kB", "mixed_experts": True, "dense_bits": 16},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_other_commands_take_every_kind_of_output(source, quantized, run_cli, tmp_path, options):
    model, output = source("qwen3_moe"), quantized("qwen3_moe", "per-expert-gptq", **options)
    short, page = ("--samples", 1, "--seq-len", 16), ("--html", tmp_path / "page.html")
    cache = () if options.get("expert_bits") == 16 else ("--expert-cache", "200kB")
    for arguments in (
        ("inspect", output, "--data", "bundled", *short, *page),
        ("eval", model, output, "--no-cache", *short, *page),
        ("generate", output, "Hi", "--max-new-tokens", 2, *cache),
    ):
        run = run_cli(*arguments)
        assert run.returncode == 0, run.stderr
