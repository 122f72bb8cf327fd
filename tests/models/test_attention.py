import pytest
import torch
from transformers import AutoModelForCausalLM

from moequant.kernels import cpu_attention
from moequant.models.attention import use_cpu_attention
from tests.tiny import random_ids


@pytest.mark.parametrize("bf16_prefill", [False, True])
@torch.no_grad()
def test_cpu_attention_gives_the_logits_of_transformers_own(source, monkeypatch, bf16_prefill):
    def logits():
        prompt = model(ids[:, :-1], use_cache=True)
        cache = next(each for each in prompt.values() if not isinstance(each, torch.Tensor))
        return model(ids[:, -1:], None, None, cache).logits

    prefills, prefill = [], cpu_attention.causal_attention
    monkeypatch.setattr(cpu_attention, "suits", lambda query: query.shape[2] > 1)  # on any CPU, in any dtype
    monkeypatch.setattr(cpu_attention, "causal_attention", lambda *given: prefills.append(1) or prefill(*given))
    model, ids = AutoModelForCausalLM.from_pretrained(source(), dtype=torch.float32), random_ids()
    expected = logits()
    use_cpu_attention(model, bf16_prefill)
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=1e-4)
    assert len(prefills) == 2 * bf16_prefill  # one for each layer
