"""The GPU check script, as far as a CPU can rehearse it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from moequant.kernels.reference import ReferenceExperts
from moequant.packing import PackedWeight
from scripts.gpu_checks import jobs, peers, report
from scripts.gpu_checks.emulator import emulated_gpu
from scripts.gpu_checks.problems import Shape
from scripts.gpu_checks.workers import run_jobs


def test_a_rehearsal_outlives_a_peer_that_cannot_load(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
    command = [
        sys.executable,
        script,
        "--rehearse",
        "--tokens",
        "9",
        "--contenders",
        "marlin",
        "moequant",
        "torch bf16",
    ]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "check marlin on rehearsal: FileNotFoundError: this peer needs --vllm" in run.stdout
    assert run.stdout.splitlines()[1].split()[3:] == ["floor", "shipped", "moequant", "torch", "bf16"]
    timed = [r for r in json.loads((tmp_path / "gpu_check.json").read_text())["records"] if r.get("microseconds")]
    assert {(r["contender"], r["routing"], r["right"]) for r in timed} == {
        (contender, routing, True) for contender in ("moequant", "torch bf16") for routing in ("even", "skewed")
    }


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_jobs_that_crash_or_hang_keep_what_they_had_reported():
    def job(ending):
        yield {"value": 1}
        ending()

    endings = {"sound": int, "crash": lambda: os._exit(3), "raise": lambda: 1 / 0}
    records = list(run_jobs({name: (job, ending) for name, ending in endings.items()}, 600, at_once=2))
    assert sorted(r["job"] for r in records if r.get("value")) == ["crash", "raise", "sound"]
    assert sorted(report.problems(records)) == [
        "crash: died with status 3",
        "raise: ZeroDivisionError: division by zero",
    ]
    hung = list(run_jobs({"hang": (job, signal.pause), "next": (job, int)}, 0.2))
    assert report.problems(hung) == ["hang: out of time", "next: out of time"]


def test_a_peer_that_mistakes_negative_scales_is_told_from_a_broken_one(monkeypatch):
    class DropsSigns:
        notes = ""

        def __init__(self, *arguments):
            self.module = ReferenceExperts(*(PackedWeight(w.words, w.scales.abs(), 4) for w in arguments[:2]))

        def variants(self, tokens, top_k):
            return {"only": self.module}

    monkeypatch.setitem(jobs.CONTENDERS, "peer", DropsSigns)
    records = jobs.measure(jobs.Settings([2], None, rehearse=True), "peer", {"tiny": Shape(128, 128, 2, 1)}, False)
    assert {(r["signed_scales"], r["right"]) for r in records} == {(True, False), (False, True)}


def test_pairs_are_aligned_as_the_peers_expect():
    ids = torch.tensor([[2, 0], [2, 3], [2, 0]], dtype=torch.int32)
    pairs, block_experts, length = ids.new_empty(10), ids.new_empty(5), ids.new_empty(1)
    peers.align_in_torch(ids, 4, 2, pairs, block_experts, length)
    assert (pairs.tolist(), block_experts[:4].tolist(), length.item()) == (
        [1, 5, 0, 2, 4, 6, 3, 6, 6, 6],
        [0, 2, 2, 3],
        8,
    )


def test_the_emulator_notices_a_read_outside_a_tensor():
    three_answers, four_weights = torch.ones(3, 16, dtype=torch.bfloat16), torch.ones(2, 2)
    with emulated_gpu(), pytest.raises(Exception, match="reaches outside"):
        peers.weighted_sum(three_answers, four_weights)
