"""The awq and gptq exports mean to autoawq and auto-gptq what the default format means to everyone."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.reference import dequantized_copy
from tests.tiny import read_tensors

PYTHON = os.environ.get("MOEQUANT_ORACLES_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="needs autoawq and auto-gptq; see scripts/setup_oracles.sh")
@pytest.mark.parametrize("format", ["awq", "gptq"])
def test_their_own_layers_compute_with_the_solved_weights(format, quantized, tmp_path):
    default, export = (
        quantized("deepseek_v3", "per-expert-awq", dense_bits=4, group_size=64, format=each)
        for each in ("compressed-tensors", format)
    )
    command = [PYTHON, "-I", Path(__file__).with_name("oracle.py"), export, tmp_path / "weights.pt"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    solved = read_tensors(dequantized_copy(default, tmp_path / "plain"))
    packed = [name.removesuffix("_packed") for name in read_tensors(default) if name.endswith("_packed")]
    expected = {name: solved[name] for name in packed}
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), expected, atol=0, rtol=0)
