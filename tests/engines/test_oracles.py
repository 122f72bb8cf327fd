"""autoawq and auto-gptq as oracles, for the awq and gptq exports and for the textbook solver."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from moequant.recipe import load_recipe
from moequant.schemes.integer import IntegerScheme
from moequant.solver.rounding import Inputs, round_weight
from tests.reference import dequantized_copy
from tests.tiny import read_tensors

PYTHON = os.environ.get("MOEQUANT_ORACLES_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs autoawq and auto-gptq; see scripts/setup_oracles.sh")


def ask(script, question, answer):
    ended = subprocess.run([PYTHON, "-I", Path(__file__).with_name(script), question, answer], capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()[-3000:]
    return torch.load(answer)


@pytest.mark.parametrize("format", ["awq", "gptq"])
def test_their_own_layers_compute_with_the_solved_weights(format, quantized, tmp_path):
    default, export = (
        quantized("deepseek_v3", "per-expert-awq", dense_bits=4, group_size=64, format=each)
        for each in ("compressed-tensors", format)
    )
    solved = read_tensors(dequantized_copy(default, tmp_path / "plain"))
    packed = [name.removesuffix("_packed") for name in read_tensors(default) if name.endswith("_packed")]
    expected = {name: solved[name] for name in packed}
    torch.testing.assert_close(ask("oracle.py", export, tmp_path / "weights.pt"), expected, atol=0, rtol=0)


def textbook_gptq(recipe_file, weight, rows, bits, group_size, act_order):
    settings = f"act_order: {act_order}, damping: 0.01, shrinkage: 0, weigh_tokens: false"
    recipe_file.write_text(f"scales: absmax\nstages: {{gptq: {{{settings}}}}}")
    recipe = load_recipe(recipe_file)
    inputs = Inputs.of((rows.T @ rows)[None] / len(rows), len(rows), rows.shape[1], recipe)
    return round_weight(weight[None], inputs, None, IntegerScheme(bits, group_size, torch.float32), recipe)[
        0
    ].dequantize()[0]


def test_the_textbook_recipe_gives_the_weights_of_auto_gptqs_solver(tmp_path):
    torch.manual_seed(0)
    rows = torch.randn(1024, 384) @ (torch.eye(384) + torch.randn(384, 384) / 25) * torch.randn(384).mul(0.5).exp()
    problems = [
        {"weight": torch.randn(200, 384), "rows": rows, "bits": bits, "group_size": group_size, "act_order": act_order}
        for bits, group_size, act_order in ((4, 128, False), (4, 32, True), (8, 64, True))
    ]
    torch.save(problems, tmp_path / "problems.pt")
    answers = ask("oracle_solver.py", tmp_path / "problems.pt", tmp_path / "weights.pt")
    for problem, expected in zip(problems, answers, strict=True):
        actual = textbook_gptq(tmp_path / "textbook.yaml", **problem)
        # They invert the Hessian and we do not, so rounding can tip a near tie, and with it the rest of its row.
        assert torch.isclose(actual, expected).all(-1).float().mean() > 0.97
