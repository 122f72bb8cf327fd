import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import RepositoryNotFoundError

from moequant.checkpoint.output import OutputFolder
from moequant.pipeline import resources
from tests.tiny import edit_config, tiny_config

SMALL = ("--samples", 8, "--seq-len", 64)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(run, message):
    assert run.returncode == 1
    assert run.stdout == ""
    assert len(run.stderr.splitlines()) == 1
    assert message in run.stderr


def test_quantize_then_verify(run_cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(source("qwen3_moe"), tmp_path / "my [bold]model")
    run = run_cli("quantize", model, *SMALL)
    assert run.returncode == 0, run.stderr
    for expected in ("48 of 48 matrices packed", "times smaller", "Coverage", "vllm serve 'my [bold]model-w4'"):
        assert expected in run.stdout
    assert "is sound" in run_cli("verify", "my [bold]model-w4", "--source", model).stdout


def test_too_little_data_is_reported(run_cli, source, tmp_path):
    (tmp_path / "a.txt").write_text("The tide comes in, and goes out again. " * 30)
    run = run_cli("quantize", source(), "-o", tmp_path / "w4", "--data", tmp_path / "a.txt")
    assert run.returncode == 0, run.stderr
    assert "only 1,024 of the 8,192 tokens" in run.stderr
    assert "--data" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--recipe", "per-expert-awk"), "did you mean per-expert-awq"),
        (("--group-size", 48), "--group-size must be"),
        (("--dense-bits", 3), "--dense-bits must be"),
        (("--samples", 0), "--samples must be at least 1"),
        (("--seq-len", 4096), "longer than the model's context"),
        (("--samples", 10**9), "past the limit"),
        (("--data", "missing.txt"), "no such data file"),
        (("--data", "empty.txt"), "empty.txt is empty"),
        (("--recipe", "rtn", "--data", "empty.txt"), "uses no data"),
        (("--device", "gpu"), "not a device"),
        (("--tp", 2, "--group-size", 128), "use 64 or 32"),
        (("--tp", 4), "2 attention heads"),
        (("--tp", 8), "no group size"),
    ],
)
def test_bad_options_leave_nothing_behind(run_cli, source, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert_refused(run_cli("quantize", source(), "-o", "w4", *arguments), message)
    assert not (tmp_path / "w4").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny_config("llama"), "is a dense model"),
        (tiny_config("gpt2"), "is a dense model"),
        (tiny_config("no_such_type"), "no class for"),
        (tiny_config("gpt_oss", num_local_experts=4), "plain SwiGLU"),
        (tiny_config("mixtral", hidden_size="wide"), "not valid"),
        (tiny_config("mixtral", num_hidden_layers=10**9), "the limit is"),
        (tiny_config("mixtral", quantization_config={"quant_method": "mxfp4"}), "already quantized (mxfp4)"),
        (tiny_config("mixtral", quantization_config="fp8"), "must be a JSON object"),
        (tiny_config("ernie4_5_moe", moe_num_experts=4, moe_k=2), "under another name"),
        (tiny_config("mixtral"), "no weights"),
        ([], "must hold a JSON object"),
    ],
)
def test_models_that_cannot_be_quantized(run_cli, tmp_path, config, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    assert_refused(run_cli("quantize", tmp_path / "model", "-o", tmp_path / "w4"), message)
    assert not (tmp_path / "w4").exists()


def test_no_such_model(run_cli, tmp_path, monkeypatch):
    assert_refused(run_cli("quantize", tmp_path / "nothing" / "here"), "no such model")
    assert_refused(run_cli("quantize", "model.gguf"), "GGUF")

    def not_found(*_, **__):
        response = SimpleNamespace(headers={}, request=None)
        raise RepositoryNotFoundError("404 Client Error.\nMore lines.", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    assert_refused(run_cli("quantize", "owner/model"), "no such model: owner/model")


def test_folders_that_cannot_be_trusted(run_cli, source, tmp_path):
    def refused(message):
        assert_refused(run_cli("quantize", model, "-o", tmp_path / "w4", "--recipe", "rtn"), message)

    model = shutil.copytree(source(), tmp_path / "models" / "model")
    (tmp_path / "private").write_text("a key")
    (model / "LICENSE").symlink_to(tmp_path / "private")
    refused("LICENSE links to")
    (model / "LICENSE").unlink()

    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    refused("model.safetensors is cut off")
    weights.rename(model / "pytorch_model.bin")
    refused("only pickled weights")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../../private"}}))
    refused("points outside")


def test_an_output_that_would_destroy_something(run_cli, source, quantized, tmp_path):
    model = shutil.copytree(source(), tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.txt").write_text("years of work")
    shutil.copytree(quantized(), tmp_path / "finished")
    before = snapshot(tmp_path)
    for output in ("model", "new/../model", "link", "thesis", "finished", "thesis/draft.txt"):
        assert_refused(run_cli("quantize", model, "-o", tmp_path / output, *SMALL), "give -o a new folder")
    assert snapshot(tmp_path) == before


def test_a_job_that_cannot_fit_is_refused_at_once(run_cli, source, tmp_path, monkeypatch):
    arguments = "quantize", source(), "-o", tmp_path / "w4", *SMALL
    monkeypatch.setattr(resources, "free_memory", lambda _: 500_000)
    assert_refused(run_cli(*arguments), "has 500 kB free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400_000))
    assert_refused(run_cli(*arguments), "which has 400 kB free")
    assert not (tmp_path / "w4").exists()


def test_two_runs_on_one_folder(run_cli, source, tmp_path):
    with OutputFolder.claim(tmp_path / "w4") as first:
        assert_refused(run_cli("quantize", source(), "-o", tmp_path / "w4", *SMALL), "in use by another run")
        assert first.work.is_dir()
        first.write_json(first.staged_config, {})


def test_an_output_is_not_quantized_again(run_cli, quantized, tmp_path):
    assert_refused(run_cli("quantize", quantized(), "-o", tmp_path / "again"), "already quantized")


def test_the_largest_group_that_fits_is_chosen(run_cli, source, tmp_path):
    model = shutil.copytree(source("qwen3_moe", moe_intermediate_size=192), tmp_path / "model")
    edit_config(model, lambda config: config.update(unknown_key=[1, 2]))
    assert_refused(run_cli("quantize", model, "-o", tmp_path / "w4", "--group-size", 128), "use 64 or 32")
    run = run_cli("quantize", model, "-o", tmp_path / "w4", "--recipe", "rtn", "--tp", 2)
    assert "groups of 32" in run.stderr
    assert "--tensor-parallel-size 2" in run.stdout


def test_help_and_recipes_do_not_import_torch():
    for arguments in (["--help"], ["quantize", "--help"], ["recipes"], ["recipes", "rtn"]):
        run = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "moequant", *arguments], capture_output=True, text=True
        )
        assert run.returncode == 0
        assert run.stdout
        assert "torch" not in run.stderr
        assert arguments != ["--help"] or "pydantic" not in run.stderr  # typer imports it for a command's options
