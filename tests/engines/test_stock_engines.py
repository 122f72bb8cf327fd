"""Outputs give the right logits in stock vLLM and stock transformers, in an environment without moequant."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import moequant
from tests.reference import dequantized_copy, distance, stock_logits
from tests.tiny import FAMILIES, make_tiny, random_ids

IDS = random_ids()
# name: (family, options of quantize)
CASES = {
    **{family: (family, {"dense_bits": 4}) for family in FAMILIES},
    "granitemoe-default": ("granitemoe", {}),
    "mixtral-rotated": ("mixtral", {"recipe": "max-quality", "group_size": 64}),
    "qwen3_moe-gptq": ("qwen3_moe", {"recipe": "per-expert-gptq", "group_size": 32}),
    "qwen3_moe-int8": ("qwen3_moe", {"recipe": "rtn", "dense_bits": 8}),
}
IN_VLLM = ("mixtral", "granitemoe", "qwen3_moe", "granitemoe-default", "mixtral-rotated", "qwen3_moe-gptq")


def vllm_has_a_kernel():
    processor = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    return "amx_tile" in processor or ("AuthenticAMD" in processor and "avx512_bf16" in processor)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """For each case: its folder, and the log-probabilities of its dequantized weights and of its source."""
    made = {}
    for name, (family, options) in CASES.items():
        folder = tmp_path_factory.mktemp(name)
        source = make_tiny(folder / "source", family)
        calibration = {} if options.get("recipe") == "rtn" else {"samples": 8, "seq_len": 64}
        output = moequant.quantize(source, folder / "w4", **calibration, **options).path
        models = dequantized_copy(output, folder / "plain"), source
        made[name] = output, *(stock_logits(model, IDS)[:, :-1].log_softmax(-1) for model in models)
    return made


def run_stock(engine, names, checkpoints, folder):
    python = os.environ.get("MOEQUANT_VLLM_PYTHON")
    if not python:
        pytest.skip("needs the stock engines' environment; scripts/test.sh sets it up")
    (folder / "ids.json").write_text(json.dumps(IDS.tolist()))
    command = [python, "-I", Path(__file__).with_name("stock_engine.py"), engine, folder / "ids.json", folder]
    run = subprocess.run([*command, *(checkpoints[name][0] for name in names)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return {name: folder / f"{number}.pt" for number, name in enumerate(names)}


@pytest.fixture(scope="module")
def transformers_results(checkpoints, tmp_path_factory):
    return run_stock("transformers", list(CASES), checkpoints, tmp_path_factory.mktemp("transformers"))


@pytest.fixture(scope="module")
def vllm_results(checkpoints, tmp_path_factory):
    if not vllm_has_a_kernel():
        pytest.skip("vLLM has no int4 expert kernel for this processor; it needs AMD with AVX-512, or Intel AMX")
    return run_stock("vllm", IN_VLLM, checkpoints, tmp_path_factory.mktemp("vllm"))


def check(result, dequantized, source, share):
    """The engine lies much nearer to the stored weights than those lie to their source."""
    assert result.exists(), result.with_suffix(".txt").read_text()
    assert distance(torch.load(result), dequantized) < share * distance(dequantized, source)


@pytest.mark.parametrize("name", CASES)
def test_stock_transformers(name, checkpoints, transformers_results):
    check(transformers_results[name], *checkpoints[name][1:], share=0.5)


@pytest.mark.parametrize("name", IN_VLLM)
def test_stock_vllm(name, checkpoints, vllm_results):
    check(vllm_results[name], *checkpoints[name][1:], share=0.5)
