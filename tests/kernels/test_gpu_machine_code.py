"""Every shipped tile, compiled for sm_80, sm_89 and sm_90 by whichever Triton is installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from moequant.kernels.gpu import tiles
from scripts.gpu_checks.compiling import faults, operand_races
from scripts.gpu_checks.emulator import GPUS


@pytest.fixture(scope="module")
def all_reports():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "scripts.gpu_checks.compiling"]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[2])
    assert "Traceback" not in run.stderr, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@pytest.mark.parametrize("card", GPUS)
def test_every_kernel_fits_and_feeds_the_tensor_cores_from_registers(all_reports, card):
    reports = [report for report in all_reports if report["card"] == card]
    assert [(report["kernel"], report["tile"], report["faults"]) for report in reports if report["faults"]] == []
    matmuls = [
        tiles.Tile(**report["tile"] | {"narrower": tuple(report["tile"]["narrower"])})
        for report in reports
        if report["loop"]
    ]
    assert matmuls == [tile for tile in tiles.shipped(GPUS[card]) for _ in ("gate_up", "down", "linear")]
    assert {"_sort", "_weighted_sum", "_route"} <= {report["kernel"] for report in reports}


SOUND = {
    "kernel": "_matmul",
    "spilled_bytes": 0,
    "shared_bytes": 1024,
    "atomics": 0,
    "races": 0,
    "wide_loads": 4,
    "loop": {"HGMMA": 8},
}


@pytest.mark.parametrize(
    "change",
    [
        {"spilled_bytes": 8},
        {"shared_bytes": 228 * 1024},
        {"atomics": 1},
        {"races": 1},
        {"loop": {"HMMA": 8}},
        {"wide_loads": 0},
        {"loop": SOUND["loop"] | {"STS": 32}},
        {"loop": SOUND["loop"] | {"I2F": 32}},
    ],
)
def test_each_fault_is_noticed(change):
    assert faults(SOUND, GPUS["H100"]) == []
    assert len(faults(SOUND | change, GPUS["H100"])) == 1


@pytest.mark.parametrize(("pending", "races"), [("0x0", 0), ("0x1", 1)])
def test_a_write_to_the_operand_of_an_unfinished_wgmma_is_noticed(pending, races):
    code = [
        ("HGMMA.64x128x16.F32.BF16", " R88, R172, gdesc[UR20], R88, gsb0"),
        ("WARPGROUP.DEPBAR.LE", f" gsb0, {pending}"),
        ("LDS.128", " R168, [R0]"),
        ("LDS.64", " R174, [R0]"),
    ]
    assert operand_races(code) == races
