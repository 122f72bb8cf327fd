"""Folders as training, merging and publishing leave them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import moequant
from moequant import MoequantError
from moequant.pipeline import loop as pipeline
from tests.engines.sources import make_source
from tests.reference import distance
from tests.tiny import edit_config, edit_json, edit_tensors, make_tiny, random_ids, read_tensors, store_in_fp8

SMALL = {"samples": 4, "seq_len": 32}
INDEX, EMBEDDING = "model.safetensors.index.json", "model.embed_tokens.weight"


@pytest.fixture
def model(source, tmp_path):
    return shutil.copytree(source(), tmp_path / "model")


def rounded(model):
    return moequant.quantize(model, model.with_name(f"{model.name}-w4"), recipe="rtn").path


def assert_same_model(actual, expected):
    torch.testing.assert_close(read_tensors(actual), read_tensors(expected), atol=0, rtol=0)
    assert (actual / "config.json").read_text() == (expected / "config.json").read_text()


@torch.no_grad()
def stock_logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(random_ids()).logits.float()


def write_shards(folder, shards, index=INDEX):
    for file in folder.glob("model*.safetensors"):
        file.unlink()
    for file, tensors in shards.items():
        (folder / file).parent.mkdir(exist_ok=True)
        save_file(tensors, folder / file, {"format": "pt"})
    listed = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": listed}))


@pytest.mark.filterwarnings("ignore:the residual stream is not rotated")
@pytest.mark.parametrize(("file", "is_fp8"), [("mtp.safetensors", False), ("extra_tensors.safetensors", True)])
def test_a_draft_layer_outside_the_index_is_treated_like_one_in_it(tmp_path, file, is_fp8):
    whole = make_source(tmp_path / "whole", "glm4_moe_mtp")
    split = shutil.copytree(store_in_fp8(whole) if is_fp8 else whole, tmp_path / "split")
    tensors, depth = read_tensors(split), json.loads((split / "config.json").read_text())["num_hidden_layers"]
    draft = {name: tensors.pop(name) for name in list(tensors) if f".layers.{depth}." in name}
    write_shards(split, {"model-1.safetensors": tensors})
    save_file(draft | {"lm_head.weight": tensors["lm_head.weight"]}, split / file)
    results = [moequant.quantize(each, f"{each}-w4", recipe="max-quality", **SMALL) for each in (split, whole)]
    assert_same_model(results[0].path, results[1].path)
    assert results[0].manifest["rotation_seed"] is None
    assert not (results[0].path / file).exists()


def test_a_second_copy_of_the_draft_layer_is_left_behind(tmp_path):
    model = store_in_fp8(make_source(tmp_path / "model", "glm4_moe_mtp"))
    save_file({name: t for name, t in read_tensors(model).items() if "eh_proj" in name}, model / "mtp.safetensors")
    output = rounded(model)
    assert any("eh_proj" in name for name in read_tensors(output))
    assert not (output / "mtp.safetensors").exists()


def test_a_draft_model_with_names_of_its_own_is_copied_and_forbids_rotation(model):
    save_file({"fc.weight": torch.ones(4, 4)}, model / "mtp.safetensors")
    with pytest.warns(UserWarning, match=r"not rotated: the draft model in mtp\.safetensors"):
        result = moequant.quantize(model, f"{model}-w4", recipe="max-quality", **SMALL)
    assert result.manifest["rotation_seed"] is None
    assert (result.path / "mtp.safetensors").read_bytes() == (model / "mtp.safetensors").read_bytes()


def with_a_stale_index(model):
    tensors = read_tensors(model)
    write_shards(model, {"a.safetensors": {EMBEDDING: tensors.pop(EMBEDDING)}, "b.safetensors": tensors})
    misplaced = {"gone.weight": "a.safetensors", "model.norm.weight": "a.safetensors"}
    edit_json(model / INDEX, lambda index: index["weight_map"].update(misplaced))


def with_shards_in_a_subfolder(model):
    write_shards(model, {"weights/a.safetensors": read_tensors(model)})


def with_weights_that_the_config_names(model):
    shutil.copy(model / "model.safetensors", model / "tuned.safetensors")
    edit_tensors(model, lambda tensors: tensors[EMBEDDING].neg_())
    edit_config(model, lambda config: config.update(transformers_weights="tuned.safetensors"))


def with_shards_of_an_earlier_save(model):
    save_file({name: -tensor for name, tensor in read_tensors(model).items()}, model / "old-00001-of-00001.safetensors")


def renamed(model, rename):
    edit_tensors(model, lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in list(tensors)}))


def with_a_wrappers_prefix(model):
    renamed(model, lambda name: f"model.{name}")


def with_the_blocks_name_in_memory(model):
    renamed(model, lambda name: name.replace("block_sparse_moe", "mlp"))


@pytest.mark.parametrize(
    "change",
    [
        with_a_wrappers_prefix,
        with_the_blocks_name_in_memory,
        with_a_stale_index,
        with_shards_in_a_subfolder,
        with_weights_that_the_config_names,
        with_shards_of_an_earlier_save,
    ],
)
def test_the_weights_are_those_that_transformers_loads(model, source, quantized, change):
    change(model)
    assert torch.equal(stock_logits(model), stock_logits(source()))
    assert_same_model(rounded(model), quantized())


def test_a_model_that_was_saved_without_its_head_class(source, tmp_path):
    whole = shutil.copytree(source(tie_word_embeddings=True), tmp_path / "whole")
    base = shutil.copytree(whole, tmp_path / "base")
    renamed(base, lambda name: name.removeprefix("model."))
    edit_config(base, lambda config: config.update(architectures=["MixtralModel"]))
    assert torch.equal(stock_logits(base), stock_logits(whole))
    assert_same_model(rounded(base), rounded(whole))


def test_settings_for_how_to_run_a_model_do_not_change_its_output(model, quantized):
    settings = {"attn_implementation": "flash_attention_2", "experts_implementation": "sonicmoe", "return_dict": False}
    edit_config(model, lambda config: config.update(settings, gradient_checkpointing=True))
    actual, expected = (moequant.load(folder, "cpu")(random_ids()).logits for folder in (rounded(model), quantized()))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "block",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"load_in_8bit": True},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "mxfp4"},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ],
)
def test_a_quantization_config_over_plain_weights_is_dropped(model, quantized, block):
    edit_config(model, lambda config: config.update(quantization_config=block))
    assert moequant.inspect(model)["obstacle"] is None
    assert_same_model(rounded(model), quantized())


@pytest.mark.parametrize(
    ("block", "tensors"),
    [
        ({"quant_method": "bitsandbytes"}, {"model.layers.0.self_attn.q_proj.weight.absmax": torch.ones(4)}),
        ({"quant_method": "bitnet"}, {}),  # its plain weights are not what it computes with
    ],
)
def test_a_quantization_config_that_may_be_true_is_heeded(model, block, tensors):
    edit_config(model, lambda config: config.update(quantization_config=block))
    edit_tensors(model, lambda stored: stored.update(tensors))
    with pytest.raises(MoequantError, match="already quantized"):
        rounded(model)


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"])
def test_an_adapter_beside_the_weights_stops_the_run(model, file):
    (model / file).write_text("a fine-tune")
    with pytest.raises(MoequantError, match=f"{file}.*merge it first"):
        rounded(model)


def test_an_adapter_is_known_by_its_tensors_whatever_its_file_is_called(model):
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({name: torch.ones(4, 128)}, model / "tuned.safetensors")
    with pytest.raises(MoequantError, match=r"tuned\.safetensors.*merge it first"):
        rounded(model)


def test_adapters_elsewhere(model):
    (model / "checkpoint-500").mkdir()
    (model / "checkpoint-500" / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="checkpoint-500 is not applied"):
        shutil.rmtree(rounded(model))
    with pytest.raises(MoequantError, match="is an adapter, not a whole model"):
        rounded(model / "checkpoint-500")
    name = "model.layers.0.self_attn.q_proj.lora_A.default.weight"
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(4, 128)}))
    with pytest.raises(MoequantError, match="adapter among its weights"):
        rounded(model)


@pytest.mark.parametrize("stored", ["a head of its own", "only the head"])
def test_a_tied_model_has_the_head_that_transformers_gives_it(tmp_path, stored):
    def change(tensors):
        tensors["lm_head.weight"] = tensors.pop(EMBEDDING) if stored == "only the head" else -tensors[EMBEDDING]

    model = make_tiny(tmp_path / "model", tie_word_embeddings=True)
    edit_tensors(model, change)
    output = rounded(model)
    assert distance(stock_logits(output), stock_logits(model)) < 0.3
    assert EMBEDDING in read_tensors(output)
    assert json.loads((output / "config.json").read_text())["tie_word_embeddings"] is (stored == "only the head")


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("family", "empty", "options"),
    [
        ("qwen2_moe", "shared_expert_intermediate_size", {"recipe": "max-quality", "dense_bits": 4}),
        ("qwen2_moe", "shared_expert_intermediate_size", {"target_size": "1400kB"}),
        ("qwen3_next", "shared_expert_intermediate_size", {"dense_bits": 8}),
        ("glm4_moe", "n_shared_experts", {"prune": 0.25}),
    ],
)
def test_a_shared_expert_of_no_width(source, tmp_path, family, empty, options):
    model = source(family, **{empty: 0})
    output = moequant.quantize(model, tmp_path / "out", **SMALL | options).path
    expected = stock_logits(model)
    assert distance(stock_logits(output), expected) < 0.4
    assert distance(moequant.load(output, "cpu")(random_ids()).logits.float(), expected) < 0.4


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_the_empty_tensors_of_such_an_expert_need_not_be_stored(source, tmp_path):
    whole = shutil.copytree(source("glm4_moe", n_shared_experts=0), tmp_path / "whole")
    model = shutil.copytree(whole, tmp_path / "model")
    edit_tensors(model, lambda tensors: [tensors.pop(name) for name in list(tensors) if "shared_experts" in name])
    assert_same_model(rounded(model), rounded(whole))


def test_links_to_a_tokenizer_that_is_kept_apart_and_to_nothing(model, source, tmp_path):
    (model / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    (model / "tokenizer.json").symlink_to(tmp_path / "tokenizer.json")
    (model / "README.md").symlink_to(tmp_path / "gone")
    copy = rounded(model) / "tokenizer.json"
    assert not copy.is_symlink()
    assert copy.read_bytes() == (source() / "tokenizer.json").read_bytes()


def test_experts_that_the_config_does_not_count(model):
    name = "model.layers.1.block_sparse_moe.experts.4.w1.weight"
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(128, 128)}))
    with pytest.raises(MoequantError, match=f"holds {name}, beside the 4 experts"):
        rounded(model)


def test_a_clone_without_git_lfs(model):
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(MoequantError, match="git lfs pull"):
        rounded(model)


def test_generation_settings_that_transformers_refuses_stop_the_run_before_it_starts(model, monkeypatch):
    (model / "generation_config.json").write_text(json.dumps({"max_new_tokens": -1}))
    monkeypatch.setattr(pipeline, "solve_layer", lambda *_: pytest.fail("a layer was solved"))
    with pytest.raises(MoequantError, match="generation settings"):
        rounded(model)


@pytest.mark.parametrize(
    ("pattern", "is_lost"),
    [("*/input-*", False), ("*/report-*", False), ("model-*", False), ("*/input-*", True), ("*/inputs.json", True)],
)
def test_an_unfinished_run_with_a_file_cut_off_or_lost(model, tmp_path, pattern, is_lost):
    class Interrupting(moequant.progress.Progress):
        def track(self, steps, description):
            yield from steps[:1] if description == "Quantizing layers" else steps
            if description == "Quantizing layers":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moequant.quantize(model, tmp_path / "out", progress=Interrupting(), **SMALL)
    os.truncate(damaged := next((tmp_path / "out").glob(pattern)), 100)
    if is_lost:
        damaged.unlink()
    with pytest.raises(MoequantError, match=f"cannot be resumed: .*{damaged.name}"):
        moequant.quantize(model, tmp_path / "out", **SMALL)
