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
from moequant.schemes.packing import PackedWeight
from scripts.gpu_checks import jobs, peers, report
from scripts.gpu_checks.emulator import emulated_gpu
from scripts.gpu_checks.problems import Shape
from scripts.gpu_checks.workers import ALONE, run_jobs

NO_PEER = "Failed: no int4 peer ran on some of the problems"


def test_a_rehearsal_outlives_a_peer_that_cannot_load_and_fails_for_want_of_one(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
    command = [
        sys.executable,
        script,
        "--rehearse",
        "--tokens",
        "2",
        "--contenders",
        "marlin",
        "moequant",
        "torch bf16",
    ]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 1, run.stdout + run.stderr
    assert [line for line in run.stderr.splitlines() if "Failed" in line] == [NO_PEER]
    assert "marlin on rehearsal: FileNotFoundError: this peer needs --vllm" in run.stdout
    timed = [r for r in json.loads((tmp_path / "gpu_check.json").read_text())["records"] if r.get("microseconds")]
    assert {(r["contender"], r["routing"], r["right"]) for r in timed} == {
        (contender, routing, True) for contender in ("moequant", "torch bf16") for routing in ("even", "skewed")
    }


def timed(contender, microseconds, right=True):
    case = {"model": "tiny", "routing": "even", "tokens": 1, "weight_bytes": 50, "flops": 10, "signed_scales": True}
    result = {"right": right, "repeats_exactly": True, "microseconds": microseconds}
    return {"job": f"{contender} on tiny", "contender": contender, **case, **result}


def test_our_time_is_compared_with_the_best_peer_that_is_right():
    peers = timed("marlin", 40), timed("humming", 25), timed("humming", 5, right=False), timed("torch bf16", 80)
    table = report.table([timed("moequant", 10), *peers], {"copy_bytes_per_us": 10, "bf16_flops_per_us": 10})
    assert table.splitlines()[1].split()[3:] == ["5.0", "10.0", "40.0", "25.0", "80.0", "50%", "2.50x", "8.00x"]


def test_only_shipped_kernels_and_missing_peers_fail_the_check():
    asked, ours, peer = ["moequant", "marlin", "humming"], timed("moequant", 10), timed("marlin", 20)
    assert report.reasons_to_fail([ours, peer, timed("candidates", 9, False), timed("humming", 9, False)], asked) == []
    assert report.reasons_to_fail([ours, timed("torch bf16", 20)], asked) == [NO_PEER]
    assert report.reasons_to_fail([timed("moequant", 10, False), peer], asked) == [
        "Failed: moequant on tiny: wrong answers with signed scales"
    ]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_jobs_are_checked_together_and_then_timed_one_by_one_in_order():
    def job():
        yield {"step": "check"}
        yield ALONE
        yield from [{"step": "time"}] * 2

    records = list(run_jobs(dict.fromkeys("abc", (job,)), 600, at_once=2))
    assert [r["step"] for r in records] == ["check"] * 3 + ["time"] * 6
    assert "".join(r["job"] for r in records[3:]) == "aabbcc"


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
        def __init__(self, *arguments):
            self.module = ReferenceExperts(
                *(PackedWeight.from_words(w.words, w.scales.abs(), 4) for w in arguments[:2])
            )

        def variants(self, tokens, top_k):
            return {"only": self.module}

    monkeypatch.setitem(jobs.CONTENDERS, "peer", DropsSigns)
    records = jobs.measure(jobs.Settings([2], None, rehearse=True), "peer", "tiny", Shape(128, 128, 2, 1))
    assert {(r["signed_scales"], r["right"]) for r in records if r != ALONE} == {(True, False), (False, True)}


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
