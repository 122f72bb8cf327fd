"""`moequant bench`. No test depends on how long anything takes."""

import contextlib
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from moequant import MoequantError
from moequant.benchmark import engines as latency_engines
from moequant.benchmark import kernel_timing, latency
from moequant.benchmark.engines import Session, Setup
from moequant.benchmark.latency import Case
from moequant.evaluation.vllm_args import parse_vllm_args
from moequant.runtime.graph import capture
from tests.runtime.graphs import watch_graphs
from tests.tiny import edit_config, edit_tensors, tiny_config

SMALL = ("--batch-sizes", "1,2", "--prompt-lengths", "8", "--new-tokens", "4", "--rounds", "2")


@pytest.fixture
def events(monkeypatch):
    """Sessions run in this process, and log what they are asked."""
    log = []

    class Logged(Session):
        def token_times(self, prompts, new_tokens):
            log.append((self._setup.model, prompts, new_tokens))
            return super().token_times(prompts, new_tokens)

    monkeypatch.setattr(latency, "open_session", lambda setup: contextlib.nullcontext(Logged(setup)))
    return log


def check_report(result, models):
    assert [model["name"] for model in result["models"]] == list(map(str, models))
    for model in result["models"]:
        assert model["peak_bytes"] > 0
        assert [(case["batch_size"], case["steps"]) for case in model["cases"]] == [(1, 6), (2, 6)]
    assert set(result["models"][1]["not_faster"]) == {"first_token", "token"}


def test_the_command_times_both_models_in_processes_of_their_own(run_cli, source, quantized, tmp_path):
    models = source(), quantized()
    ended = run_cli("bench", *models, *SMALL, "--device", "cpu", "--json", tmp_path / "bench.json")
    assert ended.returncode == 0, ended.stderr
    result = json.loads((tmp_path / "bench.json").read_text())
    check_report(result, models)
    stock, ours = result["models"]
    assert stock["kernel"].startswith("transformers ") and ours["kernel"] == "moequant cpu"
    assert ours["weight_bytes"] < 0.6 * stock["weight_bytes"]
    assert f"{ours['cases'][1]['token_speedup']:.2f}x" in ended.stdout


def test_where_there_are_graphs_the_baseline_is_timed_with_them_too(
    events, monkeypatch, run_cli, source, quantized, tmp_path
):
    watch_graphs(monkeypatch, torch.device("cpu"))
    monkeypatch.setattr(latency_engines, "has_graphs", lambda _: True)
    monkeypatch.setattr(capture, "involves_host", lambda _: False)  # as the CPU's grouped matmul does
    files = "--json", tmp_path / "bench.json", "--html", tmp_path / "bench.html"
    ended = run_cli("bench", source(), quantized(), *SMALL, "--device", "cpu", *files)
    assert ended.returncode == 0, ended.stderr
    stock, ours, graphed = json.loads((tmp_path / "bench.json").read_text())["models"]
    assert (graphed["name"], graphed["graph_of"]) == (f"{source()} + CUDA graph", str(source()))
    assert graphed["kernel"] == stock["kernel"] + " + CUDA graph"
    for case, plain, with_graph in zip(ours["cases"], stock["cases"], graphed["cases"], strict=True):
        assert case["token_speedup"] == plain["token_ms"]["p50"] / case["token_ms"]["p50"]
        assert case["token_speedup_over_graph"] == with_graph["token_ms"]["p50"] / case["token_ms"]["p50"]
    assert f"beside {source()} + CUDA graph:" in " ".join(ended.stdout.split())
    assert "Beside the baseline with a CUDA graph" in (tmp_path / "bench.html").read_text()


def test_an_expert_cache_is_reported_for_the_quantized_model(events, run_cli, source, quantized, tmp_path):
    files = "--json", tmp_path / "bench.json", "--html", tmp_path / "bench.html"
    ended = run_cli("bench", source(), quantized(), *SMALL, "--device", "cpu", "--expert-cache", "110kB", *files)
    assert ended.returncode == 0, ended.stderr
    stock, ours = json.loads((tmp_path / "bench.json").read_text())["models"]
    assert "expert_cache" not in stock["cases"][0] and 80_000 < ours["expert_cache_bytes"] <= 110_000
    for cache in (case["expert_cache"] for case in ours["cases"]):
        assert 0 < cache["hit_rate"] < 1 and cache["bytes_moved_per_request"] > 0
        assert f"{cache['hit_rate']:.1%}" in ended.stdout
        assert f"{cache['hit_rate']:.1%}" in (tmp_path / "bench.html").read_text()


def test_a_model_that_fits_only_with_an_expert_cache_is_timed(events, monkeypatch, quantized):
    files = sum(file.stat().st_size for file in quantized().glob("*.safetensors"))
    monkeypatch.setattr(latency, "free_memory", lambda _: files - 100_000)
    options = {"prompt_lengths": [8], "new_tokens": 2, "rounds": 1, "device": "cpu"}
    with pytest.raises(MoequantError, match="use --expert-cache"):
        latency.bench([str(quantized())], **options)
    assert latency.bench([str(quantized())], expert_cache="60kB", **options)["models"]


def test_vllm_args_take_the_spellings_of_python_and_yaml():
    parsed = parse_vllm_args("a=4, b=True,c=false,d=None,e=1e-3,f='7',g=x=y,h=[1],i=fp8")
    expected = {"a": 4, "b": True, "c": False, "d": None, "e": 0.001, "f": "7", "g": "x=y", "h": [1], "i": "fp8"}
    assert repr(parsed) == repr(expected)


def test_statistics_and_the_cases_that_are_lost():
    runs = [[0.1, 0.11, 0.13], [0.3, 0.33, 0.37], [0.2, 0.25, 0.4]]
    summary = latency.summarize(Case(2, 8), runs)
    assert summary["first_token_ms"] == pytest.approx(200)
    assert summary["token_ms"] == pytest.approx({"p50": 35, "p95": 125, "p99": 145})
    assert summary["tokens_per_second"] == pytest.approx(6 / 0.37)
    slow_start = {"cases": [latency.summarize(Case(2, 8), [[0.4, 0.41]])]}
    latency.compare(slow_start, {"cases": [summary]})
    assert slow_start["cases"][0]["token_speedup"] == pytest.approx(3.5)
    assert slow_start["not_faster"] == {"first_token": [[2, 8]], "token": []}


@pytest.mark.parametrize(("room", "order"), [(10, [0, 1, 0, 1, 1, 0]), (1, [0, 0, 0, 1, 1, 1])])
def test_models_take_turns_on_one_prompt_if_they_fit_together(events, monkeypatch, source, quantized, room, order):
    models = [str(source()), str(quantized())]
    monkeypatch.setattr(latency, "free_memory", lambda _: room * (source() / "model.safetensors").stat().st_size)
    result = latency.bench(models, prompt_lengths=[8], new_tokens=3, rounds=2, device="cpu")
    assert result["interleaved"] == (room > 1)
    assert [models.index(model) for model, _, _ in events] == order
    assert all(prompts == events[0][1] for _, prompts, _ in events)


def test_stop_tokens_and_a_missing_tokenizer_do_not_stop_it(events, quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "model", ignore=shutil.ignore_patterns("*token*", "generation*"))
    edit_config(folder, lambda config: config.update(eos_token_id=list(range(config["vocab_size"]))))
    result = latency.bench([str(folder)], new_tokens=3, rounds=1, device="cpu")
    cases = result["models"][0]["cases"]
    assert {case["prompt_length"] for case in cases} == {32, 128}  # the defaults that fit its context
    assert {case["steps"] for case in cases} == {2}


def test_a_source_that_transformers_would_complete_at_random_is_refused(source, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(MoequantError, match=r"lacks the tensor model\.norm"):
        latency_engines._answer(Setup(str(folder), "hf", torch.device("cpu"), 1, 8, 8, {}), "summary")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-sizes", "1,0"], "positive whole numbers"),
        (["--prompt-lengths", "8,500"], "exceed the context of 512"),
        (["--backend", "onnx"], "--backend must be hf or vllm, not onnx"),
        (["--vllm-args", "a=1"], "needs --backend vllm"),
        (["--backend", "vllm", "--vllm-args", "a"], "KEY=VALUE"),
        (["--expert-cache", "8"], "--expert-cache must be a size"),
        (["--expert-cache", "1MB"], "is for quantized checkpoints"),
        (["--expert-cache", "1MB", "--backend", "vllm"], "only for --backend hf"),
        (["--expert-cache", "1MB", "--kernel"], "--expert-cache does not go with --kernel"),
        (["--tokens", "4"], "--tokens needs --kernel"),
        (["--kernel", "--backend", "vllm"], "--backend does not go with --kernel"),
        (["--kernel", "other"], "takes one model"),
        (["--kernel", "--group-size", "48"], "128, 64, 32"),
    ],
)
def test_bad_input_gets_one_line(run_cli, source, arguments, message):
    ended = run_cli("bench", source(), *arguments)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert message in ended.stderr and ended.stderr.count("\n") == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_one_layer_is_timed_from_a_config_file(run_cli, monkeypatch, tmp_path, family):
    monkeypatch.setattr(kernel_timing, "_BALLAST_BYTES", 1 << 20)
    config, report = tmp_path / "config.json", tmp_path / "layer.json"
    config.write_text(json.dumps(tiny_config(family, hidden_size=192)))
    ended = run_cli(
        "bench", config, "--kernel", "--tokens", "300,1", "--rounds", 1, "--device", "cpu", "--json", report
    )
    assert ended.returncode == 0, ended.stderr
    result = json.loads(report.read_text())
    assert (result["group_size"], result["kernel"]) == (64, "moequant cpu")
    assert [row["tokens"] for row in result["rows"]] == [1, 300]
    assert all(row["relative_error"] < 0.02 for row in result["rows"])  # both sides have the same weights
    weights = result["layer"]["top_k"] * 3 * 192 * 128  # that one token meets
    floor = max(weights * (0.5 + 2 / 64) / result["bytes_per_second"], 2 * weights / result["flops"])
    assert result["rows"][0]["roofline_us"] == pytest.approx(floor * 1e6)


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_a_missing_vllm_is_named(source):
    with pytest.raises(MoequantError, match="needs vLLM in this environment"):
        latency.bench([str(source())], backend="vllm")


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed in this environment")
def test_vllm_times_both_checkpoints(source, quantized, tmp_path):
    models, report = (source(), quantized()), tmp_path / "bench.json"
    options = "--backend", "vllm", "--vllm-args", "enforce_eager=true", "--json", report
    ended = subprocess.run([sys.executable, "-m", "moequant", "bench", *models, *SMALL, *options], capture_output=True)
    assert ended.returncode == 0, ended.stderr[-4000:]
    check_report(json.loads(report.read_text()), models)
