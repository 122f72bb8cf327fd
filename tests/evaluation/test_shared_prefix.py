import pytest
import torch

from moequant.checkpoint.reader import Checkpoint
from moequant.evaluation.shared_prefix import score_continuations
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from tests.tiny import random_ids

LONGROPE = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}


def whole(folder):
    return StreamedModel(StoredModel(Checkpoint(folder)), torch.device("cpu")).whole()


def few_shot_pairs(subjects, questions, prefix_length, continuations):
    pairs = []
    for subject in range(subjects):
        prefix = random_ids(1, prefix_length, seed=subject)[0].tolist()
        for number in range(questions):
            question = random_ids(1, 5 + 3 * number, seed=100 + number)[0].tolist()
            pairs += [(prefix + question, continuation) for continuation in continuations]
    return pairs


def score(model, pairs, max_length):
    return [answer for _, answer in sorted(score_continuations(model, pairs, max_length))]


def one_by_one(model, context, continuation, max_length):
    ids = torch.tensor([(context + continuation)[-max_length - 1 :]])
    log_probabilities = model(ids[:, :-1]).logits[0, -len(continuation) :].log_softmax(-1)
    total = sum(log_probabilities[position, token].item() for position, token in enumerate(continuation))
    return pytest.approx(total, abs=2e-4), log_probabilities.argmax(-1).tolist() == continuation


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"sliding_window": 32}),
        ("granitemoe", {}),
        ("deepseek_v3", {}),
        ("qwen3_next", {}),
        ("llama4_text", {"attention_chunk_size": 32}),
    ],
)
def test_scores_equal_those_of_one_pass_each(source, family, changes):
    model = whole(source(family, torch_dtype="float32", **changes))
    pairs = few_shot_pairs(2, 3, 70, [[7], [8], [7, 9, 11]])
    context = pairs[0][0]
    greedy = [model(torch.tensor([context])).logits[0, -1].argmax().item()]
    too_long = random_ids(1, 120, seed=9)[0].tolist()
    pairs += [(context, greedy), pairs[0], (context[:70], [3]), ([5], [6]), (too_long, [4, 5])]
    scores = score(model, pairs, max_length=100)
    assert scores == [one_by_one(model, *pair, 100) for pair in pairs]
    assert scores[-5][1]


def test_rows_on_both_sides_of_a_longrope_switch(source):
    model = whole(source("qwen3_moe", torch_dtype="float32"))
    model.config.rope_parameters |= LONGROPE | {"rope_type": "longrope", "original_max_position_embeddings": 78}
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    pairs = few_shot_pairs(1, 4, 70, [[7], [8]])  # rows of 75 to 84 tokens
    assert score(model, pairs, max_length=100) == [one_by_one(model, *pair, 100) for pair in pairs]


def test_each_subjects_examples_are_computed_once(source):
    model = whole(source("granitemoe", torch_dtype="float32"))
    computed, scored = [], []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    model.lm_head.register_forward_hook(lambda _, __, logits: scored.append(logits.shape[1]))
    pairs = few_shot_pairs(3, 10, 200, [[7], [8], [9], [10]])
    score(model, pairs, max_length=512)
    questions = sum(len(context) - 200 for context, _ in pairs[::4])
    assert 3 * 200 + questions <= sum(computed) <= 3 * 200 + 1.5 * questions  # the rest is padding
    assert sum(scored) == 3 + 3 * 10  # one position for each prefix and each question
