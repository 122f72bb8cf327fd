"""Backend choice, the first-use check and the whole layer."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn.functional import silu

from moequant.kernels import dispatch
from moequant.kernels.reference import ReferenceExperts, ReferenceLinear
from moequant.kernels.routing import Routing, route
from scripts.gpu_checks.problems import Shape, random_inputs, random_layer, random_weight, worst_error

SHAPE = Shape(hidden=32, inner=32, experts=4, top_k=2)


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_verdicts", {})


def test_the_reference_is_the_formula():
    gate_up, down = random_layer(SHAPE, group_size=32)
    hidden, ids, weights = random_inputs(SHAPE, 5, dtype=torch.float32)
    gate, up = torch.einsum("tknh,th->tkn", gate_up.dequantize(torch.float32)[ids], hidden).chunk(2, -1)
    expected = torch.einsum("tkhi,tki,tk->th", down.dequantize(torch.float32)[ids], silu(gate) * up, weights)
    torch.testing.assert_close(ReferenceExperts(gate_up, down)(hidden, ids, weights), expected)


def test_a_cpu_gets_its_own_backend_and_never_imports_triton():
    program = """
import sys, torch
from moequant.kernels import dispatch
from scripts.gpu_checks.problems import Shape, random_layer
experts = dispatch.prepare_experts(*random_layer(Shape(128, 128, 4, 2)))
dispatch.moe_forward(torch.randn(3, 128).bfloat16(), torch.randn(3, 4), dispatch.Routing(2), experts)
print(experts.kernel == "reference", "triton" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.stdout == "False False\n", run.stderr


@pytest.mark.parametrize("gated", [False, True])
def test_the_whole_layer_with_a_shared_expert(gpu, gated):
    from moequant.kernels.gpu.modules import TritonExperts

    layer, routing = random_layer(SHAPE, group_size=32, device=gpu), Routing(2, "sigmoid", scale=2.5)
    shared = ReferenceLinear(random_weight(32, 32, group_size=32, device=gpu))
    hidden, logits = torch.randn(2, 2, 32, device=gpu).bfloat16(), torch.randn(2, 2, 4, device=gpu)
    bias, gate = torch.randn(4, device=gpu), torch.randn(2, 2, 1, device=gpu) if gated else None
    actual = dispatch.moe_forward(hidden, logits, routing, TritonExperts(*layer), bias, shared, gate)
    routed = ReferenceExperts(*layer)(hidden.view(4, 32).float(), *route(logits.view(4, 4), routing, bias))
    expected = routed.view(2, 2, 32) + shared(hidden.float()) * (gate.sigmoid() if gated else 1)
    assert worst_error(actual, expected) < 0.015
    assert list(dispatch._verdicts.values()) == [True]  # the routing kernel ran


def test_sound_kernels_are_chosen_silently_and_checked_once(gpu, monkeypatch):
    layer = random_layer(SHAPE, group_size=32, device=gpu)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert dispatch.prepare_experts(*layer).kernel == dispatch.prepare_linear(layer[1][0]).kernel == "triton"
        monkeypatch.setattr(dispatch, "_compare", lambda *results: pytest.fail("checked again"))
        assert dispatch.prepare_experts(*layer).kernel == dispatch.prepare_linear(layer[1][1]).kernel == "triton"


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_one_wrong_regime_is_enough_to_fall_back(gpu, monkeypatch, factor):
    from moequant.kernels.gpu import grouped

    sound_experts, sound_linear = grouped.experts, grouped.linear
    monkeypatch.setattr(grouped, "experts", lambda *arguments: factor * sound_experts(*arguments))
    monkeypatch.setattr(grouped, "linear", lambda *arguments: factor * sound_linear(*arguments))
    layer = random_layer(SHAPE, group_size=32, device=gpu)
    with pytest.warns(UserWarning, match="experts kernel .*disagrees"):
        assert dispatch.prepare_experts(*layer).kernel == "reference"
    with pytest.warns(UserWarning, match="linear kernel .*disagrees"):
        assert dispatch.prepare_linear(layer[1][0]).kernel == "reference"


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"group_size": 16}, "multiple of 32"), ({"group_size": 32, "dtype": torch.float}, "float32")],
)
def test_unsupported_weights_fall_back_with_the_reason(gpu, options, reason):
    with pytest.warns(UserWarning, match=reason):
        assert dispatch.prepare_experts(*random_layer(SHAPE, device=gpu, **options)).kernel == "reference"


def test_a_wrong_routing_kernel_falls_back(gpu, monkeypatch):
    from moequant.kernels.gpu import router

    monkeypatch.setattr(router, "route", lambda logits, *rule: route(-logits, *rule))
    logits = torch.randn(3, 8, device=gpu)
    with pytest.warns(UserWarning, match="routing kernel"):
        ids, _ = dispatch.select_experts(logits, Routing(2))
    assert torch.equal(ids, logits.topk(2).indices)


def test_torch_compile_makes_one_graph_for_both_regimes(gpu):
    from moequant.kernels.gpu.modules import TritonExperts, TritonLinear

    layer = random_layer(SHAPE, group_size=32, device=gpu)
    experts, shared, routing, graphs = TritonExperts(*layer), TritonLinear(layer[1][0]), Routing(2), []

    def forward(hidden, logits):
        return dispatch.moe_forward(hidden, logits, routing, experts, shared=shared)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("inductor" if gpu.type == "cuda" else "aot_eager")(graph, inputs)

    compiled = torch.compile(forward, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in ((3, "default"), (11, "fail_on_recompile")):
        inputs = torch.randn(tokens, 32, device=gpu).bfloat16(), torch.randn(tokens, 4, device=gpu)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), forward(*inputs))
    assert all(f"moequant.{name}" in graphs[-1] for name in ("route", "experts", "linear"))
