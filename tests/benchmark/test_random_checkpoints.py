"""The checkpoints that `bench` is run on where no real one is at hand."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import moequant
from scripts.random_checkpoints import write_checkpoints
from tests.tiny import random_ids, tiny_config


@pytest.mark.parametrize("dense_bits", [16, 4])
def test_both_forms_compute_the_same_and_use_every_expert(tmp_path, dense_bits):
    write_checkpoints(tiny_config("qwen3_moe"), {tmp_path / "bf16": (16, 16), tmp_path / "w4": (4, dense_bits)})
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "bf16", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ids = random_ids(1, 200)
    with torch.no_grad():
        expected, actual = stock(ids, output_router_logits=True), moequant.load(tmp_path / "w4", "cpu")(ids).logits
    assert (actual - expected.logits).float().norm() < 0.02 * expected.logits.float().norm()
    for logits in expected.router_logits:
        assert logits.topk(2).indices.flatten().bincount(minlength=8).min() > 0.5 * 200 * 2 / 8
