"""Stock transformers reads an output rightly and without complaint, or it fails. It never gives a wrong model."""

import itertools
import json
import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import moequant
from moequant.formats.compressed_tensors import FORMAT, is_misread_in_silence
from moequant.formats.targets import Targets
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight
from tests.planning.test_budget import SMALL, parts, smallest
from tests.reference import dequantized_copy, distance, stock_logits
from tests.tiny import random_ids

compressed_tensors = pytest.importorskip("compressed_tensors")
SCHEMES = [IntegerScheme(bits, size) for bits in (4, 8) for size in (32, 64, 128)]


def loads_rightly(output, tmp_path, dequantize):
    """False if it raises."""
    options = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if dequantize else {}
    try:
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(output, **options)(random_ids()).logits.float()
    except (RuntimeError, ValueError):
        return False
    plain = dequantized_copy(output, tmp_path / f"plain-{dequantize}")
    assert distance(logits, stock_logits(plain, random_ids())) < 0.02
    return True


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("family", "options", "dequantizes"),
    [
        ("granitemoe", {}, True),
        ("deepseek_v3", {"dense_bits": 8}, True),  # "shared_experts" must not pass for the experts
        ("llama4_text", {}, True),
        ("llama4_text", {"dense_bits": 8}, False),
        ("llama4_text", {"expert_bits": 8, "dense_bits": 4}, False),  # its experts count as dense matrices
    ],
)
def test_an_ordinary_output_loads_with_no_unmatched_target(quantized, tmp_path, caplog, family, options, dequantizes):
    output = quantized(family, **options)
    with caplog.at_level(logging.WARNING):
        assert loads_rightly(output, tmp_path, dequantize=False)
    assert "Could not match" not in caplog.text
    assert loads_rightly(output, tmp_path, dequantize=True) == dequantizes


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(("hidden_size", "spare"), [(128, 45_000), (256, 60_000)])
def test_several_dense_schemes_are_never_misread(source, tmp_path, hidden_size, spare):
    model, options = source(hidden_size=hidden_size), SMALL | {"group_size": 128}
    budget = smallest(model, tmp_path / "out", group_size=128) + spare
    result = moequant.quantize(model, tmp_path / "out", target_size=budget, **options)
    is_mixed = {4, 8} <= {scheme["bits"] for scheme in parts(result).values() if scheme}
    assert is_mixed == (hidden_size == 128)  # at 256 no order of the groups would make it fail
    assert loads_rightly(result.path, tmp_path, dequantize=False)
    assert loads_rightly(result.path, tmp_path, dequantize=True) != is_mixed


@pytest.mark.parametrize("width", [128, 256, 512])
def test_the_first_dense_scheme_decodes_no_other_into_garbage(width):
    """Garbage of the wrong width is harmless: the first token fails on it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    for pair in itertools.permutations(SCHEMES, 2):
        dense = {"self_attn.o_proj": dict(enumerate(pair))}
        config = FORMAT.config(Targets({0: pair[0]}, dense, None, [], [], [], [], []))
        first = QuantizationScheme(**json.loads(json.dumps(config, sort_keys=True))["config_groups"]["group_1"])
        misread = False
        for scheme in pair:
            scales = torch.rand(8, width // scheme.group_size) + 1
            weight = PackedWeight.from_integers(torch.randint(-8, 8, (8, width)), scales, scheme.bits)
            try:
                decoded = BaseCompressor.get_value_from_registry("pack-quantized").decompress(
                    FORMAT.encode(weight), first
                )
            except (RuntimeError, ValueError):
                continue
            misread |= decoded["weight"].shape == (8, width) and not torch.equal(decoded["weight"], weight.dequantize())
        assert misread == is_misread_in_silence([(scheme, width) for scheme in pair]), pair


def test_experts_that_differ_by_layer_are_refused(source, tmp_path):
    model = source("qwen3_moe")
    options = SMALL | {"dense_bits": 16, "mixed_experts": True, "recipe": "rtn"}
    budget = smallest(model, tmp_path / "out", dense_bits=16) + 260_000
    output = moequant.quantize(model, tmp_path / "out", target_size=budget, **options).path
    with pytest.raises(ValueError, match="experts_differ_by_layer"):
        AutoModelForCausalLM.from_pretrained(output)


@pytest.mark.parametrize("format", ["awq", "gptq"])
def test_the_other_formats_are_refused_whatever_is_installed(quantized, format):
    """As the config is read, which is before transformers looks for gptqmodel."""
    with pytest.raises(ValueError, match="transformers cannot read these experts"):
        AutoModelForCausalLM.from_pretrained(quantized("qwen3_moe", format=format))
