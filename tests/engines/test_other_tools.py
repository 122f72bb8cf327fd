"""`eval` reads what the compressed-tensors package writes as the package itself does.

Both our own release of it and the stock engines' are asked: they pack odd widths differently, and only older ones
write act-order.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import moequant
from moequant import MoequantError
from moequant.checkpoint.reader import Checkpoint
from moequant.schemes.packing import PackedWeight
from tests.tiny import edit_config, edit_tensors
from tests.vllm_environment import VLLM_PYTHON, needs_vllm

PYTHONS = {"own": find_spec("compressed_tensors") and sys.executable, "stock": VLLM_PYTHON}
KINDS = (
    *("symmetric", "asymmetric", "per-channel", "asymmetric-per-channel", "per-tensor", "act-order", "experts-differ"),
    *("2-bit", "3-bit", "5-bit", "6-bit", "7-bit", "int-quantized", "fp8", "fp8-groups", "fp8-and-int4"),
    *("nvfp4", "mxfp4", "W8A8", "FP8_DYNAMIC"),
)
SHORT = {"samples": 1, "seq_len": 32, "cache": False}
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.fixture(scope="module")
def model(source):
    return source("qwen3_moe", num_hidden_layers=1, num_experts=4, moe_intermediate_size=64)


@pytest.fixture(scope="module", params=["own", pytest.param("stock", marks=needs_vllm)])
def written(request, model, tmp_path_factory):
    """written(kind) is the folder of such a checkpoint."""
    if not (python := PYTHONS[request.param]):
        pytest.skip("needs compressed-tensors in that environment; scripts/test.sh sets it up")
    results, script = tmp_path_factory.mktemp("other-tool"), Path(__file__).with_name("other_tool.py")
    ended = subprocess.run([python, "-I", script, model, results], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]

    def folder(kind):
        if kind == "act-order" and not (results / kind).exists():
            pytest.skip("this release of compressed-tensors has no act-order")
        return results / kind

    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_eval_scores_the_weights_that_the_package_reads(written, model, tmp_path, kind):
    dequantized, checkpoint = torch.load(written(kind) / "expanded.pt"), Checkpoint(written(kind))
    for name, expected in dequantized.items():
        weight = checkpoint.read(name, expected.shape[1])
        assert torch.equal(weight.dequantize() if isinstance(weight, PackedWeight) else weight, expected), name

    plain = shutil.copytree(model, tmp_path / "plain")
    edit_tensors(plain, lambda tensors: tensors.update(dequantized))
    result = moequant.evaluate(model, [written(kind), plain], **SHORT)
    actual, expected = (each["fidelity"]["held-out"] for each in result["candidates"])
    assert actual == expected and actual["kl"] > 0
    assert ["its activations" in each for each in result["warnings"]] == [True] * (kind in ("W8A8", "FP8_DYNAMIC"))


def test_a_quantized_kv_cache_is_not_passed_over_in_silence(written, model, tmp_path, run_cli):
    folder = shutil.copytree(written("symmetric"), tmp_path / "kv")
    edit_config(folder, lambda config: config["quantization_config"].update(kv_cache_scheme={"num_bits": 8}))
    run = run_cli("eval", model, folder, "--samples", 1, "--seq-len", 32, "--no-cache", "--html", tmp_path / "a.html")
    assert run.returncode == 0
    assert "quantizes its KV cache" in run.stderr and "quantizes its KV cache" in (tmp_path / "a.html").read_text()
    assert moequant.load(folder, "cpu")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("asymmetric", "asymmetric"), ("3-bit", "3-bit int"), ("nvfp4", "4-bit float"), ("W8A8", "its activations")],
)
def test_what_no_kernel_runs_is_refused_elsewhere_with_the_reason(written, model, run_cli, kind, reason):
    folder = written(kind)
    for arguments in (("generate", folder, "Hi"), ("bench", model, folder), ("verify", folder, "--source", model)):
        run = run_cli(*arguments)
        assert run.returncode == 1
        assert reason in run.stderr and "moequant eval" in run.stderr
    assert run_cli("inspect", folder, "--data", "bundled", "--samples", 1, "--seq-len", 32).returncode == 0


def weights_say(**changes):
    return lambda quantization: quantization["config_groups"]["group_0"]["weights"].update(changes)


ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("asymmetric", weights_say(group_size=64), "its config implies"),
        ("asymmetric", weights_say(num_bits=8), "do not hold the 128 codes of 8 bits"),
        ("asymmetric", weights_say(symmetric=True), "zero points"),
        ("symmetric", weights_say(symmetric=False), "lacks the tensor .*weight_zero_point"),
        ("symmetric", weights_say(actorder="group"), "lacks the tensor .*weight_g_idx"),
        ("symmetric", lambda config: config.update(format="marlin-24"), "not marlin-24"),
        ("int-quantized", lambda config: config.update(sparsity_config={"format": "sparse-bitmask"}), "sparse"),
        ("fp8", lambda config: config.update(transform_config=ROTATION), "run-time transforms"),
        ("fp8", lambda config: config.update(format="dense"), "not dense"),
    ],
)
def test_what_would_be_misread_is_refused(written, model, tmp_path, kind, edit, message):
    folder = shutil.copytree(written(kind), tmp_path / "edited")
    edit_config(folder, lambda config: edit(config["quantization_config"]))
    with pytest.raises(MoequantError, match=message):
        moequant.evaluate(model, folder, **SHORT)


def test_an_order_of_columns_that_is_damaged_or_not_declared_is_refused(written, model, tmp_path):
    folder = shutil.copytree(written("act-order"), tmp_path / "edited")
    edit_tensors(folder, lambda tensors: tensors[f"{EXPERT}.weight_g_idx"][0].fill_(99))
    with pytest.raises(MoequantError, match="its g_idx does not give"):
        moequant.evaluate(model, folder, **SHORT)
    edit_config(folder, lambda config: weights_say(actorder=None)(config["quantization_config"]))
    with pytest.raises(MoequantError, match="its config does not declare"):
        moequant.evaluate(model, folder, **SHORT)
