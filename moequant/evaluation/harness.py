"""Our model class for lm-eval.

lm-eval looks for no plugins, so `python -m moequant.evaluation.harness` is its command line with this class registered.
"""

import warnings
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import moequant
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.evaluation.greedy import answer_greedily, is_plainly_greedy
from moequant.evaluation.shared_prefix import score_continuations

# HFLM ignores these in silence once it is handed a model.
_LOADING_OPTIONS = {"dtype", "revision", "subfolder", "peft", "delta", "gguf_file", "parallelize", "tp_plan"}


@register_model("moequant")
class SharedPrefixLM(HFLM):
    """lm-eval's `hf` model, which tokenizes as ever, with faster log-likelihoods and greedy answers."""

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

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], attention_mask: Tensor, **options: Any
    ) -> Any:
        """context [rows, length], padded on the left, with the answers appended."""
        if self.mixed_precision_dtype or not is_plainly_greedy(self.model, options):
            return super()._model_generate(context, max_length, stop, attention_mask=attention_mask, **options)
        stops = [stop_sequences_criteria(self.tokenizer, stop, 0, 1) for _ in context]
        answers = answer_greedily(
            self.model,
            [ids[mask.bool()] for ids, mask in zip(context, attention_mask, strict=True)],
            max_length - context.shape[1],
            lambda row, answer: bool(stops[row](torch.tensor([answer]), None)),
        )
        padded = pad_sequence([context.new_tensor(each) for each in answers], True, self.tokenizer.pad_token_id)
        return torch.cat([context, padded], 1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
