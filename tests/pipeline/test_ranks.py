"""Whole runs over several ranks, with gloo."""

import json
import shutil
import signal

import pytest
import torch

import moequant
from moequant import MoequantError
from tests.pipeline.test_pipeline import files
from tests.several_ranks import run_ranks
from tests.tiny import edit_tensors, read_tensors

SMALL = ("--samples", 5, "--seq-len", 64)


def succeed(command, count=2, **options):
    first, *others = runs = run_ranks([command] * count, **options)
    assert [run.returncode for run in runs] == [0] * count, [run.stderr for run in runs]
    assert "Wrote and verified" in first.stdout
    assert not any(run.stdout or run.stderr for run in others)
    return first


def assert_stopped(runs, message):
    first, second = runs
    assert (first.returncode, second.returncode, second.stdout + second.stderr) == (1, 1, "")
    assert first.stderr.count("error: ") == 1
    assert message in first.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("family", "changes", "count", "options"),
    [
        ("deepseek_v3", {}, 2, {"samples": 5, "seq_len": 64, "dense_bits": 4}),
        ("mixtral", {"num_local_experts": 2}, 3, {"samples": 2, "seq_len": 64}),
        ("qwen3_moe", {}, 2, {"samples": 3, "seq_len": 3}),
        (
            "qwen3_moe",
            {},
            3,
            {"samples": 2, "seq_len": 64, "target_size": "700kB", "prune": 0.125, "recipe": "per-expert-gptq"},
        ),
        ("mixtral", {}, 2, {"samples": 2, "seq_len": 64, "data": "self", "recipe": "per-expert-gptq"}),
    ],
    ids=[
        "a dense first layer",
        "more ranks than rows or experts",
        "experts without tokens",
        "pruned to a size",
        "its own data",
    ],
)
def test_ranks_give_what_one_process_gives(source, tmp_path, family, changes, count, options):
    """Sums are taken in another order, so a few roundings fall the other way. In fp32 that is the only difference."""
    model = source(family, torch_dtype="float32", **changes)
    alone = moequant.quantize(model, tmp_path / "alone", device="cpu", **options)
    flags = [each for key, value in options.items() for each in (f"--{key.replace('_', '-')}", value)]
    succeed([model, "-o", tmp_path / "split", *flags], count)

    expected, actual = read_tensors(alone.path), read_tensors(tmp_path / "split")
    assert actual.keys() == expected.keys()
    words = [(actual[name] == expected[name]).flatten() for name in expected if name.endswith("weight_packed")]
    assert torch.cat(words).float().mean() > 0.97
    manifest = json.loads((tmp_path / "split" / "moequant.json").read_text())
    assert manifest["data"] == alone.manifest["data"]
    for got, wanted in zip(manifest["layers"], alone.manifest["layers"], strict=True):
        assert got["peak_activation"] == pytest.approx(wanted["peak_activation"], rel=1e-4)
        assert got.get("dense_error", {}) == pytest.approx(wanted.get("dense_error", {}), rel=0.1)
        if experts := wanted.get("experts"):
            assert got["experts"]["tokens"] == experts["tokens"]
            assert got["experts"].get("awq_exponents") == experts.get("awq_exponents")
            for matrix, errors in experts["error"].items():
                assert got["experts"]["error"][matrix] == pytest.approx(errors, rel=0.1)


def test_rounding_without_data_gives_the_same_bytes_on_any_number_of_ranks(source, quantized, tmp_path):
    succeed([source("mixtral"), "-o", tmp_path / "w4", "--recipe", "rtn", "--dense-bits", 4], count=3)
    assert files(tmp_path / "w4") == files(quantized(dense_bits=4))


def test_a_dead_rank_or_a_full_disk_stops_all_and_the_run_resumes(source, tmp_path):
    model = source(num_hidden_layers=4)
    succeed([model, "-o", tmp_path / "whole", *SMALL])
    command = [model, "-o", tmp_path / "w4", *SMALL]
    for victim, file, overlap in ((1, "saved-input-1", True), (1, "input-2", False), (0, "model-00002", True)):
        runs = run_ranks([command] * 2, {victim: ("kill", file)}, overlap)
        assert (runs[victim].returncode, runs[1 - victim].returncode) == (-signal.SIGKILL, 1)
        assert "lost contact with another rank" in runs[1 - victim].stderr.splitlines()[-1]
    assert_stopped(run_ranks([command] * 2, {1: ("fill", "input-3")}, overlap=True), "rank 1: [Errno 28] No space")
    assert not (tmp_path / "w4" / "config.json").exists()
    with pytest.raises(MoequantError, match=r"other inputs \(ranks\)"):
        moequant.quantize(model, tmp_path / "w4", samples=5, seq_len=64, device="cpu")

    assert "Resuming: 2 of 4 layers" in succeed(command, overlap=True).stderr
    assert files(tmp_path / "w4") == files(tmp_path / "whole")


def test_what_is_wrong_on_one_rank_stops_both_with_one_message(source, tmp_path):
    broken, output = shutil.copytree(source(), tmp_path / "broken"), tmp_path / "w4"
    weight = "model.layers.0.self_attn.q_proj.weight"
    edit_tensors(broken, lambda tensors: tensors[weight][0].fill_(torch.nan))
    good = [source(), "-o", output, *SMALL]
    for commands, message in (
        ([good, [*good, "-o", tmp_path / "elsewhere"]], "must be on a disk that all ranks share"),
        ([good, [*good, "--group-size", 32]], "ranks 0 and 1 differ in recipe, schemes"),
        ([[*good, "--samples", 0], good], "error: --samples must be at least 1"),
    ):
        assert_stopped(run_ranks(commands), message)
        assert [path.name for path in tmp_path.iterdir()] == ["broken"]
    assert_stopped(run_ranks([good, [broken, *good[1:]]]), "rank 1: self_attn.q_proj.weight in layer 0 of the source")


def test_a_rank_outside_the_world_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, message in (("2", "less than WORLD_SIZE"), ("one", "RANK must be a whole number")):
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(MoequantError, match=message):
            moequant.quantize(source(), tmp_path / "w4")
