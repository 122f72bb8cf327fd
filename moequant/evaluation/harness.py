"""Our model class for lm-eval.

lm-eval looks for no plugins, so `python -m moequant.evaluation.harness` is its command line with this class registered.
"""

import warnings
from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

import moequant
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.evaluation.shared_prefix import score_continuations

# HFLM ignores these in silence once it is handed a model.
_LOADING_OPTIONS = {"dtype", "revision", "subfolder", "peft", "delta", "gguf_file", "parallelize", "tp_plan"}


@register_model("moequant")
class SharedPrefixLM(HFLM):
    """lm-eval's `hf` model, which tokenizes and generates as ever, with faster log-likelihoods."""

    def __init__(self, pretrained: Any, device: str | None = None, **options: Any) -> None:
        """`pretrained` is a transformers model, or the name of a checkpoint, whose weights then stay packed."""
        if ignored := sorted(_LOADING_OPTIONS & options.keys()):
            raise MoequantError(f"the moequant model loads a checkpoint as it is, and takes no {', '.join(ignored)}")
        if isinstance(pretrained, str):
            options.setdefault("tokenizer", str(Checkpoint(pretrained).folder))
            pretrained = moequant.load(pretrained, device=device)
        super().__init__(pretrained, backend="causal", **options)

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[Any, list[int], list[int]]],
        disable_tqdm: bool = False,
        override_bs: int | None = None,
    ) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        if any(len(context) + len(continuation) > self.max_length + 1 for context, continuation in pairs):
            warnings.warn(f"prompts over the model's {self.max_length} tokens lose their start", stacklevel=1)
        scores = score_continuations(self.model, pairs, self.max_length, self.softmax_dtype)
        answers = {}
        # A rolling log-likelihood comes in many small calls, each with `override_bs`.
        for number, answer in tqdm(scores, "Scoring", len(pairs), disable=disable_tqdm or bool(override_bs)):
            answers[number] = answer
            if (texts := requests[number][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return [answers[number] for number in range(len(pairs))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
