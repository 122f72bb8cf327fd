import pytest
import torch

from moequant.calibration.statistics import Observer
from moequant.models.streamed import StreamedModel
from moequant.pipeline.job import open_source
from tests.tiny import FAMILIES, random_ids


def observe(stored, index, weigh_tokens=False, **options):
    model = StreamedModel(stored, torch.device("cpu"))
    observer = Observer(stored.architecture, lambda *shape: torch.empty(shape), weigh_tokens, precise=True, **options)
    layer, hidden = model.layer(index), model.embed(random_ids(rows=30))
    before = hidden.clone()
    return layer, before, hidden, observer.observe(layer, hidden, [])


@pytest.mark.parametrize("family", [*FAMILIES, "flex_olmo"])  # the last is unlisted, and norms the experts' output
def test_observing_advances_the_stream_like_the_layer_itself(source, family):
    changes = {"num_experts": 4} if family == "flex_olmo" else {}
    stored = open_source(source(family, torch_dtype="float32", **changes))
    layer, before, after, statistics = observe(stored, 1)
    torch.testing.assert_close(after, layer(before), atol=1e-4, rtol=1e-4)
    assert statistics.experts.routed.counts.sum() == 30 * 48 * stored.architecture.top_k


def test_routing_and_peaks_need_no_hessians(source):
    stored = open_source(source("qwen3_moe", torch_dtype="float32"))
    full, light = (observe(stored, 0, neuron_hessians=wanted)[-1].experts for wanted in (True, False))
    assert light.neurons is None
    assert torch.equal(light.peaks, full.peaks)


def test_each_expert_sees_the_tokens_routed_to_it_and_no_others(source):
    layer, before, _, statistics = observe(open_source(source("qwen3_moe", torch_dtype="float32")), 0, True)
    experts, seen = layer.module.mlp.experts, []
    experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    layer(before)
    inputs, ids, gates = seen
    for expert in range(8):
        tokens, choices = (ids == expert).nonzero().T
        rows, weights = inputs[tokens], gates[tokens, choices] / gates[tokens, choices].sum()
        gate, up = (rows @ experts.gate_up_proj[expert].T).chunk(2, -1)
        neurons, one = torch.nn.functional.silu(gate) * up, slice(expert, expert + 1)
        close = {"atol": 1e-4, "rtol": 1e-3}
        torch.testing.assert_close(statistics.experts.input_hessians(one)[0], rows.T * weights @ rows, **close)
        torch.testing.assert_close(statistics.experts.neurons.mean(one)[0], neurons.T * weights @ neurons, **close)
