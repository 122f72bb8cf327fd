"""What is particular to DeepSeekMoE. The tests that take every family check the rest."""

import json

import pytest
import torch

import moequant
from tests.reference import stock_logits
from tests.tiny import random_ids, tiny_config


@pytest.mark.parametrize("renormalized", [False, True])
def test_the_source_itself_runs_as_the_reference_does(source, renormalized):
    folder, ids = source("deepseek", torch_dtype="float32", norm_topk_prob=renormalized), random_ids()
    actual = moequant.load(folder, "cpu")(ids).logits
    torch.testing.assert_close(actual, stock_logits(folder, ids), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scoring_func": "sigmoid"}, "scoring_func 'sigmoid'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ({"attention_bias": True}, "attention_bias True"),
        ({"n_shared_experts": 0}, "no shared experts"),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_variant_that_is_not_rewritten_is_refused_from_its_config(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("deepseek", **change)))
    with pytest.raises(moequant.MoequantError, match=cause):
        moequant.quantize(tmp_path, tmp_path / "w4", recipe="rtn")
