import pytest
import torch

from moequant.algorithms.awq import relative_rows, search_channel_scales
from moequant.algorithms.hessian import HessianAccumulator
from moequant.algorithms.rotation import Rotation
from moequant.algorithms.scale_search import fake_quantize
from moequant.schemes.integer import IntegerScheme

EXPONENTS = [(0, 0), (0.25, 0), (0.5, 0), (1, 0)]


@pytest.mark.parametrize(
    ("dtype", "precise", "tolerance"),
    [(torch.float32, False, 1e-6), (torch.bfloat16, True, 2e-5), (torch.bfloat16, False, 4e-3)],
)
def test_gram_is_the_weighted_mean_of_outer_matmuls(dtype, precise, tolerance):
    torch.manual_seed(0)
    rows, weights = torch.randn(300, 600).to(dtype), 4.0 ** torch.randint(-1, 2, (300,))  # exact square roots
    accumulator = HessianAccumulator(2, 600, torch.device("cpu"), precise)
    accumulator.add(1, rows[:100], weights[:100])
    accumulator.add(1, rows[100:], weights[100:])
    expected = (rows.double().T * weights) @ rows.double() / weights.sum()
    assert (accumulator.mean()[1] - expected).norm() < tolerance * expected.norm()
    assert not accumulator.mean()[0].any()


def test_awq_scales_each_expert_on_its_own_and_leaves_an_even_one_alone():
    torch.manual_seed(0)
    weight, energy = torch.randn(3, 128, 128), torch.ones(3, 128)
    energy[0, 5], energy[1, 77] = 1e3, 1e3
    scales, chosen = search_channel_scales(relative_rows(weight), energy, 64, EXPONENTS)
    assert scales[:2].argmax(1).tolist() == [5, 77]
    assert chosen[2] == 0
    assert (scales[2] == 1).all()

    def real_loss(scales):
        scaled, scheme = weight * scales[:, None], IntegerScheme(4, 64, torch.float32)
        error = fake_quantize(scaled, scheme, (1.0,)) / scales[:, None] - weight
        return (error.square() * energy[:, None]).sum((1, 2))

    assert (real_loss(scales) / real_loss(torch.ones(3, 128)))[:2].max() < 0.5


def test_tied_channels_share_a_scale():
    torch.manual_seed(0)
    ties = torch.arange(32).view(2, 16).repeat_interleave(2, 0).flatten()
    scales, _ = search_channel_scales(
        relative_rows(torch.randn(1, 64, 64)), torch.randn(1, 64).mul(3).exp(), 32, EXPONENTS, ties
    )
    heads = scales.view(4, 16)
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[1], heads[2])


@pytest.mark.parametrize("size", [1, 64, 96, 512, 448, 45])
def test_a_rotation_is_orthogonal_and_spreads_each_channel(size):
    matrix = Rotation(size, seed=3)(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size), atol=1e-5, rtol=0)
    assert matrix.abs().max() <= (2 / size) ** 0.5 + 1e-6


def test_a_seed_always_means_the_same_rotation():
    """Manifests record the seed alone."""
    assert (Rotation(4, seed=0)(torch.eye(4)) * 2).tolist() == [
        [-1, -1, -1, -1],
        [-1, 1, -1, 1],
        [1, 1, -1, -1],
        [1, -1, -1, 1],
    ]


@pytest.mark.parametrize(("size", "run"), [(384, 128), (192, 64)])
def test_an_ordered_rotation_mixes_only_neighbours_in_that_order(size, run):
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    matrix = Rotation(size, 3, order.tolist())(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        matrix[order].abs(), torch.block_diag(*[torch.ones(run, run)] * (size // run)) / run**0.5
    )
