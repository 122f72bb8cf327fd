"""The solvers against slow, obvious references."""

import pytest
import torch

from moequant.algorithms.gptq import gptq_round
from moequant.algorithms.ldl import factor
from moequant.algorithms.scale_search import absmax_scales, round_to_nearest, search_group_scales
from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.schemes.integer import IntegerScheme

SCHEME = IntegerScheme(4, 32, torch.bfloat16)


def covariance(experts, size):
    """Correlated channels of uneven size."""
    mixing = torch.eye(size) + 0.7 * torch.randn(experts, size, size) / size**0.5
    rows = torch.randn(experts, 4 * size, size) @ mixing * torch.randn(experts, 1, size).mul(0.5).exp()
    return rows.mT @ rows / rows.shape[1]


def by_energy(hessian):
    return hessian.diagonal(dim1=1, dim2=2).argsort(descending=True)


def loss(error, hessian):
    return ((error @ hessian) * error).sum()


def surgeon(weight, steps, hessian, order, scheme):
    """One matrix, one column at a time, inverting what is left of the Hessian afresh for each."""
    weight, codes, left = weight.double().clone(), torch.zeros_like(weight), order.tolist()
    while left:
        inverse = torch.linalg.inv(hessian.double()[left][:, left])
        column = left[0]
        codes[:, column] = (weight[:, column] / steps[:, column]).round().clamp(scheme.levels.low, scheme.levels.high)
        error = weight[:, column] - codes[:, column] * steps[:, column]
        weight[:, left] -= error[:, None] * inverse[0] / inverse[0, 0]
        left.pop(0)
    return codes


@pytest.mark.parametrize(("bits", "group_size", "columns"), [(4, 32, 96), (4, 64, 64), (4, 128, 128), (8, 32, 160)])
def test_gptq_equals_the_column_at_a_time_reference(bits, group_size, columns):
    torch.manual_seed(columns)
    scheme, weight, hessian = (
        IntegerScheme(bits, group_size, torch.bfloat16),
        torch.randn(3, 21, columns),
        covariance(3, columns),
    )
    order, params = by_energy(hessian), search_group_scales(weight, None, scheme, (1.0, 1.1))
    codes = gptq_round(weight, params, factor(hessian, order), scheme)
    steps = params["scales"].float().repeat_interleave(group_size, -1)
    expected = torch.stack([surgeon(*each, scheme) for each in zip(weight, steps, hessian, order, strict=True)])
    # A tie broken the other way in fp32 changes the rest of its row.
    assert (codes == expected).all(-1).float().mean() > 0.95
    nearest = round_to_nearest(weight, params, scheme)
    assert loss(codes * steps - weight, hessian) < 0.8 * loss(nearest * steps - weight, hessian)


def test_a_scaled_and_reordered_factor_is_that_of_the_scaled_and_reordered_inputs():
    torch.manual_seed(0)
    hessian, scales = covariance(2, 32), torch.rand(2, 32) + 0.5
    channels = torch.stack([torch.randperm(32), torch.randperm(32)])
    derived = factor(hessian, by_energy(hessian)).moved(channels).scaled(scales)
    changed = torch.stack([h[c][:, c] / s / s[:, None] for h, c, s in zip(hessian, channels, scales, strict=True)])
    direct = factor(changed, derived.order)
    assert torch.equal(channels.gather(1, derived.order), by_energy(hessian))
    torch.testing.assert_close(derived.feedback, direct.feedback, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(derived.importance, direct.importance, atol=1e-5, rtol=1e-3)


def test_a_singular_hessian_gets_extra_damping_and_its_neighbour_does_not():
    torch.manual_seed(0)
    rows = torch.randn(2, 200, 32)
    rows[0, :, 1:8] = rows[0, :, :1]
    rows[0, :, 9] *= 1e4
    hessian = rows.mT @ rows
    result = factor(hessian, by_energy(hessian))
    assert result.extra_damping[0] > 0
    assert result.extra_damping[1] == 0
    assert result.feedback.isfinite().all()
    assert (factor(torch.zeros(1, 32, 32), torch.arange(32)[None], 0.01).pivots == 1).all()


def test_the_scale_search_finds_the_best_of_its_candidates():
    torch.manual_seed(0)
    weight, importance, clip_ratios = torch.randn(2, 5, 64), torch.rand(2, 64), (0.95, 1.0, 1.1, 1.3)
    scales = search_group_scales(weight, importance, SCHEME, clip_ratios)["scales"]
    for expert, row, group in torch.cartesian_prod(torch.arange(2), torch.arange(5), torch.arange(2)).tolist():
        values, costs = (each[32 * group : 32 * group + 32] for each in (weight[expert, row], importance[expert]))
        candidates = [
            (values[values.abs().argmax()] / (-8 * clip_ratio)).bfloat16().float() for clip_ratio in clip_ratios
        ]
        errors = [(costs * (values - (values / s).round().clamp(-8, 7) * s) ** 2).sum() for s in candidates]
        assert scales[expert, row, group] == candidates[torch.stack(errors).argmin()]


def test_signed_scales_beat_the_textbook_rule():
    torch.manual_seed(0)
    weight = torch.randn(1, 64, 128)
    searched, textbook = (
        (SCHEME.dequantize(round_to_nearest(weight, params, SCHEME), params) - weight).square().sum()
        for params in (search_group_scales(weight, None, SCHEME, (1.0, 1.1)), absmax_scales(weight, SCHEME))
    )
    assert searched < 0.85 * textbook


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_scales_are_storable_whatever_the_weights(dtype):
    scheme = IntegerScheme(4, 32, dtype)
    weight = torch.ones(1, 4, 32) * torch.tensor([0, 1e-12, -1e6, 1.0])[:, None]
    params = search_group_scales(weight, None, scheme, (1.0, 1.1))
    assert params["scales"].dtype == dtype
    restored = scheme.dequantize(round_to_nearest(weight, params, scheme), params)
    assert restored.isfinite().all()
    assert (restored[0, 0] == 0).all()


@pytest.mark.parametrize("blocks", [1, 2])
def test_two_sided_rounding_lowers_the_two_sided_loss(blocks):
    torch.manual_seed(blocks)
    weight, hessian, fisher = torch.randn(2, 40 * blocks, 64), covariance(2, 64), covariance(blocks, 40)
    inputs = factor(hessian, by_energy(hessian))

    def round_rows(rows):
        scales = search_group_scales(rows, inputs.importance, SCHEME, (1.0, 1.1))
        return gptq_round(rows, scales, inputs, SCHEME), scales

    def two_sided_loss(rounded):
        error = SCHEME.dequantize(*rounded) - weight
        return (torch.block_diag(*fisher) @ error @ hessian * error).sum()

    both = TwoSidedRounding(fisher, 0.01).round(weight, SCHEME, round_rows)
    assert two_sided_loss(both) < 0.7 * two_sided_loss(round_rows(weight))
    unrelated = TwoSidedRounding(torch.eye(40).repeat(blocks, 1, 1), 0.01).round(weight, SCHEME, round_rows)
    assert (unrelated[0] == round_rows(weight)[0]).float().mean() > 0.99
