import pytest
import torch

import moequant
from moequant.checkpoint.reader import Checkpoint
from moequant.models.stored import StoredModel
from moequant.pipeline.job import open_source
from moequant.planning.footprint import output_size, passthrough_size
from moequant.planning.plan import make_plan
from moequant.recipe import load_recipe
from tests.tiny import edit_tensors, make_tiny


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("granitemoe", {"group_size": 32}),
        ("deepseek_v3", {"dense_bits": 4}),
        ("qwen3_5_moe_text", {"dense_bits": 8}),
        ("llama4_text", {}),
    ],
)
def test_the_prediction_is_within_a_percent_of_the_output(source, quantized, family, options):
    real = Checkpoint(quantized(family, **options)).tensors.size
    model = open_source(source(family))
    plan = make_plan(model.architecture, load_recipe("rtn").overridden(**options))
    assert output_size(model, plan) == pytest.approx(real, rel=0.01)
    for given in (source(family), source(family) / "config.json"):
        assert moequant.inspect(given, **options)["size"]["predicted"] == pytest.approx(real, rel=0.01)


def test_qwen3_nexts_prediction_layer_is_assumed_until_the_weights_show_otherwise(source, quantized):
    real = Checkpoint(quantized("qwen3_next")).tensors.size
    assert moequant.inspect(source("qwen3_next"))["size"]["predicted"] == pytest.approx(real, rel=0.01)
    result = moequant.inspect(source("qwen3_next") / "config.json")
    assumed = 2 * result["parameters"]["prediction_layers"]
    assert assumed > 0 and result["size"]["predicted"] - assumed == pytest.approx(real, rel=0.01)


def test_a_rotation_that_unties_the_head_is_foreseen(source, tmp_path):
    recipe = tmp_path / "rotate.yaml"
    recipe.write_text("stages: {rotate: {residual: true}}")
    tied = source("deepseek_v3", tie_word_embeddings=True)  # of a family whose tied head is not stored as a copy
    real = moequant.quantize(tied, tmp_path / "out", recipe=recipe).manifest["size"]
    assert moequant.inspect(tied, recipe=recipe)["size"]["predicted"] == pytest.approx(real, rel=0.01)
    assert moequant.inspect(tied)["size"]["predicted"] < 0.95 * real


def test_carried_tensors_count_as_they_will_be_written(tmp_path):
    extra = {
        "visual.proj.weight": torch.ones(100, 64),
        "mtp.fc.weight": torch.ones(256, 128).to(torch.float8_e4m3fn),
        "mtp.fc.weight_scale": torch.ones(1),
    }
    folder = make_tiny(tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    assert passthrough_size(StoredModel(Checkpoint(folder))) == 100 * 64 * 4 + 256 * 128 * 2
    real = moequant.quantize(folder, tmp_path / "out", recipe="rtn").manifest["size"]
    assert moequant.inspect(folder)["size"]["predicted"] == pytest.approx(real, rel=0.01)
