"""Every kind of damage is caught, with the manifest's hashes and without them."""

import contextlib
import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import moequant
from moequant import MoequantError
from tests.planning.test_budget import smallest
from tests.tiny import edit_config, edit_json, edit_tensors, read_tensors

EXPERTS = "model.layers.1.block_sparse_moe.experts"
FIRST_SHARD = "model-00001-of-00003.safetensors"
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


def halve_groups(config):
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] //= 2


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
        change("model.layers.1.block_sparse_moe.gate.weight", lambda t: t[[1, 0, *range(2, len(t))]]),
        "router of layer 1",
    ),
    "queries zeroed": (change("model.layers.1.self_attn.q_proj.weight", torch.zeros_like), "attention of layer 1"),
    "every expert too loud": (
        lambda tensors: [tensors[f"{EXPERTS}.{expert}.w2.weight_scale"].mul_(1.4) for expert in range(4)],
        "size of the experts' outputs in layer 1",
    ),
    "missing shape": (lambda tensors: tensors.pop(f"{EXPERTS}.0.w1.weight_shape"), "not wholly packed"),
    "wrong shape": (change(f"{EXPERTS}.0.w1.weight_shape", lambda t: t // 2), "its weight_shape is not"),
    "scales cut short": (change(f"{EXPERTS}.0.w1.weight_scale", lambda t: t[:-1]), "do not go with its scales"),
    "codes as floats": (change(f"{EXPERTS}.0.w1.weight_packed", lambda t: t.float()), "do not go with its scales"),
    "infinite scale": (change(f"{EXPERTS}.3.w1.weight_scale", lambda t: t / 0), "not finite"),
    "embedding shuffled": (change("model.embed_tokens.weight", lambda t: t.roll(1, 0)), "embedding is wrong"),
    "head rescaled": (change("lm_head.weight", lambda t: t * 1.5), "head is wrong"),
    "expert left unpacked": (leave_unpacked, "1 of the 24 expert matrices"),
    "stray tensor": (change("model.extra.weight", lambda _: torch.ones(2)), "does not account for"),
}
CONFIG_DAMAGE = {
    "wrong group size": (halve_groups, "its config says .*64"),
    "wrong rotary base": (lambda config: config.update(rope_theta=1e6), "rope_theta"),
    "no quantization block": (lambda config: config.pop("quantization_config"), "is not quantized"),
    "wrong layout": (lambda config: config["quantization_config"].update(format="dense"), "pack-quantized"),
    "experts ignored": (
        lambda config: config["quantization_config"]["ignore"].append("re:.*experts"),
        "ignores .*experts",
    ),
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
    with pytest.raises(MoequantError, match=f"{message}|has changed since"):
        moequant.verify(copy, source())
    (copy / "moequant.json").unlink()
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
    shard = copy / FIRST_SHARD
    shard.write_bytes(edit(shard.read_bytes()))
    run = run_cli("verify", copy, "--source", source())
    assert run.returncode == 1
    assert message in run.stderr


SMALLER = {
    "pruned": {"prune": 0.25},
    "budgeted": {"target_size": "1100kB"},  # attention in several schemes
    "pruned to a budget": {"target_size": "500kB", "prune": 0.5},
}
# These name a plain matrix, which a budget may pack.
PACKED_DAMAGE = {
    "queries zeroed": change("model.layers.1.self_attn.q_proj.weight_scale", torch.zeros_like),
}


@pytest.fixture(scope="module", params=SMALLER)
def smaller(request, source, tmp_path_factory):
    """A pruned or budgeted output, and its source."""
    model, options = source(num_local_experts=8), {"samples": 8, "seq_len": 64} | SMALLER[request.param]
    result = moequant.quantize(model, tmp_path_factory.mktemp("smaller"), **options)
    assert bool(result.manifest["pruned_experts"]) == ("pruned" in request.param)
    return result.path, model


def edit_shards(folder, edit):
    """Every file keeps its name, and one whose tensors stay as they were keeps its bytes."""
    tensors, index = read_tensors(folder), folder / "model.safetensors.index.json"
    edit(tensors)
    before = json.loads(index.read_text())["weight_map"]
    places = {name: before.get(name, min(before.values())) for name in tensors}
    for file in set(places.values()):
        own = {name: tensors[name].contiguous().clone() for name in places if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    edit_json(index, lambda content: content.update(weight_map=places))


def forget_hashes(folder):
    edit_json(folder / "moequant.json", lambda manifest: manifest.pop("sha256"))


@pytest.mark.parametrize("has_hashes", [True, False])
def test_damage_to_a_pruned_or_budgeted_output(smaller, tmp_path, has_hashes):
    output, model = smaller
    is_packed = "model.layers.1.self_attn.q_proj.weight_scale" in read_tensors(output)
    edits = {name: edit for name, (edit, _) in TENSOR_DAMAGE.items()} | (PACKED_DAMAGE if is_packed else {})
    edits["every expert too loud"] = lambda tensors: [
        scales.mul_(2.5) for name, scales in tensors.items() if name.startswith(EXPERTS) and "w2.weight_scale" in name
    ]
    damages = {name: partial(edit_shards, edit=edit) for name, edit in edits.items()}
    damages |= {name: partial(edit_config, edit=edit) for name, (edit, _) in CONFIG_DAMAGE.items()}
    damages["one expert fewer"] = partial(
        edit_config, edit=lambda c: c.update(num_local_experts=c["num_local_experts"] - 1)
    )
    damages["cut-off shard"] = lambda folder: os.truncate(folder / FIRST_SHARD, 9_000)
    damages["missing shard"] = lambda folder: (folder / FIRST_SHARD).unlink()
    damages["nothing"] = partial(edit_shards, edit=lambda tensors: None)

    passed = []
    for name, damage in damages.items():
        folder = shutil.copytree(output, tmp_path / name)
        damage(folder)
        if not has_hashes:
            forget_hashes(folder)
        with contextlib.suppress(MoequantError):
            moequant.verify(folder, model)
            passed.append(name)
    assert passed == ["nothing"]


@pytest.mark.parametrize(
    "matrix", ["mlp.shared_experts.down_proj", "mlp.shared_experts.gate_proj", "self_attn.q_b_proj"]
)
def test_a_lost_dense_matrix_shows_in_a_pruned_layer(source, quantized, tmp_path, matrix):
    folder = shutil.copytree(quantized("deepseek_v3", "per-expert-gptq", prune=0.25), tmp_path / "out")
    forget_hashes(folder)
    edit_shards(folder, change(f"model.layers.1.{matrix}.weight", lambda t: t.roll(1, 0)))
    with pytest.raises(MoequantError, match="layer 1 is unlike its source"):
        moequant.verify(folder, source("deepseek_v3"))


def test_a_rescaled_packed_head(source, tmp_path):
    model = source("qwen3_moe")
    budget = smallest(model, tmp_path / "out")
    folder = moequant.quantize(model, tmp_path / "out", recipe="rtn", target_size=budget, samples=2, seq_len=64).path
    forget_hashes(folder)
    edit_shards(folder, change("lm_head.weight_scale", lambda t: t * 1.5))
    with pytest.raises(MoequantError, match="head is wrong"):
        moequant.verify(folder, model)


def test_an_output_that_needs_its_manifest_says_so(source, quantized, tmp_path):
    for options in ({"recipe": "per-expert-gptq", "prune": 0.25}, {"recipe": "max-quality"}):
        folder = shutil.copytree(quantized("mixtral", **options), tmp_path / options["recipe"])
        (folder / "moequant.json").unlink()
        with pytest.raises(MoequantError, match=r"no moequant\.json"):
            moequant.verify(folder, source())


def test_a_lost_chat_template(copy, source):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(MoequantError, match=r"chat_template\.jinja has changed"):
        moequant.verify(copy, source())
    (copy / "moequant.json").unlink()
    with pytest.raises(MoequantError, match=r"lacks its source's chat_template\.jinja"):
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
