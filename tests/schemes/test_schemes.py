"""What every number format must do. A new one is a row in SCHEMES, and in STORED for each file format that holds it."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn.functional import silu

from moequant.algorithms.two_sided import TwoSidedRounding
from moequant.formats.compressed_tensors import FORMAT
from moequant.formats.registry import FORMATS
from moequant.formats.targets import EXPERTS, Part, Targets
from moequant.kernels.dispatch import prepare_experts, prepare_linear
from moequant.recipe import load_recipe
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Scheme
from moequant.solver.rounding import Inputs, round_weight
from moequant.system import first_use
from tests.algorithms.test_rounding import covariance, loss

pytestmark = pytest.mark.filterwarnings("error:The fast .* kernel cannot be used")

TABLE = torch.linspace(-1, 1, 16).mul(1.2).sinh() + 0.5  # uneven, and not centred on zero


@dataclass(frozen=True)
class TableLevels:
    bits, low, high = 4, TABLE[0].item(), TABLE[-1].item()

    def round(self, steps, out):
        return out.copy_(self.decode(self.encode(steps)))

    def encode(self, levels):
        return torch.bucketize(levels.contiguous(), (TABLE[1:] + TABLE[:-1]) / 2).byte()

    def decode(self, codes):
        return TABLE[codes.long()]


@dataclass(frozen=True)
class TableScheme(Scheme):
    """Known to this file alone, and unlike integers in every way: a table, an offset, and a param of its own."""

    name, levels, group_size, has_offset = "table", TableLevels(), 16, True

    def nbytes(self, shape, itemsize):
        return math.prod(shape) // 16 * (8 + 4 + 2)

    def clip_ratios(self, has_data):
        return 1.0, 1.05, 1.1

    def store(self, scale, offset):
        return {"scales": scale.clamp(min=1e-12), "negated_offsets": -offset.half()}

    def affine(self, params):
        return params["scales"], -params["negated_offsets"].float()


INT4, INT8 = IntegerScheme(4, 32), IntegerScheme(8, 128)
SCHEMES = [INT4, IntegerScheme(4, 128), INT8, TableScheme()]
STORED = [(INT4, "compressed-tensors"), (INT8, "compressed-tensors"), (INT4, "awq"), (INT4, "gptq")]
SHAPE = 2, 32, 128

every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
every_stored = pytest.mark.parametrize(("scheme", "name"), STORED, ids=lambda each: getattr(each, "name", each))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(weight, scheme, hessian=None, outputs=None):
    """By the solver: with GPTQ if there is a Hessian."""
    recipe = load_recipe("rtn" if hessian is None else "per-expert-gptq")
    inputs = Inputs() if hessian is None else Inputs.of(hessian, 10**6, weight.shape[-1], recipe)
    return round_weight(weight, inputs, outputs, scheme, recipe)[0]


def config_of(format, scheme):
    return format.config(Targets({0: scheme}, {}, None, ["mlp.experts.0.up_proj"], [], [], [], []))


@every_scheme
def test_every_level_survives_packing_and_is_scaled_and_offset(scheme):
    count = 2**scheme.levels.bits
    levels = scheme.levels.decode((torch.randperm(math.prod(SHAPE)) % count).byte().view(SHAPE))
    assert (len(levels.unique()), levels.min(), levels.max()) == (count, scheme.levels.low, scheme.levels.high)
    wanted = torch.rand(2, *SHAPE[:2], SHAPE[2] // scheme.group_size) + 0.5
    params = scheme.store(wanted[0], wanted[1] if scheme.has_offset else None)
    packed = PackedWeight.from_levels(scheme, levels, params)
    assert packed.shape == SHAPE and torch.equal(packed.levels(), levels)

    scale, offset = scheme.affine(params)
    spread = partial(torch.repeat_interleave, repeats=scheme.group_size, dim=-1)
    expected = levels * spread(scale) + (spread(offset) if scheme.has_offset else 0)
    assert torch.equal(packed.dequantize(torch.float32), expected)
    assert torch.equal(PackedWeight.cat([packed[1:], packed[:1]]).dequantize(torch.float32), expected.flip(0))


@every_scheme
def test_nbytes_is_what_the_tensors_take(scheme):
    packed = rounded(torch.randn(SHAPE), scheme)
    assert scheme.nbytes(SHAPE, 2) == packed.words.nbytes + sum(param.nbytes for param in packed.params.values())


@every_scheme
def test_rounding_is_as_fine_as_the_levels_allow(scheme):
    spread = torch.randn(SHAPE)
    weight = spread + 20 * scheme.has_offset  # which an offset must take up
    error = rounded(weight, scheme).dequantize(torch.float32) - weight
    assert error.norm() / spread.norm() < 2 * 2**-scheme.levels.bits


@every_scheme
def test_gptq_beats_rounding_to_the_nearest(scheme):
    weight, hessian = torch.randn(SHAPE) + 3 * scheme.has_offset, covariance(2, 128)
    plain, gptq = (rounded(weight, scheme, each).dequantize(torch.float32) - weight for each in (None, hessian))
    assert loss(gptq, hessian) < 0.7 * loss(plain, hessian)


@every_scheme
def test_two_sided_rounding_beats_gptq(scheme):
    weight, hessian, fisher = torch.randn(SHAPE) + 3 * scheme.has_offset, covariance(2, 128), covariance(1, 32)
    errors = (
        rounded(weight, scheme, hessian, outputs).dequantize(torch.float32) - weight
        for outputs in (None, TwoSidedRounding(fisher, 0.01))
    )
    one_sided, two_sided = ((fisher @ error @ hessian * error).sum() for error in errors)
    assert two_sided < 0.7 * one_sided


def test_triton_is_not_asked_to_round_to_a_table(monkeypatch):
    monkeypatch.setattr(first_use, "_on_gpu", lambda device: True)
    monkeypatch.setattr(first_use, "_verdicts", {})
    rounded(torch.randn(SHAPE), TableScheme(), covariance(2, 128))
    assert not first_use._verdicts


@every_scheme
def test_a_kernel_runs_it(scheme):
    gate_up, down = (rounded(torch.randn(2, rows, 128) / 11, scheme.for_model(torch.float32)) for rows in (256, 128))
    linear, experts = prepare_linear(down[0]), prepare_experts(gate_up, down)
    assert {linear.kernel, experts.kernel} == {"cpu" if isinstance(scheme, IntegerScheme) else "reference"}
    x, ids = torch.randn(5, 128), torch.ones(5, 1, dtype=torch.long)
    torch.testing.assert_close(linear(x), x @ down[0].dequantize().T, atol=1e-4, rtol=1e-4)
    gate, up = (x @ gate_up[1].dequantize().T).chunk(2, -1)
    expected = silu(gate) * up @ down[1].dequantize().T
    torch.testing.assert_close(experts(x, ids, torch.ones(5, 1)), expected, atol=1e-4, rtol=1e-4)


@every_stored
def test_a_file_gives_back_what_it_was_given_in_the_bytes_foreseen(scheme, name):
    format = FORMATS[name]
    assert format.refusal(Part(0, EXPERTS, SHAPE[1:]), scheme) is None
    weight = rounded(torch.randn(SHAPE), scheme.for_model(torch.bfloat16, format.half_scales))[0]
    tensors = {suffix: tensor.contiguous() for suffix, tensor in format.encode(weight).items()}
    assert sum(each.nbytes for each in tensors.values()) == format.nbytes(SHAPE[1:], scheme, 2) + format.overhead(128)
    module = "model.layers.0.mlp.experts.0.up_proj"
    again = format.read(config_of(format, scheme), module, tensors.__getitem__, tensors.__contains__, 128)
    assert again.scheme == scheme and torch.equal(again.dequantize(torch.float32), weight.dequantize(torch.float32))


@pytest.mark.parametrize("scheme", [scheme for scheme, name in STORED if name == FORMAT.name], ids=lambda s: s.name)
def test_compressed_tensors_dequantizes_the_same_weight(scheme):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationScheme

    weight = rounded(torch.randn(SHAPE), scheme)[0]
    declared = QuantizationScheme(**config_of(FORMAT, scheme)["config_groups"]["group_0"])
    compressor = compressors.BaseCompressor.get_value_from_registry(declared.format)
    assert torch.equal(compressor.decompress(FORMAT.encode(weight), declared)["weight"], weight.dequantize())
