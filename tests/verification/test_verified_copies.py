"""`verify` refuses a change to anything that a run copies, however small, and any source but the output's own."""

import gc
import shutil
import weakref

import pytest
import torch

import moequant
from moequant import MoequantError
from moequant.runtime import loader
from moequant.verification.copy_check import checksum
from tests.tiny import edit_json, edit_tensors
from tests.verification.test_verification import change, edit_shards, forget_hashes


def flip_a_bit(tensor):
    tensor.view(-1).view(torch.int16)[0] ^= 1
    return tensor


def tune(tensor):
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + (0.04 * tensor.float().square().mean().sqrt() * noise).to(tensor.dtype)


def unrecorded_copy(output, folder):
    """With no hash of its files or of its source, so that only the comparison can show a change."""
    forget_hashes(shutil.copytree(output, folder))
    edit_json(folder / "moequant.json", lambda manifest: manifest.pop("source_checksums"))
    return folder


@pytest.mark.parametrize(
    ("family", "options", "copied", "derived"),
    [
        ("mixtral", {}, ["1.block_sparse_moe.gate.weight", "0.post_attention_layernorm.weight"], []),
        ("granitemoe", {"dense_bits": 4}, ["0.input_layernorm.weight", "model.norm.weight"], []),
        ("deepseek", {}, ["1.mlp.shared_expert.down_proj.weight", "0.self_attn.q_proj.bias"], []),
        (
            "qwen2_moe",
            {"recipe": "per-expert-awq"},
            ["0.self_attn.o_proj.weight", "1.self_attn.v_proj.bias", "lm_head.weight", "model.embed_tokens.weight"],
            ["1.mlp.shared_expert.up_proj.weight", "1.mlp.shared_expert_gate.weight"],
        ),
        (
            "qwen3_moe",
            {"recipe": "max-quality"},
            ["1.self_attn.q_norm.weight"],
            ["1.mlp.gate.weight", "lm_head.weight"],
        ),
        (
            "qwen3_moe",
            {"recipe": "per-expert-gptq", "prune": 0.25, "expert_bits": 16},
            ["1.mlp.experts.2.up_proj.weight", "0.mlp.gate.weight"],
            [],
        ),
    ],
)
def test_a_change_to_a_tensor_that_is_not_packed(source, quantized, tmp_path, family, options, copied, derived):
    for name, how in (dict.fromkeys(copied, flip_a_bit) | dict.fromkeys(derived, tune)).items():
        folder = unrecorded_copy(quantized(family, **options), tmp_path / name)
        edit_shards(folder, change("model.layers." * name[0].isdigit() + name, how))
        with pytest.raises(MoequantError, match=r"is damaged, or was not made from .* differs"):
            moequant.verify(folder, source(family))


def test_a_flipped_bit_shows_without_a_manifest(source, quantized, tmp_path):
    folder = shutil.copytree(quantized("qwen2_moe", recipe="per-expert-awq"), tmp_path / "out")
    (folder / "moequant.json").unlink()
    edit_tensors(folder, change("model.layers.1.self_attn.k_proj.weight", flip_a_bit))
    with pytest.raises(MoequantError, match=r"in layer 1, self_attn\.k_proj\.weight differs"):
        moequant.verify(folder, source("qwen2_moe"))


@pytest.mark.parametrize("name", ["self_attn.q_proj.weight", "block_sparse_moe.experts.3.w2.weight"])
def test_a_fine_tune_of_what_is_packed(source, quantized, tmp_path, name):
    model = shutil.copytree(source(), tmp_path / "model")
    edit_tensors(model, lambda tensors: None)
    assert moequant.verify(quantized(dense_bits=4), model).probe.kl < 0.1  # in other files, it is the same model
    edit_tensors(model, change(f"model.layers.1.{name}", flip_a_bit))
    with pytest.raises(MoequantError, match=r"was not made from .*: in layer 1"):
        moequant.verify(quantized(dense_bits=4), model)


@pytest.mark.parametrize("shape", [(3, 6, 8), (6, 8), (6, 7), (8,)])
def test_a_checksum_depends_on_where_each_value_lies(shape):
    weight = torch.randn(shape).bfloat16()
    moved = [weight, *(weight.roll(step, axis) for axis in range(weight.ndim) for step in (1, 2))]
    assert len({checksum({"weight": each}) for each in moved}) == len(moved)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("generation_config.json", "differs from its source's"),
        ("tokenizer_config.json", "differs from its source's"),
        ("chat_template.json", "does not account for"),
        ("additional_chat_templates/tools.jinja", "does not account for"),
        ("modeling_mixtral.py", "does not account for"),
        ("consolidated.safetensors", "does not account for"),
    ],
)
def test_a_side_file_that_is_changed_or_added(source, quantized, tmp_path, name, message):
    folder = unrecorded_copy(quantized(), tmp_path / "out")
    (folder / name).parent.mkdir(exist_ok=True)
    with (folder / name).open("a") as file:
        file.write(" ")
    with pytest.raises(MoequantError, match=f"{name}.*{message}"):
        moequant.verify(folder, source())


def test_a_card_may_be_edited(source, quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "out")
    (folder / "README.md").write_text("Mine.")
    assert moequant.verify(folder, source()).probe.kl < 0.1


def test_weights_that_shadow_the_hashed_ones(source, quantized, tmp_path):
    other = shutil.copytree(quantized(), tmp_path / "other")
    edit_tensors(other, change("model.layers.0.block_sparse_moe.experts.0.w1.weight_packed", flip_a_bit))
    shutil.copy(other / "model.safetensors", shutil.copytree(quantized(), tmp_path / "out"))
    with pytest.raises(MoequantError, match="not one of the files that were written"):
        moequant.verify(tmp_path / "out", source())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda hidden, answer: answer + None, "TypeError"),
        (lambda hidden, answer: answer + (None if len(hidden) == 1 else 0), "TypeError"),
        (lambda hidden, answer: answer / (len(hidden) > 1), "a decoding step gives NaN"),
        (lambda hidden, answer: -answer, "layer 0 does not give what its weights do"),
    ],
)
def test_an_output_that_load_cannot_run_is_never_finished(source, tmp_path, monkeypatch, fault, message):
    def take_faulty_experts(self, weights):
        experts = take_experts(self, weights)
        experts.register_forward_hook(lambda _, inputs, answer: fault(inputs[0], answer))
        return experts

    take_experts = loader._Loader.take_experts
    monkeypatch.setattr(loader._Loader, "take_experts", take_faulty_experts)
    with pytest.raises(MoequantError, match=rf"moequant\.load cannot run .*: {message}"):
        moequant.quantize(source(), tmp_path / "out", recipe="rtn")
    assert not (tmp_path / "out" / "config.json").exists()


def test_the_loader_holds_one_layer_at_a_time(source, tmp_path, monkeypatch):
    """Without the garbage collector, which a GPU's memory running out does not wake."""
    alive, counts, take_experts = weakref.WeakSet(), [], loader._Loader.take_experts

    def counted(self, weights):
        counts.append(len(alive))
        alive.add(experts := take_experts(self, weights))
        return experts

    monkeypatch.setattr(loader._Loader, "take_experts", counted)
    gc.disable()
    try:
        moequant.quantize(source(num_hidden_layers=5), tmp_path / "out", recipe="rtn")
    finally:
        gc.enable()
    assert counts == [0] * (5 + 4)  # the prompt, and then the decoding step
