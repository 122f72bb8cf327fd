import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

import moequant
from moequant.evaluation.greedy import answer_greedily, is_plainly_greedy
from moequant.evaluation.harness import SharedPrefixLM
from tests.evaluation.test_shared_prefix import whole
from tests.runtime.retyping import retyped
from tests.tiny import random_ids

PROMPTS = [random_ids(1, length, seed=length)[0] for length in (9, 30, 1, 17, 22)]
LENGTHS = [3, 12, 1, 7, 3]  # the first, a middle and the last row end at once or early


def alone(model, prompt, most_tokens):
    ids = model.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), max_new_tokens=most_tokens)
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3", "qwen3_moe"])
def test_answers_equal_those_of_one_prompt_at_a_time(source, family, monkeypatch):
    monkeypatch.setattr("moequant.evaluation.greedy._ROOM", 4)
    model = whole(source(family, torch_dtype="float32"))
    assert is_plainly_greedy(model, {"do_sample": False, "temperature": 0.0})
    model.generation_config.eos_token_id = alone(model, PROMPTS[3], 5)[-1]
    answers = answer_greedily(model, PROMPTS, 10, lambda row, answer: len(answer) == LENGTHS[row])
    assert answers == [alone(model, prompt, min(most, 10)) for prompt, most in zip(PROMPTS, LENGTHS, strict=True)]
    assert len(answers[3]) <= 5


def test_packed_weights_answer_as_their_generate_does(quantized, tmp_path):
    # In fp32: in bf16 a near tie falls one way in a batch and another alone, and differently on each CPU.
    model = moequant.load(retyped(quantized("qwen3_moe"), tmp_path / "fp32", "float32"), "cpu")
    answers = answer_greedily(model, PROMPTS, 2, lambda *_: False)
    assert answers == [alone(model, prompt, 2) for prompt in PROMPTS]


def test_no_memory_is_set_aside_for_tokens_that_are_only_allowed(source):
    model = whole(source("mixtral", torch_dtype="float32"))
    assert answer_greedily(model, PROMPTS[:1], 1 << 50, lambda *_: True) == [alone(model, PROMPTS[0], 1)]


def test_neither_padding_nor_finished_rows_are_computed(source):
    model = whole(source("mixtral", torch_dtype="float32"))
    model.generation_config.eos_token_id = None
    computed = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    answer_greedily(model, PROMPTS, 20, lambda row, answer: len(answer) == LENGTHS[row])
    assert sum(computed) == sum(map(len, PROMPTS)) + sum(LENGTHS) - len(PROMPTS)


@pytest.mark.parametrize(
    ("family", "changes", "stored", "asked"),
    [
        ("mixtral", {}, {}, {}),
        ("mixtral", {}, {"repetition_penalty": 5.0}, {}),
        ("mixtral", {}, {"do_sample": True, "top_p": 0.9}, {}),
        ("mixtral", {}, {}, {"num_beams": 2}),
        ("mixtral", {"sliding_window": 8}, {}, {}),
        ("qwen3_next", {}, {}, {}),
    ],
)
def test_texts_equal_lm_evals(source, family, changes, stored, asked):
    folder = source(family, torch_dtype="float32", **changes)
    model, tokenizer = whole(folder), AutoTokenizer.from_pretrained(folder)
    model.generation_config.update(**stored)

    def answer(kind, until):
        settings = {"until": until, "max_gen_toks": 12, "do_sample": False, **asked}
        prompts = ["Why?", "How many legs have three spiders and a cat?", "Name a prime number."]
        requests = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in prompts]
        return kind(model, tokenizer=tokenizer, batch_size=3).generate_until(requests, disable_tqdm=True)

    unstopped = answer(HFLM, [])
    stop = [next(character for character in unstopped[1][2:] if character.isascii())]
    assert answer(SharedPrefixLM, stop) == answer(HFLM, stop) != unstopped
