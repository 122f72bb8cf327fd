"""Files written with format version 1 must open in every later release. Never regenerate them.

The checkpoint is a one-layer Mixtral with random weights, made with recipe.yaml and --dense-bits 4.
"""

from pathlib import Path

import moequant
from moequant.checkpoint.manifest import read_manifest
from moequant.recipe import load_recipe
from tests.reference import dequantized_copy, stock_logits
from tests.tiny import random_ids

FOLDER = Path(__file__).with_name("format-1")


def test_the_checkpoint_verifies_and_runs(tmp_path):
    assert moequant.verify(FOLDER / "w4", FOLDER / "source").hashed_files == 2
    expected = stock_logits(dequantized_copy(FOLDER / "w4", tmp_path / "plain"), random_ids())
    model = moequant.load(FOLDER / "w4")
    actual = model(random_ids().to(model.device)).logits.cpu()
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_the_recipe_keeps_every_setting_that_it_recorded():
    recorded = read_manifest(FOLDER / "w4")["recipe"]
    loaded = load_recipe(FOLDER / "recipe.yaml").overridden(dense_bits=4).as_dict()
    for stage, settings in recorded.pop("stages").items():
        assert settings.items() <= loaded["stages"][stage].items()
    assert recorded.items() <= loaded.items()
