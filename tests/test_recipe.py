import pytest
import yaml

from moequant import MoequantError
from moequant.recipe import RECIPES, load_recipe


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return load_recipe(tmp_path / "mine.yaml")


@pytest.mark.parametrize("name", RECIPES.built_in)
def test_a_printed_recipe_and_a_recorded_one_load_again(run_cli, tmp_path, name):
    recipe = load_recipe(name)
    assert load(tmp_path, run_cli("recipes", name).stdout) == recipe
    assert load(tmp_path, yaml.safe_dump(recipe.as_dict())) == recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it(tmp_path, encoding):
    recipe = load(tmp_path, 'group_size: "64"\r\nstages:\r\n  awq:\r\n  gptq: {damping: 1e-2}  # low\r\n', encoding)
    assert (recipe.group_size, recipe.stages.gptq.damping) == (64, 0.01)
    assert recipe.stages.awq is not None


def test_every_spelling_gives_the_same_settings_in_the_same_types(tmp_path):
    plain = "scales: absmax\nstages: {rotate: {residual: true, seed: 100}, refit: {shrinkage: 2.0}}"
    loose = "scales: ' AbsMax'\ndescription:\nstages: {rotate: {residual: 'TRUE', seed: 1e2}, refit: {shrinkage: '2'}}"
    assert repr(load(tmp_path, loose)) == repr(load(tmp_path, plain))
    assert load(tmp_path, "stages:") == load(tmp_path, "format: 1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groupsize: 64", "unknown key `groupsize`; did you mean `group_size`"),
        ("stages: {gptq: {dampening: 1}}", "`stages.gptq.dampening`; did you mean `stages.gptq.damping`"),
        ("gptq: {}", "did you mean `stages.gptq`"),
        ("group_size: 100", "`group_size` must be auto or 128 or 64 or 32, not 100"),
        ("stages: {gptq: {damping: -1}}", "must be a number from 0"),
        ("stages: {gptq: {damping: .nan}}", "must be a number"),
        ("stages: {gptq: {damping: true}}", "must be a number from 0 to 100, not True"),
        ("stages: {awq: {weight_steps: 2.5}}", "must be a whole number from 1 to 100, not 2.5"),
        ("stages: {gradients: }", "mine.yaml: the stage `gradients` serves the stage `gptq`"),
        ("stages: [gptq]", "`stages` must hold lines"),
        ("stages: {gptq: false}", "`stages.gptq` must hold lines"),
        ("dense_bits: 4\ndense_bits: 8", "line 2: `dense_bits` is set twice"),
        ("format: 2", "`format` must be 1"),
        ("a: [", "not valid YAML"),
        ("scales: !!bool maybe", "line 1: the value is no valid bool"),
        ("scales: !!int ''", "no valid int"),
        ("scales: !!timestamp soon", "no valid timestamp"),
        ("scales: !!set search", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("# nothing", "is empty"),
        pytest.param("#" * 70_000, "too large", id="huge"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(MoequantError, match=message):
        load(tmp_path, text)
