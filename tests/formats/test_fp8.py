"""FP8 sources, decoded as transformers and compressed-tensors decode them, or refused."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import moequant
from moequant import MoequantError
from moequant.checkpoint.reader import Checkpoint
from moequant.models.stored import StoredModel
from tests.tiny import edit_config, edit_tensors, read_tensors, store_in_fp8

NAME, E4M3 = "model.layers.0.self_attn.o_proj.weight", torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def codes(*shape, dtype=E4M3):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50).to(dtype)


def scales(*shape, dtype=torch.float32):
    exponents = torch.randint(112, 122, shape, generator=torch.Generator().manual_seed(1))
    if dtype == torch.uint8:
        return exponents.to(dtype)
    return (2.0 ** (exponents - 127) * (1 if dtype.itemsize == 1 else 1.25)).to(dtype)


@pytest.fixture
def read(tmp_path):
    """read(quantization, weight, suffix=tensor) is the weight as a checkpoint of those tensors gives it."""

    def decode(quantization, weight, **others):
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16", "quantization_config": quantization}))
        tensors = {NAME: weight} | {NAME + suffix: tensor for suffix, tensor in others.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        checkpoint = Checkpoint(tmp_path)
        assert not checkpoint.is_quantized
        return checkpoint.read(NAME)

    return decode


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize(
    ("quantization", "shape", "grid"),
    [
        (BLOCKS, (256, 384), (2, 3)),
        (BLOCKS, (3, 256, 128), (3, 2, 1)),
        (BLOCKS, (256, 256), (1, 1)),
        ({"quant_method": "fp8"}, (256, 384), (2, 3)),
        ({"quant_method": "fp8"}, (256, 384), (4, 6)),
        ({"quant_method": "fp8"}, (256, 256), ()),
        ({"quant_method": "fbgemm_fp8"}, (256, 256), (256, 1)),
        ({"quant_method": "fbgemm_fp8"}, (2, 64, 64), (2, 1, 64)),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (64, 96), (64, 3)),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, (64, 96), (64, 3)),
    ],
)
def test_scales_mean_what_they_mean_in_transformers(read, quantization, shape, grid, dtype):
    weight, stored = codes(*shape), scales(*grid, dtype=dtype)
    expected = Fp8Dequantize(None)._dequantize_one(weight, stored, torch.bfloat16)
    assert torch.equal(read(quantization, weight, _scale_inv=stored), expected)


@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
def test_scales_mean_what_they_mean_in_compressed_tensors(read, strategy):
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    settings = {"num_bits": 8, "type": "float", "strategy": strategy}
    settings |= {"block_structure": [32, 64]} if strategy == "block" else {}
    weight, stored = codes(128, 128), scales(*{"tensor": (1,), "channel": (128, 1), "block": (4, 2)}[strategy])
    config = {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": [], "weights": settings}}}
    expected = dequantize(weight, stored, args=QuantizationArgs(**settings)).bfloat16()
    assert torch.equal(read(config, weight, _scale=stored, _zero_point=torch.zeros_like(stored)), expected)


@pytest.mark.parametrize(
    ("algorithm", "shape", "grid", "block"),
    [
        ("FP8", (200, 256), (), (200, 256)),
        ("FP8_PER_CHANNEL_PER_TOKEN", (200, 256), (200,), (1, 256)),
        ("fp8_pb_wo", (200, 256), (2, 1, 2, 1), (128, 128)),
    ],
)
def test_modelopts_layouts(read, algorithm, shape, grid, block):
    weight, stored = codes(*shape), scales(*grid)
    spread = torch.kron(stored.view(math.ceil(shape[0] / block[0]), -1), torch.ones(block))[: shape[0]]
    for config in ({"quant_method": "modelopt", "quant_algo": algorithm}, {"quantization": {"quant_algo": algorithm}}):
        assert torch.equal(read(config, weight, _scale=stored), (weight.float() * spread).bfloat16())


def test_codes_that_were_only_cast_still_take_their_scale_and_decoded_weights_do_not(read):
    weight, stored = codes(128, 128), scales(1, 1)
    decoded = (weight.float() * stored).bfloat16()
    for config in (BLOCKS, None):
        assert torch.equal(read(config, weight.bfloat16(), _scale_inv=stored), decoded)
    assert torch.equal(read(None, decoded, _scale_inv=stored), decoded)
    with pytest.raises(MoequantError, match="remove quantization_config"):
        read(BLOCKS, decoded, _scale_inv=stored)


def test_fp8_without_scales_is_a_plain_cast_only_if_nothing_suggests_any(read):
    weight = (codes(64, 64).float() / 1000).to(E4M3)
    assert torch.equal(read(None, weight), weight.bfloat16())
    for config, stored in ((BLOCKS, weight), (None, codes(64, 64))):
        with pytest.raises(MoequantError, match="lacks its scale"):
            read(config, stored)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"_scale_inv": scales(2, 4).int()}, "scales are torch.int32"),
        ({"_scale_inv": scales(2, 4).to(torch.int8)}, "scales are torch.int8"),
        ({"_scale_inv": scales(4, 2)}, "do not fit"),
        ({"_scale_inv": scales(16, 16)}, "do not fit"),  # as many as it has rows
        ({"_scale_inv": scales(0, 4)}, "do not fit"),
        ({"_scale_inv": scales(1), "_scale": scales(1)}, "two scales"),
        ({"_scale": scales(1), "_scale_2": scales(1)}, "weight_scale_2"),
        ({"_scale": scales(1), "_zero_point": scales(1)}, "weight_zero_point"),
        ({}, "lacks its scale"),
    ],
)
def test_what_is_not_recognised_is_refused(read, others, message):
    with pytest.raises(MoequantError, match=message):
        read(BLOCKS, codes(256, 512), **others)


@pytest.mark.parametrize("spelling", ["weight_scale_inv", "scale", "qscale_weight"])
def test_a_whole_model_with_byte_scales_has_the_weights_that_transformers_loads(source, tmp_path, spelling):
    def encode(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            grid = [size // 64 for size in tensors[name].shape]
            tensors[name] = codes(*tensors[name].shape)
            tensors[name.removesuffix("weight") + spelling] = scales(*grid, dtype=torch.uint8)

    model = shutil.copytree(source("qwen3_moe"), tmp_path / "model")
    edit_tensors(model, encode)
    settings = {"weight_block_size": [64, 64], "scale_fmt": "ue8m0"}
    edit_config(model, lambda config: config.update(quantization_config={"quant_method": "fp8"} | settings))
    decoding = FineGrainedFP8Config(dequantize=True, **settings)
    expected = AutoModelForCausalLM.from_pretrained(model, quantization_config=decoding).model.layers[1].state_dict()
    stored = StoredModel(Checkpoint(model))
    torch.testing.assert_close(stored.layer(1), dict(expected), atol=0, rtol=0)
    assert not stored.passthrough_tensors()


def test_scales_for_activations_and_the_kv_cache_are_not_carried(source, tmp_path):
    model = store_in_fp8(shutil.copytree(source("qwen3_moe"), tmp_path / "model"))
    names = ("k_scale", "v_proj.v_scale", "q_proj.input_scale", "q_proj.input_zero_point")
    edit_tensors(model, lambda tensors: tensors.update({f"model.layers.0.self_attn.{n}": scales(1) for n in names}))
    edit_config(model, lambda c: c.update(quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"}))
    written = read_tensors(moequant.quantize(model, tmp_path / "out", recipe="rtn").path)
    assert not [name for name in written if name.endswith((*names, "_scale_inv"))]


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 with FP4 experts"),
    ],
)
def test_fp4_is_not_taken_for_fp8(tmp_path, quantization, name):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    with pytest.raises(MoequantError, match=rf"already quantized \({name}\)"):
        moequant.quantize(tmp_path, tmp_path / "out")
