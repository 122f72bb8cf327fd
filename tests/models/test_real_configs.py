"""Every supported model in $MOEQUANT_DATA/configs, cut down, in every recipe."""

import functools
import json
import re

import pytest

import moequant
from tests.real_configs import FOLDER, REAL_CONFIGS, make_cut_down, needs_real_configs
from tests.reference import dequantized_copy, distance, stock_logits
from tests.tiny import random_ids, read_tensors

pytestmark = needs_real_configs
RECIPES = ("rtn", "per-expert-gptq", "per-expert-awq", "max-quality")
NAMES = list(REAL_CONFIGS) or ["no supported config was found"]


@pytest.fixture(scope="module")
def cut_down_source(tmp_path_factory):
    """cut_down_source(name) is its folder, and its log-probabilities in stock transformers."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("real")
        source = make_cut_down(folder / "source", name)
        return source, stock_logits(dequantized_copy(source, folder / "plain"), random_ids()).log_softmax(-1)

    return make


@pytest.mark.filterwarnings("ignore:the residual stream is not rotated")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", NAMES)
def test_a_cut_down_model_is_quantized_and_verified(cut_down_source, tmp_path, name, recipe):
    source, expected = cut_down_source(name)
    # `quantize` ends with `verify`, and raises if that fails.
    result = moequant.quantize(source, tmp_path / "w4", recipe=recipe, dense_bits=4, samples=8, seq_len=64)
    actual = stock_logits(dequantized_copy(result.path, tmp_path / "plain"), random_ids()).log_softmax(-1)
    assert 0 < distance(actual, expected) < 0.25 * distance(expected.flip(0), expected)  # which is another text's


@pytest.mark.parametrize("name", [name for name in REAL_CONFIGS if (FOLDER / f"{name}.index.json").exists()])
def test_the_tensors_are_named_as_in_the_real_index(cut_down_source, name):
    real = json.loads((FOLDER / f"{name}.index.json").read_text())["weight_map"]
    ours = read_tensors(cut_down_source(name)[0])
    assert ours.keys() <= real.keys()
    assert {re.sub(r"\.\d+\.", ".", each) for each in ours} == {re.sub(r"\.\d+\.", ".", each) for each in real}
