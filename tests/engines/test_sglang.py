"""SGLang's own matcher gives every module the scheme in which it is stored. SGLang itself needs a GPU."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import moequant
from moequant.models.written import _NEVER_TIED_IN_SGLANG
from tests.engines import sglang_matcher
from tests.engines.sources import make_source
from tests.planning.test_budget import SMALL, smallest
from tests.tiny import read_tensors

ROOT = os.environ.get("MOEQUANT_SGLANG")
needs_sglang = pytest.mark.skipif(not ROOT, reason="needs SGLang's files; scripts/test.sh fetches them")

# Some of SGLang's model classes declare these two, and others leave them unsaid.
SOMETIMES_DECLARED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
ALWAYS_DECLARED = {
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}


@pytest.fixture(scope="module")
def sglang():
    with sglang_matcher.imported_from(ROOT) as modules:
        yield modules


def quantization_of(output):
    return json.loads((output / "config.json").read_text())["quantization_config"]


def stored_schemes(output):
    """(bits, group size) of each matrix by its name on disk, from the tensors alone. None is 16 bits."""
    tensors, schemes = read_tensors(output), {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part == "weight_shape":
            words, scales = (tensors[f"{module}.weight_{each}"].shape[1] for each in ("packed", "scale"))
            schemes[module] = 32 * words // int(tensor[1]), int(tensor[1]) // scales
        elif part == "scales":
            rows = len(tensors[f"{module}.qweight"]) * (8 if f"{module}.g_idx" in tensors else 1)
            schemes[module] = 4, rows // len(tensor)
        elif part == "weight" and tensor.ndim == 2 and "embed" not in module:
            schemes[module] = None
    return schemes


def assert_sglang_expects_what_is_stored(sglang, output):
    stored, built = stored_schemes(output), {}
    fusions = SOMETIMES_DECLARED | ALWAYS_DECLARED
    fused = {shard: name for name, shards in fusions.items() for shard in shards}
    for module, scheme in stored.items():
        parent, _, name = module.rpartition(".")
        if name in fused and all(f"{parent}.{shard}" in stored for shard in fusions[fused[name]]):
            module = f"{parent}.{fused[name]}"
        built[re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", module)] = scheme
    for declared in (ALWAYS_DECLARED, fusions):
        own = {name: shards for name, shards in declared.items() if not any(each.endswith(name) for each in stored)}
        config = sglang_matcher.read_config(sglang, quantization_of(output), own)
        assert {module: sglang_matcher.expected_scheme(sglang, config, module) for module in built} == built


@needs_sglang
@pytest.mark.parametrize(
    ("family", "format", "dense_bits"),
    [
        *((family, "compressed-tensors", 16) for family in ("granitemoe", "deepseek_v3", "qwen3_5_moe", "llama4")),
        *((family, "compressed-tensors", 4) for family in ("granitemoe", "glm4_moe_mtp", "deepseek_v2", "qwen3_next")),
        ("qwen3_5_moe", "compressed-tensors", 8),
        *((family, "gptq", 16) for family in ("granitemoe", "deepseek_v3")),
        ("qwen3_5_moe", "gptq", 4),
        ("deepseek_v3", "awq", 16),
        ("qwen2_moe", "awq", 4),
    ],
)
def test_every_module_is_built_as_it_is_stored(sglang, tmp_path, family, format, dense_bits):
    model = make_source(tmp_path / "model", family)
    output = moequant.quantize(model, tmp_path / "w4", recipe="rtn", format=format, dense_bits=dense_bits).path
    assert_sglang_expects_what_is_stored(sglang, output)


@needs_sglang
def test_a_family_that_is_not_listed(sglang, source, tmp_path):
    model = source("minimax_m2", num_local_experts=4, head_dim=64)
    assert_sglang_expects_what_is_stored(sglang, moequant.quantize(model, tmp_path / "w4", recipe="rtn").path)


@needs_sglang
def test_schemes_that_differ_by_layer(sglang, source, tmp_path):
    model, options = source("qwen2_moe"), SMALL | {"recipe": "rtn", "mixed_experts": True}
    budget = smallest(model, tmp_path / "out") + 480_000
    output = moequant.quantize(model, tmp_path / "out", target_size=budget, **options).path
    stored = stored_schemes(output)
    assert len({scheme for module, scheme in stored.items() if ".experts." in module}) == 2
    assert len({scheme for module, scheme in stored.items() if re.search("_proj$", module)}) > 2
    assert_sglang_expects_what_is_stored(sglang, output)


@needs_sglang
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_16_bit_shared_expert_is_not_fused_with_packed_ones(sglang, quantized, family):
    assert not sglang_matcher.read_config(sglang, quantization_of(quantized(family)), {}).can_fuse_shared_expert()


@needs_sglang
def test_a_budget_without_room_for_the_head_is_refused(sglang, source, tmp_path):
    model = source("granitemoe")
    output = moequant.quantize(model, tmp_path / "out", target_size=smallest(model, tmp_path / "out"), **SMALL).path
    assert "lm_head.weight" not in read_tensors(output)
    assert "sglang serve" not in (output / "README.md").read_text()
    config = sglang_matcher.read_config(sglang, quantization_of(output), {})
    with pytest.raises(ValueError, match="Unable to find matching target"):
        sglang_matcher.expected_scheme(sglang, config, "model.layers.0.self_attn.qkv_proj")
    assert "packed_modules_mapping" not in model_source("mixtral")


def model_source(model_type):
    return (Path(ROOT) / "sglang/srt/models" / f"{model_type}.py").read_text()


@needs_sglang
def test_what_is_assumed_of_its_model_classes_still_holds():
    assert not any("tie_word_embeddings" in model_source(each) for each in _NEVER_TIED_IN_SGLANG)
    assert all("tie_word_embeddings" in model_source(each) for each in ("phimoe", "deepseek_v2", "qwen3_5", "llama"))
    assert "can_fuse_shared_expert" not in model_source("glm4_moe")  # so no config can stop it
    assert "quant_config" not in re.search(r"self\.lm_head = .*?\n {8}\)", model_source("mixtral"), re.DOTALL)[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [("granitemoe", {}), ("granitemoe", {"format": "gptq"}), ("qwen3_moe", {}), ("granitemoe", {"target_size": "1GB"})],
)
def test_a_tied_head_is_stored_too(source, tmp_path, family, options):
    model = source(family, tie_word_embeddings=True)
    output = moequant.quantize(model, tmp_path / "w4", **SMALL | {"recipe": "rtn"} | options).path
    tensors, loaded = read_tensors(output), moequant.load(output, "cpu")
    assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"])
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight


def test_mixtrals_head_is_never_packed(source, tmp_path):
    budget = smallest(source(), tmp_path / "out")
    assert "lm_head.weight" in read_tensors(
        moequant.quantize(source(), tmp_path / "out", target_size=budget, **SMALL).path
    )


@pytest.mark.parametrize(
    ("family", "changes", "options", "flags"),
    [
        ("mixtral", {}, {}, ""),
        ("glm4_moe", {}, {}, " --disable-shared-experts-fusion"),
        ("mixtral", {"intermediate_size": 192}, {"tp": 2}, " --tp-size 2 --ep-size 2"),
        ("mixtral", {"intermediate_size": 96}, {}, None),
    ],
)
def test_the_card_and_the_summary_give_its_command(source, run_cli, tmp_path, family, changes, options, flags):
    given = [word for key, value in options.items() for word in (f"--{key}", value)]
    ended = run_cli("quantize", source(family, **changes), "-o", tmp_path / "w4", "--recipe", "rtn", *given)
    for text in (ended.stdout, (tmp_path / "w4" / "README.md").read_text()):
        assert re.findall(r"sglang serve --model-path \S+(.*)", text) == ([] if flags is None else [flags])


def test_the_card_keeps_8_bit_experts_off_rocm(quantized):
    assert "ROCm" in (quantized(expert_bits=8) / "README.md").read_text()
    assert "ROCm" not in (quantized() / "README.md").read_text()
