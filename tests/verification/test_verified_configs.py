"""`verify` refuses a config that would make an engine misread the files, even where no hash of it is on record."""

import shutil

import pytest

import moequant
from moequant import MoequantError
from tests.tiny import edit_config, edit_json

EIGHT_BITS = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 128}
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def top(**changes):
    return lambda quantization: quantization.update(changes)


def group(**changes):
    return lambda quantization: quantization["config_groups"]["group_0"].update(changes)


def weights(**changes):
    return lambda quantization: quantization["config_groups"]["group_0"]["weights"].update(changes)


def group_before(*targets):
    first = {"first": {"targets": list(targets), "weights": EIGHT_BITS}}
    return lambda quantization: quantization.update(config_groups=first | quantization["config_groups"])


def ignoring(name):
    return lambda quantization: quantization["ignore"].append(name)


def by_class(quantization):
    quantization["config_groups"]["group_0"]["targets"] = ["Linear"]
    quantization["ignore"] = ["lm_head"]


EDITS = {
    "compressed-tensors": [
        (top(kv_cache_scheme=KV_CACHE), "sets kv_cache_scheme"),
        (top(transform_config={"config_groups": {"u": {"apply": [{"location": "weight_input"}]}}}), "transform_config"),
        (top(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}), "sets sparsity_config"),
        (top(dequantize=True), "sets dequantize"),
        (top(run_compressed=False), "sets run_compressed"),
        (top(format=None), "sets format"),
        (top(quantization_status="frozen"), "does not declare compressed"),
        (group(output_activations=EIGHT_BITS), "activations"),
        (group(comment="mine"), "sets comment"),
        (weights(strategy="channel"), "sets strategy to 'channel'"),
        (weights(dynamic=True), "sets dynamic"),
        (weights(block_structure=[128, 128]), "sets block_structure"),
        (weights(scale_dtype="torch.float8_e4m3fn"), "sets scale_dtype"),
        (weights(symmetric=False), "asymmetric"),
        (weights(actorder="group"), "act-order"),
        (by_class, "takes in .*, which is not quantized"),
        (group_before("re:.*no_experts_here"), "matches no quantized matrix"),
        (group_before("Embedding"), "matches no quantized matrix"),
        (group_before("Linear"), None),  # every name that is not the experts' is ignored
        (group_before(r"re:.*experts\.0\.", r"re:.*experts\.3\."), "two schemes"),
        (ignoring("model.layers.1.mlp.experts"), "ignores model.layers.1.mlp.experts.0"),
        (top(ignore=["lm_head"]), "takes in model.norm"),
        (ignoring("Linear"), "ignores"),
        (ignoring("down_proj"), "ignores"),
        (ignoring(r"re:.*experts\.5\."), "its config says None"),
    ],
    "awq": [
        (top(zero_point=False), "sets zero_point"),
        (top(lm_head=True), "sets lm_head"),
        (top(modules_to_not_convert=["lm_head"]), "takes in"),
        (top(group_size=64), "its config says"),
    ],
    "gptq": [
        (top(desc_act=True), "sets desc_act"),
        (top(lm_head=True), "sets lm_head"),
        (top(format="gptq_v2"), "sets format"),
        (top(dynamic={"+:.*": {"sym": False}}), "sets sym"),
        (top(dynamic={}, modules_in_block_to_quantize=None), "takes in"),
    ],
}


def unhashed_copy(output, folder):
    """As an earlier release wrote it."""
    shutil.copytree(output, folder)
    edit_json(folder / "moequant.json", lambda manifest: manifest.pop("quantization_sha256"))
    return folder


@pytest.mark.parametrize("format", EDITS)
def test_an_untrue_quantization_config(source, quantized, tmp_path, format):
    for number, (edit, message) in enumerate(EDITS[format]):
        folder = unhashed_copy(quantized("qwen2_moe", format=format), tmp_path / str(number))
        edit_config(folder, lambda config, edit=edit: edit(config["quantization_config"]))
        if message:
            with pytest.raises(MoequantError, match=message):
                moequant.verify(folder, source("qwen2_moe"))
        else:
            assert moequant.verify(folder, source("qwen2_moe")).probe.kl < 0.1


def test_a_dense_group_that_transformers_would_take_for_the_experts(source, quantized, tmp_path):
    def reorder(config):
        experts, dense = config["quantization_config"]["config_groups"].values()
        dense["targets"] = [target.replace("expert[s]", "experts") for target in dense["targets"]]
        config["quantization_config"]["config_groups"] = {"a": dense, "b": experts}

    folder = unhashed_copy(quantized("deepseek_v3", dense_bits=8), tmp_path / "out")
    edit_config(folder, reorder)
    with pytest.raises(MoequantError, match="would make transformers read the experts"):
        moequant.verify(folder, source("deepseek_v3"))


def test_the_hash_shows_an_edit_that_only_one_engine_would_mind(source, quantized, tmp_path):
    folder = shutil.copytree(quantized("qwen2_moe"), tmp_path / "out")
    edit_config(folder, lambda config: config["quantization_config"]["ignore"].pop())
    with pytest.raises(MoequantError, match=r"quantization_config of .* has changed since it was written"):
        moequant.verify(folder, source("qwen2_moe"))


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("granitemoe", {"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ("mixtral", {"router_aux_loss_coef": None}, "router_aux_loss_coef"),
        ("deepseek_v3", {"rope_interleave": None}, "rope_interleave is None, and should be True"),
    ],
)
def test_other_keys(source, quantized, tmp_path, family, edit, message):
    folder = shutil.copytree(quantized(family), tmp_path / "out")
    edit_config(folder, lambda config: config.update(edit))
    with pytest.raises(MoequantError, match=message):
        moequant.verify(folder, source(family))
