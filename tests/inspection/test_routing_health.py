import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import moequant
from moequant.inspection.findings import routing_findings
from moequant.inspection.placement import balanced, imbalance, in_order
from moequant.inspection.routing import load_figures
from tests.tiny import edit_tensors, make_tiny, random_ids

IDS = random_ids(4, 48)


@pytest.fixture
def route(tmp_path):
    data = tmp_path / "ids.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()))
    return lambda model, **options: moequant.inspect(model, data=data, seq_len=IDS.shape[1], **options)


def test_figures_are_those_of_the_whole_model(source, route):
    folder = source("qwen3_moe", torch_dtype="float32")
    with torch.no_grad():
        by_layer = AutoModelForCausalLM.from_pretrained(folder)(IDS, output_router_logits=True).router_logits
    layers = route(folder, ep=2)["routing"]["layers"]
    for logits, layer in zip(by_layer, layers, strict=True):
        counts = logits.topk(2).indices.flatten().bincount(minlength=8)
        assert layer["tokens"] == counts.tolist()
        assert layer["balance_loss"] == pytest.approx(load_balancing_loss_func((logits,), 8, 2).item() / 2, rel=1e-4)
        assert layer["z_loss"] == pytest.approx(logits.exp().sum(1).log().square().mean().item(), rel=1e-4)
        entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
        assert layer["token_entropy"] == pytest.approx(entropy, rel=1e-4)
        assert layer["imbalance"] == pytest.approx(2 * counts.view(2, 4).sum(1).max().item() / counts.sum().item())


def test_a_sigmoid_router_is_scored_by_its_sigmoids(source, route):
    folder = source("deepseek_v3", torch_dtype="float32")
    model, seen = AutoModelForCausalLM.from_pretrained(folder), []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, output: seen.extend(output))
    with torch.no_grad():
        model(IDS)
    logits, _, chosen = seen
    shares = chosen.flatten().bincount(minlength=8) / chosen.numel()
    probabilities = (logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)).mean(0)
    (layer,) = route(folder)["routing"]["layers"]
    assert layer["index"] == 1
    assert layer["balance_loss"] == pytest.approx(8 * (shares * probabilities).sum().item(), rel=1e-4)


@pytest.mark.parametrize(("family", "top_k"), [("llama4_text", 1), ("granitemoe", 2), ("qwen3_next", 2)])
def test_every_token_is_routed_in_a_source_and_in_its_copy(source, quantized, route, family, top_k):
    for folder in (source(family), quantized(family)):
        assert [sum(layer["tokens"]) for layer in route(folder)["routing"]["layers"]] == 2 * [IDS.numel() * top_k]


def test_load_figures_of_a_small_case():
    assert load_figures(torch.tensor([8, 4, 4, 0]), 1.25) == {
        "tokens": [8, 4, 4, 0],
        "load_variance": 0.5,
        "hottest": 0,
        "hottest_to_mean": 2,
        "entropy": pytest.approx(1.5 / math.log2(4)),
        "dead": [3],
        "overflow": 3 / 16,
    }


def test_planted_faults_are_found_and_explained(tmp_path, route):
    def plant(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][:] = torch.tensor([9, 0, 0, 0, 0, 0, 0, -9])
        tensors["model.layers.1.mlp.experts.3.up_proj.weight"] *= 1000

    folder = make_tiny(tmp_path / "model", "deepseek_v3", n_group=1)
    edit_tensors(folder, plant)
    findings = {finding["kind"]: finding for finding in route(folder)["findings"]}
    assert findings.keys() == {"dead", "super", "hot", "overflow", "imbalance"}
    assert findings["dead"]["text"].endswith(": layer 1 expert 7.")
    assert findings["super"]["text"].endswith(": layer 1 expert 3.")
    assert "Expert 0 of layer 1 gets 100% of the tokens" in findings["hot"]["text"]
    assert "a factor of 4 keeps" in findings["overflow"]["advice"]


def test_even_routing_gives_no_finding_unless_tokens_are_few():
    def kinds(each):
        layer = {"index": 0, "super": [], "imbalance": 1.0} | load_figures(torch.full((8,), each), 1.25)
        return [f["kind"] for f in routing_findings({"tokens": 4 * each, "gpus": 2, "layers": [layer]}, top_k=2)]

    assert (kinds(100), kinds(3)) == ([], ["few_tokens"])


def test_a_placement_evens_the_load_and_keeps_each_gpus_share_of_experts():
    tokens = [9, 8, 7, 1, 2, 3, 0]
    assert in_order(7, 3) == [[0, 1, 2], [3, 4], [5, 6]]
    placement = balanced(tokens, 3)
    assert [len(experts) for experts in placement] == [3, 2, 2]
    assert sorted(expert for experts in placement for expert in experts) == list(range(7))
    assert (imbalance(tokens, in_order(7, 3)), imbalance(tokens, placement)) == (2.4, 1)


def test_a_quantized_checkpoint_shows_its_recipe_and_errors(quantized, run_cli, tmp_path):
    folder = shutil.copytree(quantized(recipe="per-expert-gptq"), tmp_path / "copy")
    manifest = json.loads((folder / "moequant.json").read_text())
    experts = manifest["layers"][1]["experts"]
    experts["error"]["gate_up"][2], experts["error"]["down"][2], experts["starved"] = 0.9, 0.7, [3]
    (folder / "moequant.json").write_text(json.dumps(manifest))
    printed = run_cli("inspect", folder).stdout
    assert "per-expert-gptq, on 1,024 tokens of bundled" in printed
    assert "0.800, in layer 1 expert 2" in printed
    assert "median error (1): layer 1 expert 2." in printed and "tokens (1): layer 1 expert 3." in printed

    del experts["error"]
    (folder / "moequant.json").write_text(json.dumps(manifest))
    with pytest.raises(moequant.MoequantError, match="is damaged"):
        moequant.inspect(folder)
