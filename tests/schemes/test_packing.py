import pytest
import torch

from moequant.schemes.packing import PackedWeight
from tests.reference import unpack


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_packing_matches_the_documented_layout(bits, group_size):
    torch.manual_seed(bits + group_size)
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (3, 37, 384))
    scales = torch.randn(3, 37, 384 // group_size).bfloat16()
    packed = PackedWeight.from_integers(codes, scales, bits)

    assert (packed.shape, packed.scheme.group_size) == ((3, 37, 384), group_size)
    assert torch.equal(packed.levels().long(), codes)
    expected = unpack(packed[1].words, scales[1], torch.tensor([37, 384]))
    assert torch.equal(packed[1].dequantize(torch.float32), expected)
    assert torch.equal(packed[1].dequantize(), expected.bfloat16())


def test_first_code_lies_in_the_lowest_bits():
    packed = PackedWeight.from_integers(torch.arange(-8, 0)[None], torch.ones(1, 1), 4)
    assert packed.words.tolist() == [[0x76543210]]
