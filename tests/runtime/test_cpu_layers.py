from types import SimpleNamespace

import pytest
import torch
from torch import nn

import moequant
from moequant.runtime import cpu_generation, cpu_layers
from moequant.runtime.cpu_layers import WidenedLinear
from moequant.runtime.specialize import specialize


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (0, 1), (5, 1), (3, 7)])
def test_a_widened_linear_is_the_fp32_matmul_rounded_once(monkeypatch, dtype, bias, shape):
    monkeypatch.setattr(cpu_layers, "_TILE_WEIGHTS", 1)  # two whole tiles and a ragged one
    torch.manual_seed(0)
    module = nn.Linear(96, 600, bias, dtype=dtype).requires_grad_(False)
    hidden = torch.randn(shape[0], shape[1] + 2, 96).to(dtype)[:, 2:]  # a slice, as the head gets in `generate`
    expected = hidden.double() @ module.weight.double().T + (module.bias.double() if bias else 0)
    specialize(module, WidenedLinear)
    torch.testing.assert_close(module(hidden), expected.to(dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert module(hidden.float()).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("columns", "rows"), [(0, 32), (32, 0)])
def test_a_widened_linear_of_no_width_gives_zeros(columns, rows):
    module = nn.Linear(columns, rows, bias=False, dtype=torch.bfloat16)
    specialize(module, WidenedLinear)
    hidden = torch.ones(2, 9, columns, dtype=torch.bfloat16)
    assert torch.equal(module(hidden), hidden.new_zeros(2, 9, rows))


@pytest.mark.parametrize(("family", "is_plain"), [("mixtral", True), ("granitemoe", True), ("deepseek_v3", False)])
def test_mixtrals_rule_takes_the_short_route(quantized, family, is_plain):
    assert moequant.load(quantized(family), "cpu").model.layers[-1].mlp.gate.is_plain == is_plain


@pytest.mark.parametrize("has_instructions", [False, True])
def test_plain_matrices_are_widened_only_without_bf16_instructions(quantized, monkeypatch, has_instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    model = moequant.load(quantized(), "cpu")
    for module in (model.lm_head, model.model.layers[0].self_attn.q_proj):
        assert isinstance(module, WidenedLinear) != has_instructions


@pytest.mark.parametrize("has_operators", [False, True])
def test_the_head_is_blocked_only_while_torch_has_the_private_operators(quantized, monkeypatch, has_operators):
    """A CPU without bf16 instructions cannot run them, so plain torch plays their part."""
    operators = {
        "_reorder_linear_weight": lambda weight, _: weight.clone(),
        "_linear_pointwise": lambda hidden, weight, bias, *_: nn.functional.linear(hidden, weight, bias),
    }
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators if has_operators else {}))
    monkeypatch.setattr(cpu_generation, "_has_blocked_matmul", cpu_generation._has_blocked_matmul.__wrapped__)
    model, ids = moequant.load(quantized(), "cpu"), torch.arange(3, 9)[None]
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
    assert isinstance(model.lm_head, cpu_generation.BlockedHead) == has_operators
    assert generated[0, -1] == model(ids).logits[0, -1].argmax()
