"""The awq and gptq formats. tests/engines checks them against their own packages and vLLM."""

import json
import shutil

import pytest
import torch

import moequant
from moequant import MoequantError
from moequant.formats.registry import FORMATS
from moequant.models.architecture import Architecture
from moequant.planning.plan import make_plan
from moequant.recipe import Recipe
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight
from tests.engines.sources import make_source
from tests.reference import dequantized_copy, distance, stock_logits, unpack_auto
from tests.tiny import edit_config, edit_tensors, random_ids, read_tensors, tiny_config

both_formats = pytest.mark.parametrize("format", ["awq", "gptq"])
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@both_formats
@pytest.mark.parametrize(("rows", "columns", "group_size"), [(96, 256, 32), (32, 128, 128)])
def test_a_matrix_is_laid_out_as_the_format_says_and_read_back(format, rows, columns, group_size):
    scales = torch.randn(rows, columns // group_size).half()
    weight = PackedWeight.from_integers(torch.randint(-8, 8, (rows, columns)), scales, 4)
    parts = FORMATS[format].encode(weight)
    assert set(parts) == set(FORMATS[format].suffixes)
    dequantized = unpack_auto(parts["qweight"], parts["qzeros"], parts["scales"], parts.get("g_idx"))
    assert torch.equal(dequantized, weight.dequantize(torch.float32))
    again = FORMATS[format].decode({name: part.contiguous() for name, part in parts.items()}.get, columns)
    assert torch.equal(again.words, weight.words) and torch.equal(again.scales, weight.scales)


def test_half_scales_survive_the_file_and_any_engine_s_cast():
    wanted = torch.logspace(-12, 8, 20_001) * torch.tensor([[1], [-1]])
    scales = IntegerScheme(4, 32, torch.bfloat16, half_scales=True).store(wanted, None)["scales"].float()
    assert torch.equal(scales.half().float(), scales) and torch.equal(scales.bfloat16().float(), scales)
    assert scales.isfinite().all() and torch.equal(scales.sign(), wanted.sign())
    usual = (wanted.abs() > 1e-4) & (wanted.abs() < 6e4)
    torch.testing.assert_close(scales[usual], wanted[usual], rtol=2**-8, atol=0)


@both_formats
def test_codes_are_chosen_for_scales_too_small_for_fp16_to_hold_exactly(format, source, tmp_path):
    model = shutil.copytree(source("qwen3_moe"), tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors[f"{EXPERT}.weight"].mul_(1e-5))
    output = moequant.quantize(model, tmp_path / "w4", recipe="rtn", format=format).path
    stored = read_tensors(dequantized_copy(output, tmp_path / "plain"))[f"{EXPERT}.weight"]
    steps = read_tensors(output)[f"{EXPERT}.scales"].float().T
    nearest = (read_tensors(model)[f"{EXPERT}.weight"].float() / steps).round().clamp(-8, 7)
    assert torch.equal(stored, nearest * steps)


@both_formats
def test_an_export_holds_the_solve_of_the_default_format(format, quantized, tmp_path):
    folders = [quantized("deepseek_v3", "per-expert-awq", dense_bits=4, **more) for more in ({}, {"format": format})]
    default, export = (read_tensors(dequantized_copy(each, tmp_path / each.name)) for each in folders)
    torch.testing.assert_close(export, default, atol=0, rtol=0)
    assert not any(name.endswith("weight_packed") for name in read_tensors(folders[1]))


@both_formats
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_export_of_any_source_dtype_loads(format, dtype, source, tmp_path):
    model, ids = source("qwen2_moe", torch_dtype=dtype), random_ids()
    output = moequant.quantize(model, tmp_path / "w4", recipe="rtn", dense_bits=4, format=format).path
    expected = stock_logits(dequantized_copy(output, tmp_path / "plain"), ids).log_softmax(-1)
    actual = moequant.load(output, "cpu")(ids).logits.float().log_softmax(-1)
    assert distance(actual, expected) < 0.3 * distance(stock_logits(model, ids).log_softmax(-1), expected)


@both_formats
def test_the_summary_and_the_card_say_where_it_does_not_load(format, source, quantized, run_cli, tmp_path):
    ended = run_cli("quantize", source(), "-o", tmp_path / "w4", "--recipe", "rtn", "--format", format)
    assert ended.returncode == 0, ended.stderr
    for text in (ended.stdout, (tmp_path / "w4" / "README.md").read_text()):
        assert "transformers refuses it" in " ".join(text.split()) and "loads it too" not in text
    assert "refuses" not in (quantized() / "README.md").read_text()
    assert run_cli("eval", source(), tmp_path / "w4", "--samples", 1, "--seq-len", 16, "--no-cache").returncode == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("family", "dense_bits"), [("glm4_moe_mtp", 4), ("qwen3_5_moe", 4), ("llama4", 16)])
def test_the_config_claims_the_packed_matrices_and_no_others(format, family, dense_bits, tmp_path):
    model = make_source(tmp_path / "model", family)
    output = moequant.quantize(model, tmp_path / "w4", recipe="rtn", dense_bits=dense_bits, format=format).path
    config, tensors = json.loads((output / "config.json").read_text())["quantization_config"], read_tensors(output)
    packed = {name.rpartition(".")[0] for name in tensors if name.endswith(FORMATS[format].marker)}
    plain = {name.removesuffix(".weight") for name in tensors if name.endswith(".weight") and tensors[name].ndim == 2}
    linears = packed | {module for module in plain if "embed_tokens" not in module}
    assert {module for module in linears if FORMATS[format].declared(config, module)} == packed != linears


@pytest.mark.parametrize(
    ("format", "part", "message"),
    [("awq", "qzeros", "zero points"), ("gptq", "qzeros", "zero points"), ("gptq", "g_idx", "act-order")],
)
def test_what_another_tool_stores_and_we_would_misread_is_refused(format, part, message, quantized, tmp_path):
    folder = shutil.copytree(quantized("qwen3_moe", format=format, group_size=32), tmp_path / "w4")
    edit_tensors(folder, lambda tensors: tensors[f"{EXPERT}.{part}"].view(-1)[0].add_(1))
    with pytest.raises(MoequantError, match=f"{EXPERT}.*{message}"):
        moequant.load(folder, "cpu")


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("awq", {"version": "gemv"}, "GEMM layout only"),
        ("awq", {"modules_to_not_convert": ["experts"]}, "its config says None"),
        ("gptq", {"sym": False}, "symmetric"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "first layout only"),
        ("gptq", {"group_size": 64}, "its config says"),
        ("gptq", {"dynamic": {r"+:.*layers\.1\.": {"bits": 8}}}, "layers.1.* its config says"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors_is_refused(format, change, message, quantized, tmp_path):
    folder = shutil.copytree(quantized("qwen3_moe", format=format, group_size=32), tmp_path / "w4")
    edit_config(folder, lambda config: config["quantization_config"].update(change))
    with pytest.raises(MoequantError, match=message):
        moequant.load(folder, "cpu")


def plan_of(family, format, dense_bits, **changes):
    return make_plan(Architecture(tiny_config(family, **changes)), Recipe(dense_bits=dense_bits), format=format)


@both_formats
def test_experts_and_dense_matrices_share_one_group_size(format):
    default, export = (plan_of("glm4_moe", each, 4, intermediate_size=192) for each in ("compressed-tensors", format))
    kinds = {(part.is_experts, scheme.name) for part, scheme in default.schemes.items()}
    assert kinds == {(True, "int4-g128"), (False, "int4-g64")}
    assert export.schemes == dict.fromkeys(default.schemes, IntegerScheme(4, 64))


@pytest.mark.parametrize(
    ("family", "format", "dense_bits", "changes", "message"),
    [
        ("mixtral", "gguf", 16, {}, "must be compressed-tensors or awq or gptq"),
        ("mixtral", "awq", 8, {}, "one width"),
        ("llama4_text", "gptq", 4, {}, "would misread the attention of Llama-4"),
        ("phimoe", "gptq", 16, {}, "would route Phi-3.5-MoE wrongly"),
        ("deepseek_v3", "gptq", 4, {"qk_rope_head_dim": 16}, "kv_a_proj_with_mqa has 144"),
        ("minimax_m2", "awq", 16, {"num_local_experts": 4}, "use gptq or the default"),
    ],
)
def test_what_an_engine_would_reject_or_misread_is_refused_in_the_plan(family, format, dense_bits, changes, message):
    with pytest.raises(MoequantError, match=message):
        plan_of(family, format, dense_bits, **changes)
