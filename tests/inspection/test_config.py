"""What `inspect` tells from a config alone."""

import json
import os
import shlex
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

import moequant
from moequant.checkpoint.reader import Checkpoint
from tests.tiny import random_ids, read_tensors, tiny_config

# Billions of parameters, in all and active, as their makers give them.
PUBLISHED = {
    "DeepSeek-R1": ("671", "37"),
    "DeepSeek-V2-Lite": ("15.7", None),
    "DeepSeek-V3": ("671", "37"),
    "Kimi-K2-Instruct": ("1026", "32"),
    "Llama-4-Scout-17B-16E-Instruct": ("109", "17"),
    "Mixtral-8x7B-v0.1": ("46.7", "12.9"),
    "Phi-3.5-MoE-instruct": ("41.9", "6.6"),
    "Qwen1.5-MoE-A2.7B-Chat": ("14.3", "2.7"),
    "Qwen3-30B-A3B": ("30.5", "3.3"),
    "Qwen3-Next-80B-A3B": ("80", "3"),
    "Qwen3.5-35B-A3B": ("35", "3"),
    "deepseek-moe-16b": ("16.4", "2.8"),
    "gpt-oss-20b": ("20.9", None),
}


@pytest.fixture
def configs():
    if "MOEQUANT_DATA" not in os.environ:
        pytest.skip("set MOEQUANT_DATA to a folder whose configs/ holds real models' configs")
    return Path(os.environ["MOEQUANT_DATA"]) / "configs"


@pytest.fixture
def config_file(tmp_path):
    def write(family="mixtral", **changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(tiny_config(family, **changes)))
        return path

    return write


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_configs_give_the_published_counts(configs, run_cli, tmp_path, name):
    assert run_cli("inspect", configs / f"{name}.json", "--json", tmp_path / "out.json").returncode == 0
    result = json.loads((tmp_path / "out.json").read_text())
    total, active = PUBLISHED[name]
    assert result["is_moe"]
    assert f"{result['parameters']['total'] / 1e9:.{int('.' in total)}f}" == total
    if active:  # makers round these down as often as to the nearest
        assert result["parameters"]["active"] / 1e9 == pytest.approx(float(active), abs=0.1 if "." in active else 1)


@pytest.mark.parametrize("name", ["Mixtral-8x7B-v0.1", "gpt-oss-20b"])
def test_the_size_from_a_real_config_is_that_in_its_index(configs, name):
    index = json.loads((configs / f"{name}.index.json").read_text())
    assert moequant.inspect(configs / f"{name}.json")["size"]["current"] == index["metadata"]["total_size"]


def test_counts_are_those_of_the_tensors_on_disk(source):
    tensors = {name: t.numel() for name, t in read_tensors(source("qwen2_moe")).items()}
    idle = sum(count for name, count in tensors.items() if any(f".experts.{e}." in name for e in range(2, 8)))
    result = moequant.inspect(source("qwen2_moe") / "config.json")
    assert result["parameters"]["total"] == sum(tensors.values())
    assert result["parameters"]["active"] == sum(tensors.values()) - idle
    assert [result[key] for key in ("experts", "top_k", "shared_experts", "moe_layers")] == [8, 2, 1, 2]


def test_a_hub_name_costs_only_its_config(config_file, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("weights were fetched"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, filename: asked.append(filename) or config_file())
    result = moequant.inspect("some-org/some-moe")
    assert asked == ["config.json"]
    assert result["commands"] == {
        "quantize": "moequant quantize some-org/some-moe -o some-moe-w4",
        "serve": "vllm serve some-moe-w4 --max-model-len 512",
    }


@pytest.mark.parametrize(
    ("family", "changes", "is_moe", "is_counted", "cause"),
    [
        ("llama", {}, False, True, "dense model"),
        ("gpt_oss", {"num_local_experts": 4}, True, True, "plain SwiGLU"),
        ("mixtral", {"intermediate_size": 48}, True, True, "no group size"),
        ("mixtral", {"quantization_config": {"quant_method": "novel"}}, True, True, "already quantized (novel)"),
        ("unheard_of", {"num_experts": 16}, True, False, "no class"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_still_described(
    config_file, run_cli, tmp_path, family, changes, is_moe, is_counted, cause
):
    ran = run_cli("inspect", config_file(family, **changes), "--json", tmp_path / "out.json")
    result = json.loads((tmp_path / "out.json").read_text())
    assert (ran.returncode, result["is_moe"], bool(result["parameters"]["total"])) == (0, is_moe, is_counted)
    assert cause in ran.stdout
    assert result["size"]["predicted"] is None and result["commands"]["quantize"] is None


def test_the_grouped_cache_is_that_of_transformers(source):
    model = AutoModelForCausalLM.from_pretrained(source())
    with torch.no_grad():
        cache = model(random_ids(3, 20)).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert moequant.inspect(source(), context=20, batch=3)["serving"]["kv_cache"] == held


@pytest.mark.parametrize(
    ("family", "changes", "numbers"),
    [
        ("deepseek_v3", {}, 2 * 400 * (128 + 32)),
        ("mixtral", {"sliding_window": 100}, 2 * 100 * 128),
        ("mixtral", {"sliding_window": 500}, 2 * 400 * 128),
        ("llama4_text", {"attention_chunk_size": 50}, (50 + 400) * 128),
        ("qwen3_next", {}, 400 * 128 + 3 * (64 + 64 + 128) + 2 * 64 * 64),
        ("qwen3_5_moe_text", {"mamba_ssm_dtype": "float32"}, 400 * 128 + 3 * (64 + 64 + 128) + 2 * 2 * 64 * 64),
    ],
)
def test_each_kind_of_attention_keeps_its_own_amount(config_file, family, changes, numbers):
    serving = moequant.inspect(config_file(family, **changes), context=400, batch=3)["serving"]
    assert serving["kv_cache"] == 3 * numbers * 2


def test_layouts_follow_heads_groups_and_experts(config_file):
    path = config_file(num_attention_heads=8, num_key_value_heads=2, intermediate_size=192)
    serving = moequant.inspect(path)["serving"]
    assert (serving["tensor_parallel_sizes"], serving["expert_parallel_sizes"]) == ([1, 2], [2, 4])
    assert [each["group_size"] for each in serving["layouts"]] == [64, 32, 64, 64]
    # Two key heads cannot be spread over more than two GPUs.
    assert [serving["kv_cache"] // each["current"]["kv_cache"] for each in serving["layouts"]] == [1, 2, 2, 2]
    commands = moequant.inspect(path, tp=2, dense_bits=8)["commands"]
    assert shlex.split(commands["quantize"])[-4:] == ["--dense-bits", "8", "--tp", "2"]
    assert "--tensor-parallel-size 4 --enable-expert-parallel" in moequant.inspect(path, tp=4)["commands"]["serve"]


def test_the_fewest_gpus_that_fit_are_chosen(config_file, run_cli):
    path = config_file()
    one, two, _ = (each["quantized"]["total"] for each in moequant.inspect(path)["serving"]["layouts"])
    assert moequant.inspect(path, gpu_memory=int(one / 0.89))["serving"]["chosen"]["gpus"] == 1
    chosen = moequant.inspect(path, gpu_memory=int(one / 0.91))["serving"]["chosen"]
    assert (chosen["gpus"], chosen["expert_parallel"], chosen["group_size"]) == (2, True, 128)
    assert "does not fit on 2 GPUs" in run_cli("inspect", path, "--gpu-memory", f"{two / 2e6:.2f}MB").stdout
    assert moequant.inspect(path, gpu_memory="1.5 GiB")["serving"]["gpu_memory"] == 3 << 29


def test_a_quantized_checkpoint_is_weighed_and_split_by_its_own_groups(quantized):
    folder = quantized("deepseek_v3", dense_bits=4)
    packed = sum(e.size for name, e in Checkpoint(folder).tensors.entries.items() if not name.endswith("_shape"))
    serving = moequant.inspect(folder)["serving"]
    assert serving["layouts"][0]["current"]["weights"] == packed
    assert (serving["tensor_parallel_sizes"], serving["expert_parallel_sizes"]) == ([1], [])
    serving = moequant.inspect(quantized())["serving"]
    assert (serving["tensor_parallel_sizes"], serving["expert_parallel_sizes"]) == ([1], [2])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu-memory", "80"], "--gpu-memory must be a size"),
        (["--batch", "0"], "--batch must be above 0"),
        (["--context", "513"], "context of 512"),
        (["--tp", "3"], "these work: 1, 2"),
        (["--group-size", "48"], "--group-size must be"),
        (["--samples", "4"], "add --data"),
        (["--data", "bundled", "--capacity-factor", "nan"], "--capacity-factor must be above 0"),
        (["--data", "bundled", "--ep", "5"], "4 experts"),
        (["--data", "bundled", "--seq-len", "1"], "--seq-len must be from 2"),
        (["--data", "bundled"], "is a file; give the folder"),
        (["--html", "no/such/page.html"], "no such folder"),
    ],
)
def test_bad_input_gets_one_line(config_file, run_cli, flags, cause):
    ran = run_cli("inspect", config_file(), *flags)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (1, "", 1)
    assert cause in ran.stderr


@pytest.mark.parametrize(
    ("changes", "cause"), [({"model_type": None}, "no model_type"), ({"num_experts_per_tok": 5}, "5 of 4")]
)
def test_a_senseless_config_is_refused(config_file, changes, cause):
    with pytest.raises(moequant.MoequantError, match=cause):
        moequant.inspect(config_file(**changes))


@pytest.mark.parametrize("format", ["compressed-tensors", "awq", "gptq"])
@pytest.mark.parametrize(("family", "dense_bits"), [("qwen2_moe", 16), ("qwen2_moe", 4), ("mixtral", 16)])
def test_serving_an_output_takes_the_bytes_of_its_tensors(quantized, family, dense_bits, format):
    folder = quantized(family, dense_bits=dense_bits, format=format)
    stored = sum(tensor.nbytes for name, tensor in read_tensors(folder).items() if not name.endswith("g_idx"))
    assert moequant.inspect(folder)["serving"]["layouts"][0]["current"]["weights"] == pytest.approx(stored, rel=0.005)
