"""A family is one entry in a table, and an activation one more definition. Those here exist nowhere else."""

import shutil
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, relu, silu
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral import modeling_mixtral

import moequant
from moequant.kernels import dispatch
from moequant.kernels.activation import Activation
from moequant.models.families import FAMILIES, VALUES, Family
from moequant.models.streamed import StreamedModel
from moequant.models.wiring import Site
from moequant.pipeline.job import open_source
from moequant.runtime.loader import kernels_used
from tests.reference import stock_logits
from tests.tiny import edit_tensors, random_ids, read_tensors

GEGLU = Activation("GeGLU", lambda gate, up: gelu(gate) * up, gated=True, fold_power=1)
RELU2 = Activation("ReLU²", lambda up: relu(up).square(), gated=False, fold_power=0.5)
CLAMPED = Activation("clamped SwiGLU", lambda gate, up: silu(gate) * up.clamp(-0.5, 0.5), gated=True, fold_power=None)
OPTIONS = {"samples": 8, "seq_len": 64, "expert_bits": 8}  # so fine that a wrong fold stands out


def experts_class(activation):
    """What transformers would have for such a model."""

    @use_experts_implementation(has_gate=activation.gated)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, width, hidden = config.num_local_experts, config.intermediate_size, config.hidden_size
            self.first, rows = ("gate_up_proj", 2 * width) if activation.gated else ("up_proj", width)
            setattr(self, self.first, torch.nn.Parameter(torch.empty(self.num_experts, rows, hidden)))
            self.down_proj = torch.nn.Parameter(torch.empty(self.num_experts, hidden, width))
            self.act_fn = activation.function

        def _apply_gate(self, gate_up):
            return activation.function(*gate_up.chunk(2, -1))

        def forward(self, hidden, ids, weights):
            projected = torch.einsum("tkih,th->tki", getattr(self, self.first)[ids], hidden)
            neurons = self._apply_gate(projected) if activation.gated else self.act_fn(projected)
            return torch.einsum("tkhi,tki,tk->th", self.down_proj[ids], neurons, weights.to(hidden.dtype))

    return Experts


@pytest.fixture
def mixtral_with(source, tmp_path, monkeypatch):
    """mixtral_with(activation) is the folder of a Mixtral whose experts compute that."""

    def make(activation):
        def edit(tensors):
            for name in list(tensors):
                if ".w1." in name and not activation.gated:
                    del tensors[name]
                elif ".w2." in name:  # uneven neurons, so that they are sorted and scaled
                    tensors[name] *= torch.randn(128, generator=torch.Generator().manual_seed(0)).exp()

        folder = shutil.copytree(source(torch_dtype="float32"), tmp_path / "source")
        edit_tensors(folder, edit)
        projections = ("w1", "w3", "w2") if activation.gated else ("w3", "w2")
        family = replace(FAMILIES["mixtral"], activation=activation, projections=projections)
        monkeypatch.setitem(FAMILIES, "mixtral", family)
        monkeypatch.setattr(modeling_mixtral, "MixtralExperts", experts_class(activation))
        return folder

    return make


@torch.no_grad()
def error(model, expected):
    """Of the median token, since a few choose other experts."""
    return ((model(random_ids()).logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@torch.no_grad()
def own_logits(folder):
    """By the experts class above, which takes no part in quantizing or in packed inference."""
    return StreamedModel(open_source(folder), torch.device("cpu")).whole()(random_ids()).logits


@pytest.mark.parametrize("activation", [GEGLU, RELU2, CLAMPED], ids=lambda activation: activation.name)
def test_a_new_activation_is_calibrated_solved_and_run(mixtral_with, tmp_path, monkeypatch, activation):
    folder = mixtral_with(activation)
    result = moequant.quantize(folder, tmp_path / "out", recipe="max-quality", **OPTIONS)
    exponents = result.manifest["layers"][0]["experts"].get("awq_exponents", [])
    assert any(map(any, exponents)) == bool(activation.fold_power), "neurons are scaled just where they can be"

    expected, fast = own_logits(folder), moequant.load(result.path, "cpu")
    assert kernels_used(fast) == ["cpu"]
    assert error(fast, expected) < 0.02

    pytest.importorskip("triton")
    backend = dispatch._backend  # ask for a GPU's, which must decline
    monkeypatch.setattr(dispatch, "_backend", lambda _, kind: backend(torch.device("cuda"), kind))
    monkeypatch.setattr(dispatch, "_verdicts", {})
    with pytest.warns(UserWarning, match=f"SwiGLU built in, not {activation.name}"):
        slow = moequant.load(result.path, "cpu")
    assert kernels_used(slow) == ["reference"]
    assert error(slow, expected) < 0.02


def test_a_wrong_fold_power_is_caught(mixtral_with, tmp_path):
    with pytest.raises(moequant.MoequantError, match="is broken"):
        moequant.quantize(mixtral_with(replace(RELU2, fold_power=1)), tmp_path / "out", **OPTIONS)


def test_a_family_with_other_wiring(source, tmp_path, monkeypatch):
    """FlexOlmo has its norms after attention and the experts, so only its values can take a scale."""
    sites = (
        Site(None, tuple(f"self_attn.{name}_proj" for name in "qkv"), feeds="attention"),
        Site(VALUES, ("self_attn.o_proj",)),
        Site(None, (), ("{router}",), feeds="mlp"),
    )
    folder, options = source("flex_olmo", torch_dtype="float32", num_experts=4), OPTIONS | {"dense_bits": 8}
    with pytest.raises(moequant.MoequantError, match="only the experts"):
        moequant.quantize(folder, tmp_path / "refused", **options)

    monkeypatch.setitem(FAMILIES, "flex_olmo", Family("FlexOlmo", sites=sites, adds_to_residual=False))
    result = moequant.quantize(folder, tmp_path / "out", **options)
    assert list(result.manifest["layers"][0]["awq_exponents"]) == [VALUES]
    assert "model.layers.1.self_attn.q_proj.weight_packed" in read_tensors(result.path)
    assert error(moequant.load(result.path, "cpu"), stock_logits(folder, random_ids())) < 0.05
