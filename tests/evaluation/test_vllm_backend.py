"""`moequant eval --backend vllm`."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import moequant
from tests.evaluation.task_rows import PERPLEXITY_TASK, write_task_data
from tests.vllm_environment import VLLM_PYTHON, needs_vllm

SMALL_ENGINE = (
    "enforce_eager=True,kv_cache_memory_bytes=67108864,gpu_memory_utilization=0.1,max_gen_toks=8,max_length=512"
)
SMALL_ENGINE += ",distributed_executor_backend=uni"
OFFLINE_IN_ONE_PROCESS = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_a_missing_vllm_is_named(source, quantized):
    remedy = "pip install vllm" if sys.version_info < (3, 15) else "it has no build for Python 3.15"
    with pytest.raises(moequant.MoequantError, match=f"needs vLLM in this environment: {remedy}"):
        moequant.evaluate(source(), quantized(), tasks="mmlu", backend="vllm", cache=False)


def use_engine(monkeypatch, engine):
    monkeypatch.setitem(sys.modules, "lm_eval.models.vllm_causallms", SimpleNamespace(VLLM=engine))
    monkeypatch.setattr("moequant.evaluation.backends.version", lambda _: "1.0")
    monkeypatch.setenv("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def score_anatomy(models, folder, vllm_args):
    options = {"task_data": write_task_data(folder), "samples": 1, "seq_len": 16, "cache": False}
    return moequant.evaluate(*models, tasks="mmlu_anatomy", backend="vllm", vllm_args=vllm_args, **options)


def test_data_parallel_workers_load_each_model_once(source, quantized, tmp_path, monkeypatch):
    calls = []

    class DataParallel:
        """As lm-eval's: it has no `model`, and every call loads the checkpoint anew."""

        def __init__(self, pretrained, **_):
            self.folder = Path(pretrained)

        def loglikelihood(self, requests, **_):
            calls.append((self.folder, len(requests)))
            return [(-1.0, False)] * len(requests)

    use_engine(monkeypatch, DataParallel)
    score_anatomy((source(), quantized()), tmp_path, "data_parallel_size=2")
    assert calls == [(source(), 40 * 4), (quantized(), 40 * 4)]


@pytest.mark.parametrize("error", [ModuleNotFoundError("ray is required"), AssertionError("but not both")], ids=repr)
def test_settings_that_lm_eval_refuses_get_its_reason(source, quantized, tmp_path, monkeypatch, error):
    def refuse(*_, **__):
        raise error

    use_engine(monkeypatch, refuse)
    with pytest.raises(moequant.MoequantError, match=f"vLLM cannot load .*{error}"):
        score_anatomy((source(), quantized()), tmp_path, None)


def test_the_settings_cannot_replace_the_model(source, quantized, tmp_path):
    with pytest.raises(moequant.MoequantError, match="cannot set model"):
        score_anatomy((source(), quantized()), tmp_path, f"model={source()}")


def vllm_under_its_own_name(folder):
    """A folder for PYTHONPATH. lm-eval asks for the version of `vllm`, and the CPU build is installed as `vllm-cpu`."""
    ask = "from importlib.metadata import version; print(version('vllm-cpu'))"
    release = subprocess.check_output([VLLM_PYTHON, "-c", ask], text=True).strip().partition("+")[0]
    (record := folder / f"vllm-{release}+cpu.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}+cpu\n")
    return folder


@needs_vllm
def test_vllm_scores_like_transformers(source, quantized, tmp_path):
    # Pruned and not packed, since vLLM has int4 kernels for few CPUs. tests/engines runs packed outputs.
    models = source("granitemoe"), quantized("granitemoe", expert_bits=16, prune=0.25)
    rows, prose = write_task_data(tmp_path), tmp_path / "p.yaml"
    prose.write_text(json.dumps(PERPLEXITY_TASK))
    expected = moequant.evaluate(
        *models, tasks=["mmlu_anatomy", str(prose)], limit=8, task_data=rows, samples=1, seq_len=16, cache=False
    )
    command = [VLLM_PYTHON, "-m", "moequant", "eval", *models, "--tasks", f"mmlu_anatomy,gsm8k,{prose}"]
    command += ["--limit", "8", "--task-data", rows, "--samples", "1", "--seq-len", "16", "--no-cache"]
    command += ["--backend", "vllm", "--vllm-args", SMALL_ENGINE, "--json", tmp_path / "eval.json"]
    path = os.pathsep.join(map(str, (Path(moequant.__file__).parents[1], vllm_under_its_own_name(tmp_path))))
    ended = subprocess.run(
        command, env=os.environ | OFFLINE_IN_ONE_PROCESS | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-4000:]
    assert str(models[0]) in ended.stdout.splitlines()[0]  # the table, and no log before it

    result = json.loads((tmp_path / "eval.json").read_text())
    for ours, theirs in zip(*([each["baseline"], *each["candidates"]] for each in (result, expected)), strict=True):
        bits = [each["tasks"]["prose"]["metrics"]["bits_per_byte,none"] for each in (ours, theirs)]
        assert bits[0] == pytest.approx(bits[1], rel=0.01)
        assert ours["tasks"]["mmlu_anatomy"]["acc"] == theirs["tasks"]["mmlu_anatomy"]["acc"]
        assert ours["tasks"]["gsm8k"]["questions"] == 3
