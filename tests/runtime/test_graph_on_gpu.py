"""What only a GPU can show: CUDA's own recording, and packed weights inside a graph."""

import threading

import pytest
import torch

import moequant
from moequant.runtime.graph.capture import Recorder
from moequant.runtime.loader import kernels_used
from tests.runtime.graphs import watch_graphs
from tests.tiny import random_ids

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:The fast .* kernel cannot be used"),
]
DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {"dense_bits": 4}), ("granitemoe", {}), ("deepseek_v3", {"dense_bits": 4}), ("qwen3_next", {})],
)
def test_packed_weights_give_the_logits_of_a_plain_forward_pass(quantized, monkeypatch, family, options, rows):
    replays = watch_graphs(monkeypatch, DEVICE)
    model, ids = moequant.load(quantized(family, device="cpu", **options), DEVICE), random_ids(rows, 240).to(DEVICE)
    mask = (torch.arange(240) >= 50 * torch.arange(rows)[:, None]).long().to(DEVICE)
    settings = {"max_new_tokens": 24, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    answer, again = (model.generate(ids, attention_mask=mask, **settings) for _ in range(2))
    assert kernels_used(model) == ["triton"] and sum(replays) >= 2 * 23
    assert torch.equal(torch.stack(answer.logits), torch.stack(again.logits))

    mask = torch.nn.functional.pad(mask, (0, 23), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(answer.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits[:, -24:].float()
    errors = (torch.stack(answer.logits, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.75) < 0.02  # of bf16; a router's near tie can take a token further


def test_another_thread_can_sample_during_a_recording():
    x, drawn = torch.ones(3, device=DEVICE), []

    def run():
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(3, device=DEVICE)))
        thread.start()
        thread.join()
        return x + 1

    torch.manual_seed(0)
    replay = Recorder(DEVICE).record(run)
    x.fill_(5)
    assert replay is not run and replay().tolist() == [6, 6, 6]
    drawn.append(torch.rand(3, device=DEVICE))
    torch.manual_seed(0)
    assert torch.equal(torch.stack(drawn), torch.stack([torch.rand(3, device=DEVICE) for _ in range(3)]))


def test_a_step_that_waits_for_the_host_runs_without_a_graph_and_harms_nothing():
    x, recorder = torch.ones(3, device=DEVICE), Recorder(DEVICE)
    with pytest.warns(UserWarning, match="cannot be a CUDA graph"):
        waiting = recorder.record(lambda: x + x.sum().item())
    plain = recorder.record(lambda: x + 1)
    x.fill_(2)
    assert waiting().tolist() == [8, 8, 8] and plain().tolist() == [3, 3, 3]
    assert torch.rand(3, device=DEVICE).max() < 1
    torch.cuda.empty_cache()
