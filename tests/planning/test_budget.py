"""--target-size."""

import json
import re
import shutil

import pytest

import moequant
from moequant import MoequantError
from moequant.pipeline import fitting, job
from moequant.pipeline import loop as pipeline
from moequant.system.sizes import parse_size
from tests.pipeline.test_pipeline import files, ids_file
from tests.pipeline.test_pruning import config_of, divergence
from tests.reference import dequantized_copy, stock_logits
from tests.tiny import FAMILIES, edit_tensors, make_tiny, random_ids, read_tensors

SMALL = {"samples": 8, "seq_len": 64, "recipe": "per-expert-gptq"}


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


def smallest(model, scratch, **options):
    with pytest.raises(MoequantError, match="too small") as refusal:
        moequant.quantize(model, scratch, target_size="1kB", **SMALL | options)
    assert not scratch.exists()
    return parse_size(re.search(r"smallest that works is ([\w.]+)", str(refusal.value))[1], "")


def parts(result):
    return result.manifest["schemes"]["parts"]


def bits(scheme):
    return scheme["bits"] if scheme else 16


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_fits_a_budget_and_runs(source, tmp_path, family):
    budget = smallest(source(family), tmp_path / "out") + 60_000
    result = moequant.quantize(source(family), tmp_path / "out", target_size=budget, **SMALL)
    assert 0.85 * budget < folder_size(result.path) <= budget
    assert not result.manifest["pruned_experts"]
    assert len({json.dumps(scheme) for scheme in parts(result).values()}) > 1
    expected = stock_logits(dequantized_copy(result.path, tmp_path / "plain"), random_ids())
    actual = moequant.load(result.path, "cpu")(random_ids()).logits
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_more_bytes_buy_less_error(source, tmp_path):
    model, errors = source("qwen3_moe"), []
    least = smallest(model, tmp_path / "out")
    for budget in (least, least + 100_000, 10**9):
        result = moequant.quantize(model, tmp_path / f"out-{budget}", target_size=budget, **SMALL)
        assert folder_size(result.path) <= budget and not result.manifest["pruned_experts"]
        errors.append(divergence(dequantized_copy(result.path, tmp_path / f"plain-{budget}"), model, random_ids(8)))
    assert errors == sorted(errors, reverse=True)
    assert result.manifest["schemes"]["experts"]["bits"] == 8


def test_experts_are_pruned_only_when_asked(source, tmp_path, run_cli):
    model = source("qwen3_moe")
    budget = smallest(model, tmp_path / "out") - 20_000
    flags = "--target-size", f"{budget / 1000}kB", "--recipe", "rtn", "--samples", 2, "--seq-len", 64
    refused = run_cli("quantize", model, "-o", tmp_path / "out", *flags)
    assert refused.returncode == 1 and not (tmp_path / "out").exists()
    assert re.search(r"that works is \d+kB; to go lower, --prune 0\.125 reaches", " ".join(refused.stderr.split()))
    said = run_cli("quantize", model, "-o", tmp_path / "out", *flags, "--prune", 0.125).stderr
    assert "1 of each layer's 8 experts are dropped" in said and "self_attn.o_proj: " in said
    assert folder_size(tmp_path / "out") <= budget


def test_each_flag_that_a_refusal_names_reaches_the_size_it_gives(source, tmp_path):
    model, fixed = source("qwen3_moe"), {"expert_bits": 8, "dense_bits": 16}
    with pytest.raises(MoequantError) as refusal:
        moequant.quantize(model, tmp_path / "out", target_size="1kB", **fixed)
    ways = re.findall(r"--([\w-]+) ([\d.]+) reaches ([\w.]+)", str(refusal.value))
    assert [flag for flag, _, _ in ways] == ["expert-bits", "dense-bits", "prune"]
    for flag, value, size in ways:
        lower = smallest(model, tmp_path / "out", **fixed | {flag.replace("-", "_"): json.loads(value)})
        assert lower == parse_size(size, "") < smallest(model, tmp_path / "out", **fixed)
    with pytest.raises(MoequantError, match="a larger --group-size reaches"):
        moequant.quantize(model, tmp_path / "out", target_size="1kB", group_size=32)


def test_the_bytes_go_to_the_layer_that_matters(tmp_path):
    for quiet in (0, 1):
        model = make_tiny(tmp_path / f"model-{quiet}")
        writer = f"model.layers.{quiet}.self_attn.o_proj.weight"
        edit_tensors(model, lambda tensors, writer=writer: tensors[writer].mul_(0.01))
        budget = smallest(model, tmp_path / "out") + 45_000
        chosen = parts(moequant.quantize(model, tmp_path / f"out-{quiet}", target_size=budget, **SMALL))
        by_layer = [sum(bits(chosen[f"layers.{i}.self_attn.{m}_proj"]) for m in "qo") for i in (quiet, 1 - quiet)]
        assert by_layer[0] == 8 < by_layer[1]
        assert (
            len({json.dumps(chosen[f"layers.{1 - quiet}.self_attn.{m}_proj"]) for m in "qkv"}) == 1
        )  # vLLM fuses them


def test_the_estimate_is_near_the_divergence(source, tmp_path, monkeypatch):
    estimates, estimate = [], fitting.estimated_loss
    monkeypatch.setattr(fitting, "estimated_loss", lambda *given: estimates.append(estimate(*given)) or estimates[-1])
    model, data = source("qwen2_moe"), ids_file(tmp_path / "ids.jsonl", random_ids(8, 64, seed=1))
    options = SMALL | {"recipe": "rtn", "data": data, "target_size": smallest(model, tmp_path / "out")}
    output = moequant.quantize(model, tmp_path / "out", **options).path
    measured = divergence(dequantized_copy(output, tmp_path / "plain"), model, random_ids(8, 64))
    assert estimates[0] == pytest.approx(measured, rel=0.3)


def test_experts_differ_by_layer_only_when_asked(source, tmp_path):
    model = source("qwen3_moe")
    budget = smallest(model, tmp_path / "out", dense_bits=16) + 260_000
    for mixed in (False, True):
        options = {"target_size": budget, "dense_bits": 16, "mixed_experts": mixed}
        output = moequant.quantize(model, tmp_path / str(mixed), **options, **SMALL).path
        tensors = read_tensors(output)
        widths = {tensors[f"model.layers.{i}.mlp.experts.0.up_proj.weight_packed"].shape[1] for i in (0, 1)}
        assert widths == ({16, 32} if mixed else {16})
        assert ("differs by layer" in (output / "README.md").read_text()) == mixed
        assert "model.layers.0.self_attn.q_proj.weight" in tensors
    expected = stock_logits(dequantized_copy(output, tmp_path / "plain"), random_ids())
    actual = moequant.load(output, "cpu")(random_ids()).logits
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_a_tied_model_is_untied_only_with_bytes_to_spare(source, tmp_path):
    model, options = source("granitemoe"), SMALL | {"recipe": "max-quality"}
    for budget, is_tied in ((smallest(model, tmp_path / "out"), True), (10**9, False)):
        output = moequant.quantize(model, tmp_path / str(budget), target_size=budget, **options).path
        assert config_of(output)["tie_word_embeddings"] == is_tied
        assert folder_size(output) <= budget


def test_a_run_that_stopped_before_its_head_resumes_to_the_same_bytes(source, tmp_path, monkeypatch):
    options = SMALL | {"target_size": smallest(source("qwen3_moe"), tmp_path / "out")}
    with monkeypatch.context() as patched:
        patched.setattr(pipeline, "solve_head", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            moequant.quantize(source("qwen3_moe"), tmp_path / "out", **options)
    with pytest.raises(MoequantError, match=r"other inputs \(target_size, budget\)"):
        moequant.quantize(source("qwen3_moe"), tmp_path / "out", **options | {"target_size": "1GB"})
    resumed = moequant.quantize(source("qwen3_moe"), tmp_path / "out", **options).path
    assert "lm_head.weight_packed" in read_tensors(resumed)
    assert files(resumed) == files(moequant.quantize(source("qwen3_moe"), tmp_path / "whole", **options).path)


def test_an_output_over_its_budget_is_never_finished(source, tmp_path, monkeypatch):
    monkeypatch.setattr("moequant.planning.budget.folder_limit", lambda *_: 0)
    with pytest.raises(MoequantError, match="over the 1,000 of --target-size"):
        moequant.quantize(source(), tmp_path / "out", target_size="1kB", **SMALL)
    assert not (tmp_path / "out" / "config.json").exists()


def test_a_hopeless_budget_needs_no_weights_to_be_refused(source, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(source() / "config.json", tmp_path / "model")
    assert not job.is_at_hand(tmp_path / "model")
    with pytest.raises(
        MoequantError, match=r"the smallest that works is, by its config, about .* --prune 0\.5 reaches"
    ):
        moequant.quantize(tmp_path / "model", tmp_path / "out", target_size="100kB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_size": "16"}, "--target-size must be a size such as"),
        ({"target_size": "1GB", "format": "gptq"}, "holds only one"),
        ({"target_size": "1GB", "expert_bits": 16, "prune": 0.25}, "chooses among 4- and 8-bit experts"),
        ({"mixed_experts": True}, "widens the choices of --target-size"),
    ],
)
def test_options_that_do_not_go_together_are_refused(source, tmp_path, options, message):
    with pytest.raises(MoequantError, match=message):
        moequant.quantize(source(), tmp_path / "out", **options)
