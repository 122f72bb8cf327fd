"""Before a decoder serves a request, it must repeat the model's own forward pass on a few tokens.

Each fused module has had a strict trial of its own. This one is of the whole: the cache, the masks and the recording.
"""

from typing import Any

import torch

from moequant.runtime.graph.decoder import Decoder
from moequant.runtime.graph.fusing import fused_twin, twin
from moequant.system.first_use import passes_once

_PROMPT_TOKENS, _LATER_TOKENS = 3, 5
# The relative error of the median token's logits. It is wide because a near tie in a router can go either way.
_TOLERANCE = 0.2


def tried_decoder(model: Any) -> Decoder | None:
    """None if a graph cannot repeat this kind of model, and also, with a warning, if it should and does not."""
    passed: list[Decoder] = []

    def check() -> None:
        decoder = Decoder(fused_twin(model) if model.fuses_layers else twin(model))
        if decoder.can_record():
            _compare(decoder, model)
            passed.append(decoder)

    passes_once({}, "CUDA graph", None, check)
    return passed[0] if passed else None


def _compare(decoder: Decoder, model: Any) -> None:
    length, generator = _PROMPT_TOKENS + _LATER_TOKENS, torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, length), generator=generator, device="cpu").to(model.device)
    positions = torch.arange(length, device=model.device)[None]
    expected = model(input_ids=ids, use_cache=False, return_dict=True).logits[0, _PROMPT_TOKENS:].float()
    decoder.prefill(ids[:, :_PROMPT_TOKENS], positions[:, :_PROMPT_TOKENS], None)
    steps = [decoder.decode(ids[:, [at]], positions[:, [at]])[0].clone() for at in range(_PROMPT_TOKENS, length)]
    decoder.reset()
    errors = (torch.cat(steps) - expected).std(1) / expected.std(1)  # a softmax ignores the mean
    if not errors.median() <= _TOLERANCE:
        raise ArithmeticError("it disagrees with the model's own forward pass")
