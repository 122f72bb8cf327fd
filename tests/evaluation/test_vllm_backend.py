"""`moequant eval --backend vllm`. vLLM must be in this same environment."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

import moequant
from tests.evaluation.task_rows import PERPLEXITY_TASK, write_task_data

SMALL_ENGINE = "enforce_eager=True,kv_cache_memory_bytes=67108864,gpu_memory_utilization=0.1,max_gen_toks=8"


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_a_missing_vllm_is_named(source, quantized):
    with pytest.raises(moequant.MoequantError, match="needs vLLM in this environment"):
        moequant.evaluate(source(), quantized(), tasks="mmlu", backend="vllm", cache=False)


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed beside lm-eval")
def test_vllm_scores_like_transformers(source, quantized, tmp_path):
    models, rows, prose = (
        (source("granitemoe"), quantized("granitemoe")),
        write_task_data(tmp_path),
        tmp_path / "p.yaml",
    )
    prose.write_text(json.dumps(PERPLEXITY_TASK))
    expected = moequant.evaluate(
        *models, tasks=["mmlu_anatomy", str(prose)], limit=8, task_data=rows, samples=1, seq_len=16, cache=False
    )
    command = [sys.executable, "-m", "moequant", "eval", *models, "--tasks", f"mmlu_anatomy,gsm8k,{prose}"]
    command += ["--limit", "8", "--task-data", rows, "--samples", "1", "--seq-len", "16", "--no-cache"]
    command += ["--backend", "vllm", "--vllm-args", SMALL_ENGINE, "--json", tmp_path / "eval.json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-4000:]
    assert str(models[0]) in ended.stdout.splitlines()[0]  # the table, and no log before it

    result = json.loads((tmp_path / "eval.json").read_text())
    for ours, theirs in zip(*([each["baseline"], *each["candidates"]] for each in (result, expected)), strict=True):
        bits = [each["tasks"]["prose"]["metrics"]["bits_per_byte,none"] for each in (ours, theirs)]
        assert bits[0] == pytest.approx(bits[1], rel=0.01)
        assert ours["tasks"]["mmlu_anatomy"]["acc"] == theirs["tasks"]["mmlu_anatomy"]["acc"]
        assert ours["tasks"]["gsm8k"]["questions"] == 3
