"""The routing rule against hand-worked cases and transformers, and its GPU kernel against the rule."""

import pytest
import torch

from moequant.errors import MoequantError
from moequant.kernels.routing import Routing, route


@pytest.fixture(params=["torch", "triton"])
def any_route(request):
    """`route` and its kernel in turn, both from and to CPU tensors."""
    if request.param == "torch":
        return route
    device = request.getfixturevalue("gpu")
    from moequant.kernels.gpu import router

    def run(logits, routing, bias=None):
        return [x.cpu() for x in router.route(logits.to(device), routing, None if bias is None else bias.to(device))]

    return run


def test_softmax_weights_with_and_without_renormalizing(any_route):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    ids, weights = any_route(logits, Routing(2, renormalize=False, scale=2.0))
    assert ids.tolist() == [[1, 3]]
    torch.testing.assert_close(weights, torch.tensor([[0.8, 0.6]]))
    torch.testing.assert_close(any_route(logits, Routing(2))[1], torch.tensor([[4 / 7, 3 / 7]]))


def test_the_bias_changes_the_choice_and_not_the_weights(any_route):
    logits, bias = torch.tensor([[0.9, 0.2, 0.5]]).logit(), torch.tensor([-2.0, -1.0, -1.5])
    ids, weights = any_route(logits, Routing(2, "sigmoid", renormalize=False), bias)
    assert ids.tolist() == [[1, 2]]
    torch.testing.assert_close(weights, torch.tensor([[0.2, 0.5]]))


@pytest.mark.parametrize(("group_score", "expected"), [("max", [0, 2]), ("top2", [4, 3])])
def test_the_two_ways_to_rank_groups(any_route, group_score, expected):
    logits = torch.tensor([[0.9, 0.1, 0.2, 0.6, 0.7, 0.1]]).logit()
    routing = Routing(2, "sigmoid", groups=2, groups_kept=1, group_score=group_score)
    assert any_route(logits, routing)[0].tolist() == [expected]


def test_ties_go_to_the_lowest_expert_and_the_lowest_group(any_route):
    logits = torch.zeros(1, 40)
    logits[0, 33] = 1
    assert any_route(logits, Routing(4))[0].tolist() == [[33, 0, 1, 2]]
    assert any_route(logits, Routing(6, groups=10, groups_kept=2))[0].tolist() == [[33, 0, 1, 2, 3, 32]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, in emulation
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("routing", [Routing(3), Routing(3, "sigmoid", groups=3, groups_kept=2)])
def test_broken_logits_still_name_distinct_real_experts(any_route, routing, value):
    chosen = set(any_route(torch.full((1, 6), value), routing)[0][0].tolist())
    assert len(chosen) == 3
    assert chosen <= set(range(6))


def test_no_tokens(any_route):
    assert [x.shape for x in any_route(torch.zeros(0, 8), Routing(2))] == [(0, 2), (0, 2)]


@pytest.mark.parametrize(
    "routing",
    [
        Routing(9),
        Routing(0),
        Routing(2, "tanh"),
        Routing(2, groups=3),
        Routing(2, groups=2, groups_kept=3),
        Routing(3, groups=4),
        Routing(1, groups=8),
        Routing(1, groups=2, group_score="mean"),
    ],
)
def test_impossible_rules_are_refused(any_route, routing):
    with pytest.raises(MoequantError):
        any_route(torch.zeros(1, 8), routing)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deepseek_v3_as_transformers_routes_it(any_route, dtype):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3TopkRouter

    torch.manual_seed(0)
    theirs = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=256)).requires_grad_(False)
    theirs.weight.copy_(torch.eye(256))
    bias, logits = theirs.e_score_correction_bias.normal_(std=0.1), torch.randn(6, 256).to(dtype)
    _, their_weights, their_ids = theirs(logits)
    ids, weights = any_route(logits, Routing(8, "sigmoid", groups=8, groups_kept=4, scale=2.5), bias)
    assert weights.dtype == torch.float32
    spread = torch.zeros(6, 256)
    torch.testing.assert_close(spread.scatter(1, ids, weights), spread.scatter(1, their_ids, their_weights))
