"""Every kind of damage is caught, with the manifest's hashes and without them."""

import json
import shutil

import pytest
import torch

import moequant
from moequant import MoequantError
from tests.tiny import edit_config, edit_tensors

EXPERTS = "model.layers.1.block_sparse_moe.experts"
PARTS = ("weight_packed", "weight_scale", "weight_shape")


def drop_expert(tensors):
    for name in [name for name in tensors if name.startswith(f"{EXPERTS}.2.")]:
        del tensors[name]


def swap(first, second):
    def edit(tensors):
        for name in [name for name in tensors if name.startswith(first)]:
            other = name.replace(first, second)
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return edit


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors.get(name))})


def leave_unpacked(tensors):
    for part in PARTS:
        del tensors[f"{EXPERTS}.3.w2.{part}"]
    tensors[f"{EXPERTS}.3.w2.weight"] = torch.zeros(128, 128).bfloat16()


def set_group(config):
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 64


TENSOR_DAMAGE = {
    "missing expert": (drop_expert, "lacks the tensor .*experts.2"),
    "missing scale": (
        lambda tensors: tensors.pop(f"{EXPERTS}.0.w1.weight_scale"),
        "not wholly packed, such as .*experts.0.w1",
    ),
    "missing norm": (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm"),
    "two experts swapped": (swap(f"{EXPERTS}.1.", f"{EXPERTS}.3."), "expert [13] of layer 1"),
    "gate and up swapped": (swap(f"{EXPERTS}.1.w1", f"{EXPERTS}.1.w3"), "expert 1 of layer 1"),
    "two layers swapped": (swap("model.layers.0.", "model.layers.1."), "layer 0"),
    "keys and values swapped": (swap("model.layers.0.self_attn.k", "model.layers.0.self_attn.v"), "layer 0"),
    "signs of scales lost": (change(f"{EXPERTS}.0.w2.weight_scale", torch.abs), "expert 0 of layer 1"),
    "scales too large": (change(f"{EXPERTS}.0.w2.weight_scale", lambda t: t * 4), "expert 0 of layer 1"),
    "zeroed codes": (change(f"{EXPERTS}.2.w3.weight_packed", torch.zeros_like), "expert 2 of layer 1"),
    "router shuffled": (change("model.layers.0.block_sparse_moe.gate.weight", lambda t: t.roll(1, 0)), "layer 0"),
    "two router rows swapped": (
        change("model.layers.1.block_sparse_moe.gate.weight", lambda t: t[[1, 0, 2, 3]]),
        "router of layer 1",
    ),
    "queries zeroed": (change("model.layers.1.self_attn.q_proj.weight", torch.zeros_like), "attention of layer 1"),
    "every expert too loud": (
        lambda tensors: [tensors[f"{EXPERTS}.{expert}.w2.weight_scale"].mul_(1.4) for expert in range(4)],
        "size of the experts' outputs in layer 1",
    ),
    "missing shape": (lambda tensors: tensors.pop(f"{EXPERTS}.0.w1.weight_shape"), "not wholly packed"),
    "infinite scale": (change(f"{EXPERTS}.3.w1.weight_scale", lambda t: t / 0), "not finite"),
    "embedding shuffled": (change("model.embed_tokens.weight", lambda t: t.roll(1, 0)), "embedding is wrong"),
    "head rescaled": (change("lm_head.weight", lambda t: t * 1.5), "head is wrong"),
    "expert left unpacked": (leave_unpacked, "1 of the 24 expert matrices"),
    "stray tensor": (change("model.extra.weight", lambda _: torch.ones(2)), "does not account for"),
}
CONFIG_DAMAGE = {
    "wrong group size": (set_group, "its config says .*64"),
    "wrong rotary base": (lambda config: config.update(rope_theta=1e6), "rope_theta"),
    "no quantization block": (lambda config: config.pop("quantization_config"), "is not quantized"),
    "wrong layout": (lambda config: config["quantization_config"].update(format="dense"), "pack-quantized"),
    "experts ignored": (lambda config: config["quantization_config"]["ignore"].append("re:.*experts"), "config says"),
}


@pytest.fixture
def copy(quantized, tmp_path):
    return shutil.copytree(quantized("mixtral", "per-expert-awq"), tmp_path / "w4")


def test_a_sound_checkpoint_passes_without_its_manifest_too(copy, source):
    result = moequant.verify(copy, source())
    assert (result.expert_matrices, result.hashed_files) == (24, 7)
    assert 0 < result.probe.kl < 0.01
    (copy / "moequant.json").unlink()
    edit_tensors(copy, lambda tensors: None)
    assert moequant.verify(copy, source()).probe == result.probe


@pytest.mark.parametrize("damage", TENSOR_DAMAGE)
def test_damaged_tensors(copy, source, damage):
    edit, message = TENSOR_DAMAGE[damage]
    (copy / "moequant.json").unlink()
    edit_tensors(copy, edit)
    with pytest.raises(MoequantError, match=message):
        moequant.verify(copy, source())


@pytest.mark.parametrize("damage", CONFIG_DAMAGE)
def test_damaged_config(copy, source, damage):
    edit, message = CONFIG_DAMAGE[damage]
    edit_config(copy, edit)
    with pytest.raises(MoequantError, match=message):
        moequant.verify(copy, source())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:], "has changed since"),
        (lambda content: content[:-99], "cut off"),
    ],
)
def test_damaged_shard(copy, source, run_cli, edit, message):
    shard = copy / "model-00001-of-00003.safetensors"
    shard.write_bytes(edit(shard.read_bytes()))
    run = run_cli("verify", copy, "--source", source())
    assert run.returncode == 1
    assert message in run.stderr


def test_a_lost_chat_template(copy, source):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(MoequantError, match=r"chat_template\.jinja has changed"):
        moequant.verify(copy, source())
    (copy / "moequant.json").unlink()
    with pytest.raises(MoequantError, match="chat template"):
        moequant.verify(copy, source())


@pytest.mark.parametrize("oddity", ["outlier channel", "dead expert"])
def test_an_odd_but_rightly_rounded_expert_passes(source, tmp_path, oddity):
    def edit(tensors):
        if oddity == "dead expert":
            tensors[f"{EXPERTS}.2.w2.weight"] *= 1e-6
        else:  # the norm makes this channel small, and one expert has a large weight for it
            tensors["model.layers.1.post_attention_layernorm.weight"][0] = 0.01
            tensors[f"{EXPERTS}.2.w1.weight"][:, 0] = tensors[f"{EXPERTS}.2.w3.weight"][:, 0] = 3

    edit_tensors(shutil.copytree(source(), tmp_path / "model"), edit)
    result = moequant.quantize(tmp_path / "model", tmp_path / "w4", recipe="rtn", format="gptq")
    assert result.verification.probe.kl < 0.1


def test_another_source(copy, source):
    with pytest.raises(MoequantError, match="embedding is wrong"):
        moequant.verify(copy, source(seed=1))


def test_a_manifest_from_a_later_release(copy, source):
    (copy / "moequant.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(MoequantError, match="upgrade moequant"):
        moequant.verify(copy, source())
