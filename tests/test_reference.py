"""The measure that other tests lean on."""

import shutil

from tests.reference import distance, stock_logits
from tests.tiny import edit_tensors, random_ids


def test_one_wrong_expert_of_eight_is_further_than_the_tests_allow_for_bf16(source, tmp_path):
    right, down = source("qwen3_moe"), "model.layers.1.mlp.experts.{}.down_proj.weight".format
    wrong = shutil.copytree(right, tmp_path / "wrong")
    edit_tensors(wrong, lambda tensors: tensors.update({down(0): tensors[down(1)]}))
    assert distance(stock_logits(wrong, random_ids()), stock_logits(right, random_ids())) > 0.02
