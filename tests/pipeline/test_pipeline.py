"""Whole runs, read back by code that is not ours."""

import gc
import itertools
import json
import math
import shutil
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import moequant
from moequant import MoequantError
from moequant.calibration import placement
from moequant.checkpoint import output
from moequant.models.streamed import StreamedModel
from moequant.pipeline import loop as pipeline
from tests.reference import dequantized_copy, distance, stock_logits, unpack
from tests.tiny import FAMILIES, edit_config, edit_tensors, make_tiny, random_ids, read_tensors

SMALL = {"samples": 8, "seq_len": 64}
RECIPES = ("rtn", "per-expert-gptq", "per-expert-awq", "max-quality")


def run(model, folder, recipe="per-expert-awq", **options):
    return moequant.quantize(model, folder, recipe=recipe, **({} if recipe == "rtn" else SMALL) | options)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "README.md"}


def ids_file(path, ids):
    path.write_text("\n".join(json.dumps({"input_ids": row}) for row in ids.tolist()))
    return path


def error_of(checkpoint, model, scratch, ids):
    logits = (stock_logits(each, ids).log_softmax(-1) for each in (dequantized_copy(checkpoint, scratch), model))
    return distance(*logits)


def matrix(tensors, module):
    return unpack(*(tensors[f"{module}.weight_{part}"] for part in ("packed", "scale", "shape")))


@pytest.mark.filterwarnings("ignore:the residual stream is not rotated")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_every_recipe(source, tmp_path, family, recipe):
    result = run(source(family), tmp_path / "w4", recipe, dense_bits=4)
    assert 0.005 < error_of(result.path, source(family), tmp_path / "plain", random_ids()) < 0.1
    tensors = read_tensors(result.path)
    still_whole = {
        name.split(".")[-2] for name, tensor in tensors.items() if tensor.ndim > 1 and name.endswith(".weight")
    }
    routers = {"gate", "router"} & still_whole
    assert routers
    small = {"shared_expert_gate", "conv1d", "in_proj_ba", "in_proj_a", "in_proj_b"}
    assert still_whole - routers - small <= {"embed_tokens", "lm_head"}


def test_calibration_beats_rounding_and_more_bits_beat_fewer(source, tmp_path):
    """On new rows from the same few tokens, which give the inputs a structure to learn."""
    model, ids = source("qwen3_moe"), random_ids(rows=72, length=64) % 24
    data = {"data": ids_file(tmp_path / "ids.jsonl", ids[:64]), "samples": 64}

    def error(name, recipe, **options):
        return error_of(
            run(model, tmp_path / name, recipe, **options).path, model, tmp_path / f"{name}-plain", ids[64:]
        )

    rtn = error("rtn", "rtn", dense_bits=4)
    assert error("gptq", "per-expert-gptq", dense_bits=4, **data) < 0.7 * rtn
    assert error("awq", "per-expert-awq", dense_bits=4, **data) < 0.7 * rtn
    assert error("g32", "rtn", dense_bits=4, group_size=32) < rtn
    assert error("int8", "rtn", dense_bits=8) < 0.8 * rtn


def test_each_recipe_has_less_error_than_the_one_before(source, tmp_path):
    """In fp16, since bf16's own noise would hide the last step. Over four seeds the least gain was 5%."""
    model, ids = source("qwen3_moe", torch_dtype="float16"), random_ids(rows=80, length=64) % 64
    data = {"data": ids_file(tmp_path / "ids.jsonl", ids[:64]), "samples": 64}
    errors = []
    for recipe in RECIPES:
        output = run(model, tmp_path / recipe, recipe, dense_bits=4, **({} if recipe == "rtn" else data)).path
        errors.append(error_of(output, model, tmp_path / f"{recipe}-plain", ids[64:]))
    assert all(better < 0.97 * worse for worse, better in itertools.pairwise(errors)), errors


@pytest.mark.parametrize(
    "recipe",
    [
        "scales: absmax\nstages: {gptq: {act_order: false, damping: 0.01, shrinkage: 0, weigh_tokens: false}}",
        "scales: absmax\nstages: {awq: {activation_exponent: 0.95, activation_steps: 19, weight_exponent: 0}}",
    ],
    ids=["textbook GPTQ", "textbook AWQ"],
)
def test_a_recipe_of_ones_own(source, tmp_path, recipe):
    (tmp_path / "mine.yaml").write_text(recipe)
    result = run(source(), tmp_path / "w4", tmp_path / "mine.yaml", samples=32)
    assert result.manifest["recipe_name"] == "mine"
    assert all((tensor > 0).all() for name, tensor in read_tensors(result.path).items() if name.endswith("_scale"))
    assert error_of(result.path, source(), tmp_path / "plain", random_ids()) < 0.1


def test_what_is_not_quantized_comes_through_byte_for_byte(source, tmp_path):
    model = shutil.copytree(source("qwen2_moe"), tmp_path / "model")
    extras = {
        "model.layers.2.mlp.experts.0.gate_proj.weight": torch.randn(128, 128).bfloat16(),
        "mtp.fc.weight": torch.randn(4, 4),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(32),
    }
    wide = ("model.layers.1.mlp.gate.weight", "model.layers.0.input_layernorm.weight", "model.norm.weight")
    edit_tensors(model, lambda tensors: tensors.update(extras | {name: tensors[name].float() * 1.001 for name in wide}))
    edit_config(model, lambda config: config.update(some_new_key={"a": [1, None]}))
    (model / "LICENSE").write_text("terms")
    private = ("train.jsonl", "hf_token.txt", "optimizer.safetensors", "adapter_config.json")
    for name in private:
        (model / name).write_text("not for publishing")
    (model / "README.md").write_text("---\nlicense: mit\n---\nThe source.")
    (model / "code").mkdir()
    (model / "code" / "modeling.py").write_text("raise SystemExit")
    (tmp_path / "blobs").mkdir()
    for path in [path for path in model.iterdir() if path.is_file()]:  # as in the Hub's cache
        path.symlink_to(path.rename(tmp_path / "blobs" / f"blob-{path.name}"))

    folder = run(model, tmp_path / "w4", "per-expert-gptq").path
    before, after = read_tensors(model), read_tensors(folder)
    kept = [name for name in before if ".experts." not in name or name in extras]
    torch.testing.assert_close(
        {name: after[name] for name in kept}, {name: before[name] for name in kept}, atol=0, rtol=0
    )
    config = json.loads((folder / "config.json").read_text())
    ignored = config.pop("quantization_config")["ignore"]
    assert config == json.loads((model / "config.json").read_text())
    assert {r"re:(.*\.)?layers\.2\.", r"re:(.*\.)?mtp\."} < set(ignored)
    for name in ("LICENSE", "code/modeling.py", "tokenizer.json", "chat_template.jinja"):
        assert (folder / name).read_bytes() == (model / name).read_bytes()
    assert not any(path.is_symlink() or path.name.startswith(".") for path in folder.rglob("*"))
    assert not any((folder / name).exists() for name in private)
    assert "license: mit" in (folder / "README.md").read_text()
    assert str(tmp_path) not in (folder / "README.md").read_text() + (folder / "moequant.json").read_text()
    with pytest.warns(UserWarning, match="not rotated: other parts use the stream"):
        assert run(model, tmp_path / "rotated", "max-quality").manifest["rotation_seed"] is None


def test_a_text_model_nested_beside_a_vision_tower(source, tmp_path):
    model = shutil.copytree(source("qwen3_5_moe_text"), tmp_path / "model")
    plain = read_tensors(run(model, tmp_path / "text").path)

    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.") and "language_model" not in name]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.ones(6, 2).bfloat16()

    edit_tensors(model, nest)
    text_config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text_config}))
    nested = read_tensors(run(model, tmp_path / "nested").path)
    nest(plain)
    torch.testing.assert_close(nested, plain, atol=0, rtol=0)


@pytest.mark.parametrize("block", [(48, 80), "row", "tensor"])
def test_an_fp8_source_gives_what_its_decoded_copy_gives(source, tmp_path, block):
    encoded, decoded = (shutil.copytree(source("deepseek_v3"), tmp_path / name) for name in ("fp8", "bf16"))
    values, fp8 = {}, {}
    for name, weight in read_tensors(encoded).items():
        if "_proj" in name:
            rows, columns = {"row": (1, 999), "tensor": (999, 999)}.get(block, block)
            scales = torch.rand(math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns)) / 200 + 0.004
            spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
            fp8[name] = (weight / spread).to(torch.float8_e4m3fn)
            fp8[name + ("_scale" if isinstance(block, str) else "_scale_inv")] = scales
            values[name] = (fp8[name].float() * spread).bfloat16()
    edit_tensors(encoded, lambda tensors: tensors.update(fp8))
    edit_tensors(decoded, lambda tensors: tensors.update(values))
    settings = {"quant_method": "fp8", "weight_block_size": None if isinstance(block, str) else block}
    edit_config(encoded, lambda config: config.update(quantization_config=settings))

    results = [run(model, tmp_path / f"{model.name}-w4", "per-expert-gptq").path for model in (encoded, decoded)]
    torch.testing.assert_close(*map(read_tensors, results), atol=0, rtol=0)
    assert files(results[0])["config.json"] == files(results[1])["config.json"]
    edit_tensors(encoded, lambda tensors: tensors.pop(next(name for name in tensors if "_scale" in name)))
    with pytest.raises(MoequantError, match="lacks its scale"):
        run(encoded, tmp_path / "broken", "rtn")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_scales_take_the_models_dtype(source, tmp_path, dtype):
    tensors = read_tensors(run(source("granitemoe", torch_dtype=dtype), tmp_path / "w4", dense_bits=4).path)
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {getattr(torch, dtype)}


def test_an_unlisted_family_is_quantized_without_folds(source, tmp_path):
    model = source("flex_olmo", num_experts=4)
    assert error_of(run(model, tmp_path / "w4").path, model, tmp_path / "plain", random_ids()) < 0.2
    with pytest.raises(MoequantError, match="use --dense-bits 16"):
        run(model, tmp_path / "dense", dense_bits=4)


def test_a_starved_expert_is_listed_and_no_worse_than_rtn(tmp_path):
    model = make_tiny(tmp_path / "model", "deepseek_v3")
    edit_tensors(model, lambda tensors: tensors["model.layers.1.mlp.gate.e_score_correction_bias"][7].fill_(-9))
    data = ids_file(tmp_path / "ids.jsonl", random_ids(rows=32, length=64, seed=1) % 24)
    result = run(model, tmp_path / "gptq", "per-expert-gptq", samples=32, data=data)
    experts = result.manifest["layers"][1]["experts"]
    assert (experts["tokens"][7], sum(experts["tokens"])) == (0, 32 * 64 * 2)
    assert 7 in experts["starved"]

    stock, inputs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    stock.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, given: inputs.append(given[0].detach()))
    stock(random_ids(rows=16) % 24)

    def answers(read):
        gate, up, down = (read(f"model.layers.1.mlp.experts.7.{name}_proj") for name in ("gate", "up", "down"))
        return (torch.nn.functional.silu(inputs[0] @ gate.T) * (inputs[0] @ up.T)) @ down.T

    def error(checkpoint):
        expected = answers(lambda module: read_tensors(model)[f"{module}.weight"].float())
        return (answers(lambda module: matrix(read_tensors(checkpoint), module)) - expected).norm()

    assert error(result.path) < error(run(model, tmp_path / "rtn", "rtn").path)


def plant_super_expert(model):
    """Token 0 opens each of the windows returned, and one neuron of expert 1 turns it into an attention sink."""
    expert = "model.layers.0.block_sparse_moe"

    def plant(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:, 0] = 0
        embedding[0, 0] = 200
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        tensors[f"{expert}.gate.weight"][1, 0] = 1
        for projection in ("w1", "w3"):
            tensors[f"{expert}.experts.1.{projection}.weight"][5] = 0
            tensors[f"{expert}.experts.1.{projection}.weight"][5, 0] = 15

    ids = random_ids(rows=68, length=64) % 24 + 1
    ids[:, 0] = 0
    edit_tensors(model, plant)
    return ids


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_a_super_expert_keeps_its_massive_output_and_its_ordinary_ones(tmp_path, recipe):
    model = make_tiny(tmp_path / "model")
    ids = plant_super_expert(model)
    result = run(model, tmp_path / "w4", recipe, data=ids_file(tmp_path / "ids.jsonl", ids[:64]), samples=64)
    layer = result.manifest["layers"][0]
    assert (layer["experts"]["super"], layer["sink_positions"], layer["sink_tokens"]) == ([1], [0], 64)
    assert "fp16 is unsafe" in (result.path / "README.md").read_text()
    rtn = error_of(run(model, tmp_path / "rtn", "rtn").path, model, tmp_path / "rtn-plain", ids[64:])
    assert error_of(result.path, model, tmp_path / "plain", ids[64:]) < 0.8 * rtn


def test_a_source_with_nan_is_refused(source, tmp_path):
    model = shutil.copytree(source(), tmp_path / "model")
    edit_tensors(
        model, lambda tensors: tensors["model.layers.0.block_sparse_moe.experts.2.w1.weight"][0].fill_(torch.nan)
    )
    for recipe in ("rtn", "per-expert-awq"):
        with pytest.raises(MoequantError, match=r"layer 0 of the source holds NaN"):
            run(model, tmp_path / "w4", recipe)
        assert not (tmp_path / "w4").exists()


def test_a_tied_head_that_is_stored_too_must_equal_the_embedding(source, tmp_path):
    model = shutil.copytree(source("granitemoe"), tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    output = run(model, tmp_path / "w4", "rtn").path
    assert moequant.load(output, "cpu").config.tie_word_embeddings
    edit_tensors(output, lambda tensors: tensors["lm_head.weight"][3].add_(1))
    with pytest.raises(MoequantError, match="stores a head that differs"):
        moequant.verify(output, model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_layer_outlives_its_turn(source, tmp_path, monkeypatch, dtype):
    """Without the garbage collector, which a GPU's memory running out does not wake."""
    alive, most, build = weakref.WeakSet(), [], StreamedModel.layer

    def counted(self, *arguments):
        most.append(len(alive))
        layer = build(self, *arguments)
        alive.add(layer.module.mlp.experts.down_proj.untyped_storage())
        return layer

    monkeypatch.setattr(StreamedModel, "layer", counted)
    gc.disable()
    try:
        run(source(num_hidden_layers=4, torch_dtype=dtype), tmp_path / "w4", dense_bits=4)
    finally:
        gc.enable()
    assert len(most) == 1 + 5 * 4  # the trial; then up, down, the solve, and both models in the check
    assert max(most) <= 1  # the weights that the layer is being built from


def test_an_output_that_fails_its_check_cannot_be_loaded(source, tmp_path, monkeypatch):
    solve = pipeline.solve_layer

    def faulty(state):
        (weights, report), architecture = solve(state), state.architecture
        return weights | {architecture.down: weights[architecture.down][torch.tensor([1, 0, 2, 3])]}, report

    monkeypatch.setattr(pipeline, "solve_layer", faulty)
    with pytest.raises(MoequantError, match="is broken"):
        run(source(), tmp_path / "w4", "rtn")
    assert not (tmp_path / "w4" / "config.json").exists()


def test_activations_spilled_to_disk_give_the_same_bytes(source, tmp_path, monkeypatch):
    expected = files(run(source(), tmp_path / "memory").path)
    monkeypatch.setattr(placement, "_HOST_LIMIT", 0)
    assert files(run(source(), tmp_path / "disk").path) == expected


def test_a_full_disk_at_any_write_resumes_to_the_same_bytes(source, tmp_path, monkeypatch):
    writes, fsync = [], output.os.fsync
    monkeypatch.setattr(output.os, "fsync", lambda file: writes.append(fsync(file)))
    expected, total = files(run(source(), tmp_path / "whole", samples=2).path), len(writes)
    assert total > 15
    for failing in range(total):
        left = iter(range(failing, -99, -1))

        def fill_up(_file, left=left):
            if next(left) == 0:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(output.os, "fsync", fill_up)
        folder = tmp_path / f"failed-{failing}"
        with pytest.raises(MoequantError, match="No space left"):
            run(source(), folder, samples=2)
        assert not (folder / "config.json").exists()
        assert files(run(source(), folder, samples=2).path) == expected


KILLED_RUN = """
import os, signal, sys, moequant
from moequant.pipeline.writer import Writer
write = Writer.write_layer
def die(self, index, weights):
    write(self, index, weights)
    if index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
Writer.write_layer = die
moequant.quantize(*sys.argv[1:], samples=8, seq_len=64)
"""


def test_a_killed_run_resumes_but_not_with_other_inputs(source, tmp_path, monkeypatch):
    folder = tmp_path / "w4"
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, source(), folder]).returncode == -signal.SIGKILL
    assert not (folder / "config.json").exists()
    with pytest.raises(MoequantError, match=r"other inputs \(data\)"):
        run(source(), folder, samples=9)
    with pytest.raises(MoequantError, match=r"other inputs \(recipe, schemes\)"):
        run(source(), folder, group_size=64)

    expected, solved, solve = files(run(source(), tmp_path / "whole").path), [], pipeline.solve_layer
    monkeypatch.setattr(pipeline, "solve_layer", lambda state: solved.append(state.index) or solve(state))
    assert files(run(source(), folder).path) == expected
    assert solved == [1]
