"""Files that are past their limits or senseless get one line, before anything large is read or built."""

import json
import os
import shutil

import pytest

from moequant.system import json_lines
from tests.cli.test_quantize import assert_refused
from tests.tiny import tiny_config


def sparse_file(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def compressed(**changes):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": group}} | changes}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts to 1000000000; the limit is 4,096"),
        ("mixtral", {"head_dim": 10**10}, "head_dim to 10000000000; the limit is"),
        ("mixtral", {"vision_config": {"depth": 10**9}}, "depth to 1000000000; the limit is 1,024"),
        ("mixtral", {"text_config": "none"}, "text_config"),
        ("mixtral", {"pad_token_id": 10**6}, "cannot build"),
        ("mixtral", compressed(config_groups=[]), "`config_groups` must be an object"),
        ("mixtral", compressed(config_groups={"a": {"weights": {}}}), "`config_groups.a.targets` is missing"),
        ("mixtral", compressed(ignore=["re:("]), "quantization_config of"),
        ("mixtral", {"quantization_config": {"quant_method": ["fp8"]}}, "`quant_method` must be text"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 9]}}, "from 1 up"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [9]}}, "two sides"),
    ],
)
def test_a_config_that_no_command_can_use(run_cli, tmp_path, family, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(family, **changes)))
    for arguments in (["inspect"], ["quantize", "-o", tmp_path / "out"], ["generate"], ["eval", tmp_path]):
        prompt = ["Hi"] * (arguments == ["generate"])
        assert_refused(run_cli(arguments[0], tmp_path, *arguments[1:], *prompt), message)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"max_position_embeddings": 0}, "max_position_embeddings must be at least 2"),
        ("deepseek_v3", {"n_group": None}, "n_group must divide"),
        ("deepseek_v3", {"n_group": 3}, "n_group must divide"),
        ("deepseek_v3", {"topk_group": 3}, "topk_group be from 1"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling must be above 0"),
    ],
)
def test_a_config_that_would_fail_at_the_first_token(run_cli, tmp_path, family, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(family, **changes)))
    assert_refused(run_cli("quantize", tmp_path, "-o", tmp_path / "out"), message)
    assert message in " ".join(run_cli("inspect", tmp_path).stdout.split())


def test_files_past_their_size(run_cli, source, quantized, tmp_path):
    def refused(message, *more):
        assert_refused(run_cli("quantize", model, "-o", tmp_path / "out", *more), message)

    model = shutil.copytree(source(), tmp_path / "model")
    refused("over 64 kB", "--recipe", sparse_file(tmp_path / "big.yaml", 64_001))
    refused("over 256 MB", "--data", sparse_file(tmp_path / "big.txt", 10**10, b"tide " * 1000))
    refused("over 256 MB", "--data", sparse_file(tmp_path / "big.json", 10**10, b'[{"text": "' + b"tide " * 1000))
    assert_refused(run_cli("eval", model, quantized(), "--suite", tmp_path / "big.yaml"), "over 64 kB")
    (model / "model.safetensors").unlink()
    sparse_file(model / "model.safetensors.index.json", 10**10)
    refused("past the limit of 256 MB")
    sparse_file(model / "config.json", 10**10)
    refused("over 16 MB")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "' + "a" * 30_000 + '"}', "line 2: longer than the limit"),
        ('{"input_ids": [' + "9" * 5_000 + "]}", "line 2: a number has too many digits"),
        ("[" * 19_000, "line 2: the JSON is nested too deeply"),
    ],
    ids=["long", "digits", "deep"],
)
def test_a_line_past_its_limits(run_cli, source, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(json_lines, "_LINE_LIMIT", 20_000)
    (tmp_path / "a.jsonl").write_text(f"\n{line}\n")
    assert_refused(run_cli("quantize", source(), "-o", tmp_path / "out", "--data", tmp_path / "a.jsonl"), message)


def test_a_shard_that_is_a_pipe_is_not_waited_for(run_cli, source, tmp_path):
    model = shutil.copytree(source(), tmp_path / "model")
    (model / "model.safetensors").unlink()
    os.mkfifo(model / "a.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "a.safetensors"}}))
    assert_refused(run_cli("quantize", model, "-o", tmp_path / "out"), "a.safetensors is missing")
