"""The regression, the knapsack and the choice of experts, each beside a slow, obvious version."""

import itertools
import random

import pytest
import torch

from moequant.algorithms.allocation import allocate
from moequant.algorithms.pruning import expert_scores, survivors
from moequant.algorithms.ridge import ridge_change


@pytest.mark.parametrize("seed", range(30))
def test_the_allocation_is_the_best_of_all_that_fit(seed):
    draw = random.Random(seed)
    options = [[(draw.randrange(1, 900), draw.random()) for _ in range(draw.randint(1, 4))] for _ in range(6)]
    least = sum(min(part)[0] for part in options)
    budget = least + draw.choice([0, draw.randrange(2000), 10**12])

    def totals(picks):
        return [
            sum(each) for each in zip(*(part[pick] for part, pick in zip(options, picks, strict=True)), strict=True)
        ]

    every = (totals(picks) for picks in itertools.product(*(range(len(part)) for part in options)))
    size, loss = totals(allocate(options, budget))
    assert size <= budget
    assert loss == pytest.approx(min(loss for size, loss in every if size <= budget))


def test_a_large_allocation_is_never_over_and_wastes_little():
    draw = random.Random(0)
    sizes = [draw.randrange(10**8, 10**9) for _ in range(200)]
    budget = sum(sizes) // 2 + 1
    picks = allocate([[(0, float(size)), (size, 0.0)] for size in sizes], budget)
    assert 0.999 * budget < sum(size for size, pick in zip(sizes, picks, strict=True) if pick) <= budget


def moments(inputs, errors):
    return inputs.T @ inputs / len(inputs), errors.T @ inputs / len(inputs), len(inputs)


def test_a_refit_finds_a_gain_from_few_tokens_and_a_whole_matrix_from_many():
    torch.manual_seed(0)
    weight, other, inputs = torch.randn(24, 16), 0.2 * torch.randn(24, 16), torch.randn(100_000, 16)
    few = inputs[:600]
    change = ridge_change(weight, *moments(few, 0.2 * few @ weight.T), shrinkage=1000)
    assert (change - 0.2 * weight).norm() < 0.12 * (0.2 * weight).norm()
    change = ridge_change(weight, *moments(inputs, inputs @ other.T), shrinkage=80)
    assert (change - other).norm() < 0.12 * other.norm()


def test_a_refit_hardly_follows_noise_and_survives_zeros():
    torch.manual_seed(0)
    weight, inputs, noise = torch.randn(24, 16), torch.randn(40, 16), torch.randn(40, 24)
    unguarded = torch.linalg.lstsq(inputs, noise).solution
    assert ridge_change(weight, *moments(inputs, noise), shrinkage=80).norm() < 0.05 * unguarded.norm()
    assert not ridge_change(weight * 0, *moments(inputs * 0, noise), shrinkage=80).any()


def test_scores_follow_their_definitions():
    torch.manual_seed(0)
    ids, outputs, stream = torch.rand(50, 5).argsort(1)[:, :2], torch.rand(50, 2), torch.rand(50) + 1
    reap, energy = (expert_scores(ids, outputs, stream, 6, score).tolist() for score in ("reap", "energy"))
    for expert in range(5):
        slots = [(outputs[t, k].item(), stream[t].item()) for t in range(50) for k in range(2) if ids[t, k] == expert]
        assert reap[expert] == pytest.approx(sum(norm for norm, _ in slots) / len(slots))
        assert energy[expert] == pytest.approx(sum((norm / size) ** 2 for norm, size in slots))
    assert reap[5] == energy[5] == 0


def test_survivors_are_the_best_of_each_group_and_the_protected():
    scores = torch.tensor([1.0, 2, 3, 4, 8, 7, 6, 5])
    assert survivors(scores, 4, 1, []) == [4, 5, 6, 7]
    assert survivors(scores, 4, 2, []) == [2, 3, 4, 5]
    assert survivors(scores, 4, 2, [0]) == [0, 3, 4, 5]
