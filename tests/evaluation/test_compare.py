"""`moequant eval` with no tasks."""

import json
import os
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import moequant
from moequant import MoequantError
from moequant.checkpoint.manifest import MANIFEST
from moequant.evaluation import compare
from tests.evaluation.task_rows import write_rows
from tests.tiny import edit_tensors, random_ids

SMALL = {"samples": 2, "seq_len": 32}
FLAGS = ("--samples", 2, "--seq-len", 32)


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def measured(monkeypatch):
    """The names of the candidates that were run, not read from the cache."""
    names, measure = [], compare.measure_fidelity

    def record(source, candidates, *rest):
        names.extend(candidate.checkpoint.name for candidate in candidates)
        return measure(source, candidates, *rest)

    monkeypatch.setattr(compare, "measure_fidelity", record)
    return names


def ids_file(path, ids):
    write_rows(path, [{"input_ids": row} for row in ids.tolist()])
    return str(path)


def test_fidelity_equals_that_of_whole_models(source, tmp_path):
    original = source("mixtral", torch_dtype="float32")
    noisy = shutil.copytree(original, tmp_path / "noisy")
    edit_tensors(noisy, lambda tensors: [t.copy_((t * 40).round() / 40) for t in tensors.values()])
    texts = {
        ids_file(tmp_path / f"{n}.jsonl", ids): ids for n, ids in enumerate([random_ids(2, 32), random_ids(1, 32, 1)])
    }
    result = moequant.evaluate(original, [noisy, original], data=list(texts), **SMALL)

    models = [AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False) for folder in (original, noisy)]
    for name, ids in texts.items():
        outputs = [model(ids, output_router_logits=True) for model in models]
        p, q = (output.logits[:, 1:].log_softmax(-1) for output in outputs)
        kl = (p.exp() * (p - q)).sum(-1)
        perplexities = [(-each[:, :-1].gather(2, ids[:, 2:, None]).mean()).exp().item() for each in (p, q)]
        chosen = [torch.stack(o.router_logits).view(2, *ids.shape, -1)[:, :, 1:].topk(2).indices for o in outputs]
        shared = (chosen[0][..., None] == chosen[1][..., None, :]).sum((1, 2, 3, 4)) / chosen[0][0].numel()
        figures = result["candidates"][0]["fidelity"][name]
        assert figures.pop("routing_agreement") == pytest.approx(shared.tolist())
        expected = {
            "tokens": kl.numel(),
            "kl": kl.mean().item(),
            "kl_p99": kl.quantile(0.99).item(),
            "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
            "perplexity": perplexities[1],
            "source_perplexity": perplexities[0],
        }
        assert figures == pytest.approx(expected, rel=1e-3)
        assert result["baseline"]["fidelity"][name]["perplexity"] == pytest.approx(perplexities[0], rel=1e-3)
        assert result["candidates"][1]["fidelity"][name]["kl"] == 0


def test_the_command_prints_and_gates_without_lm_eval(source, quantized, run_cli, tmp_path, monkeypatch):
    for name in ["lm_eval", "datasets", *sys.modules]:
        if name.partition(".")[0] in ("lm_eval", "datasets"):
            monkeypatch.setitem(sys.modules, name, None)
    # Ours are imported afresh, so that an import at the top of one would fail.
    for name in [name for name in sys.modules if name.startswith("moequant.evaluation.")]:
        monkeypatch.setattr(moequant.evaluation, name.rpartition(".")[2], sys.modules[name])
        monkeypatch.delitem(sys.modules, name)
    command = ("eval", source("granitemoe"), quantized("granitemoe"), *FLAGS)

    passed = run_cli(*command, "--json", tmp_path / "eval.json", "--fail-above-kl", 1)
    result = json.loads((tmp_path / "eval.json").read_text())
    kl = result["candidates"][0]["fidelity"]["held-out"]["kl"]
    assert passed.returncode == 0 and f"{kl:.3g}" in passed.stdout and 0 < kl < 1
    assert result["candidates"][0]["size"] < result["baseline"]["size"] / 2

    failed = run_cli(*command, "--fail-above-kl", kl / 2)
    assert (failed.returncode, failed.stdout) == (3, passed.stdout)
    assert "KL on held-out" in failed.stderr
    assert "need lm-eval" in run_cli(*command, "--tasks", "mmlu").stderr


def test_the_cache_serves_only_the_same_weights_and_tokens(source, quantized, tmp_path, measured):
    candidate = shutil.copytree(quantized(), tmp_path / "candidate")
    text = ids_file(tmp_path / "text.jsonl", random_ids(2, 32))

    def run(**options):
        measured.clear()
        return moequant.evaluate(source(), candidate, data=text, **SMALL | options)["candidates"]

    first = run()
    assert run() == first and not measured
    assert run(cache=False) == first and measured
    assert run(seq_len=16) != first
    ids_file(tmp_path / "text.jsonl", random_ids(2, 32, seed=1))
    second = run()
    assert second != first

    shard = max(candidate.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    before = shard.stat()
    shard.write_bytes(shard.read_bytes()[:-4096] + bytes(4096))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` or rsync would leave it
    assert run() != second


def test_a_damaged_cache_costs_only_a_warning(source, quantized, cache_home):
    first = moequant.evaluate(source(), quantized(), **SMALL)
    for file in cache_home.rglob("*.sqlite"):
        file.write_bytes(b"damaged" * 100)
    with pytest.warns(UserWarning, match="cannot use the cache"):
        assert moequant.evaluate(source(), quantized(), **SMALL) == first


def test_calibration_text_is_recognised_by_name_and_by_content(source, quantized, tmp_path):
    seen = ids_file(tmp_path / "seen.jsonl", random_ids(4, 16))
    used = moequant.evaluate(source(), quantized(), data=seen, samples=4, seq_len=16)["settings"]["data"][0]
    candidate = shutil.copytree(quantized(), tmp_path / "candidate")
    manifest = json.loads((candidate / MANIFEST).read_text())
    (candidate / MANIFEST).write_text(json.dumps(manifest | {"data": [used | {"source": "calibration.jsonl"}]}))

    namesake = ids_file(tmp_path / "calibration.jsonl", random_ids(4, 16, seed=1))
    unseen = ids_file(tmp_path / "unseen.jsonl", random_ids(4, 16, seed=2))
    warnings = moequant.evaluate(source(), candidate, data=[seen, namesake, unseen], **SMALL)["warnings"]
    assert [[name in warning for name in (seen, namesake)] for warning in warnings] == [[True, False], [False, True]]


@pytest.mark.parametrize("seq_len", [16, 40])
def test_fidelity_is_measured_past_what_any_candidate_was_calibrated_on(
    source, tmp_path, monkeypatch, run_cli, seq_len
):
    ids, seen = random_ids(40, 16), []
    text = ids_file(tmp_path / "mine.jsonl", ids)
    outputs = [tmp_path / "4", tmp_path / "9"]
    for output in outputs:
        flags = "--recipe", "per-expert-gptq", "--data", text, "--samples", output.name, "--seq-len", 16
        assert (
            f"moequant eval {source()} {output} --data {text}"
            in run_cli("quantize", source(), "-o", output, *flags).stdout
        )
    measure = compare.measure_fidelity
    monkeypatch.setattr(compare, "measure_fidelity", lambda *given: seen.append(given[2][0].ids) or measure(*given))
    renamed = shutil.copy(text, tmp_path / "renamed.jsonl")
    assert not moequant.evaluate(source(), outputs, data=renamed, samples=3, seq_len=seq_len)["warnings"]
    unseen = ids[9:].flatten().unfold(0, 3 * seq_len, 1)
    assert (unseen[: 2 * seq_len] == seen[0].flatten()).all(1).any()


def test_calibration_files_that_were_joined_get_a_warning(source, tmp_path):
    ids = random_ids(40, 16)
    first, second, joined = (ids_file(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate((ids[:4], ids[4:], ids)))
    options = {"recipe": "per-expert-gptq", "data": [first, second], "samples": 16, "seq_len": 16}
    output = moequant.quantize(source(), tmp_path / "w4", **options).path
    warnings = moequant.evaluate(source(), output, data=[first, second, joined], **SMALL)["warnings"]
    assert [[name in warning for name in (first, joined)] for warning in warnings] == [[True, False], [False, True]]


def test_a_candidate_that_gives_nan_never_passes(source, tmp_path):
    broken = shutil.copytree(source(), tmp_path / "broken")
    edit_tensors(broken, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(MoequantError, match="broken is broken"):
        moequant.evaluate(source(), broken, fail_above_kl=0.1, **SMALL)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--fail-above-drop", 1), "--fail-above-drop concerns task scores"),
        (("--backend", "vllm"), "--backend concerns task scores"),
        (("--fail-above-kl", "nan"), "must be a number from 0 up"),
        (("--samples", 0), "--samples must be at least 1"),
        (("--seq-len", 2), "--seq-len must be from 3"),
        (("--seq-len", 513), "longer than the model's context of 512"),
        (("--data", "absent.txt"), "no such data file"),
        (("--suite", "absent"), "not one of full, quick, standard"),
        (("--tasks", "mmlu", "--limit", 0), "--limit must be a whole number from 1"),
        (("--tasks", "mmlu", "--backend", "sglang"), "must be hf or vllm"),
        (("--tasks", "mmlu", "--vllm-args", "seed=1"), "needs --backend vllm"),
        (("--tasks", "mmlu", "--task-data", "absent"), "must be a folder"),
        (("--json", "absent/eval.json"), "no such folder"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(source, quantized, run_cli, measured, flags, cause):
    ended = run_cli("eval", source(), quantized(), *flags)
    assert (ended.returncode, ended.stdout, measured) == (1, "", [])
    assert cause in ended.stderr and ended.stderr.count("\n") == 1


def test_an_unrelated_or_incomplete_candidate_is_refused_before_any_work(source, tmp_path, measured):
    with pytest.raises(MoequantError, match="vocabularies differ"):
        moequant.evaluate(source(), source(vocab_size=320))
    partial = shutil.copytree(source(), tmp_path / "partial")
    edit_tensors(partial, lambda tensors: tensors.pop("model.layers.1.input_layernorm.weight"))
    with pytest.raises(MoequantError, match="lacks the tensor"):
        moequant.evaluate(source(), partial)
    assert not measured


def test_the_table_the_page_and_the_json_say_when_experts_are_pruned(source, quantized, run_cli, tmp_path):
    whole, pruned = quantized("qwen3_moe"), quantized("qwen3_moe", "per-expert-gptq", prune=0.25)
    bare = shutil.copytree(pruned, tmp_path / "bare", ignore=shutil.ignore_patterns(MANIFEST))
    files = "--json", tmp_path / "result.json", "--html", tmp_path / "page.html"
    ended = run_cli("eval", source("qwen3_moe"), whole, pruned, bare, *FLAGS, *files)
    result = json.loads((tmp_path / "result.json").read_text())
    counts = [(each["experts"], each["pruned_experts"]) for each in (result["baseline"], *result["candidates"])]
    assert counts == [(8, 0), (8, 0), (6, 2), (6, 2)]
    assert sum("2 of each layer's 8 experts pruned" in each for each in result["warnings"]) == 2
    for text in (ended.stdout, (tmp_path / "page.html").read_text()):
        assert "Experts pruned" in text and text.count("2 of 8") == 2
    assert "pruned" not in run_cli("eval", source("qwen3_moe"), whole, *FLAGS).stdout.lower()
    assert moequant.evaluate(pruned, pruned, **SMALL)["candidates"][0]["pruned_experts"] == 2
