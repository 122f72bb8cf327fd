"""The command that checks and times the quantizer on a GPU, rehearsed on a CPU."""

import itertools
import json

import pytest
import torch

pytest.importorskip("triton")

from moequant.algorithms.scale_search import round_to_nearest
from moequant.solver import rounding
from scripts.gpu_checks import quantizer, solver

RUNS = "--rehearse", "--checks", "runs", "--recipes", "rtn"


def test_a_rehearsal_records_every_layer_of_both_runs(tmp_path):
    assert quantizer.main([*RUNS, "--json", str(tmp_path / "results.json")]) == 0
    result = json.loads((tmp_path / "results.json").read_text())["tiny, 1 layers, rtn"]
    assert result["device"] == "cpu"
    assert [len(run["seconds_by_layer"]["Quantizing layers"]) for run in result["runs"]] == [1, 1]


def test_runs_that_differ_fail(monkeypatch):
    factors, scales = itertools.count(1, 0.01), rounding.absmax_scales
    for name in ("absmax_scales", "search_group_scales"):
        monkeypatch.setattr(
            rounding, name, lambda rows, *_: {"scales": scales(rows, solver._SCHEME)["scales"] * next(factors)}
        )
    assert quantizer.main(RUNS) == "1 layers, rtn: the runs gave different bytes"


def test_a_solver_that_has_lost_its_feedback_fails(monkeypatch):
    cpu = torch.device("cpu")
    assert solver.compare_loss(256, 256, cpu) == {"loss_over_cpu": pytest.approx(1, abs=0.02)}
    ways = iter([lambda rows, scales, _, grid: round_to_nearest(rows, scales, grid), rounding.gptq_round])
    monkeypatch.setattr(rounding, "gptq_round", lambda *arguments: next(ways)(*arguments))
    result = solver.compare_loss(256, 256, cpu)
    assert result["loss_over_cpu"] > 2 and "failure" in result
