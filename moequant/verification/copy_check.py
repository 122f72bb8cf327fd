"""What a run does not round is the source's own, byte for byte, or follows from it by a fold or a rotation."""

import filecmp
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.checkpoint.reader import Checkpoint, Weight
from moequant.checkpoint.side_files import side_files
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.families import OUTPUT_PROJECTIONS, VALUES
from moequant.models.pruned import cut
from moequant.models.rotated import Rotated
from moequant.models.source import ModelSource, ModelView, plain_weights
from moequant.models.written import as_written
from moequant.schemes.packing import PackedWeight
from moequant.system.devices import HOST
from moequant.verification.changes import Changes

_ROUNDING = 2**-6  # of a row's norm; each rounding to bf16 takes at most 2**-8
_ROWS_AT_ONCE = 4096


def check_side_files(output: Checkpoint, source: Checkpoint) -> None:
    """Cards are left out: no engine reads them, and people edit them."""
    wanted, found = (
        {n: p for n, p in side_files(each)[0].items() if not n.endswith(".md")} for each in (source, output)
    )
    known = {*wanted, *output.tensors.files}
    for name in sorted({*found, *(path.name for path in output.folder.glob("*.safetensors"))} - known):
        raise MoequantError(f"{output.name} holds {name}, which its source does not account for")
    for name, path in wanted.items():
        if name not in found:
            raise MoequantError(f"{output.name} lacks its source's {name}")
        if not filecmp.cmp(path, found[name], shallow=False):
            raise MoequantError(f"{name} in {output.name} differs from its source's")


def check_passthrough_tensors(candidate: ModelSource, written: ModelSource) -> None:
    """Both have a whole language model, or listing the rest would fail. The rest must be the same."""
    passthrough = written.passthrough_tensors()
    for name in sorted(set(candidate.passthrough_tensors()) - set(passthrough)):
        raise MoequantError(f"{candidate.checkpoint.name} holds {name}, which its source does not account for")
    for name in passthrough:
        if not _is_copy(candidate.checkpoint.read(name), written.checkpoint.read(name)):
            raise MoequantError(f"{name} in {candidate.checkpoint.name} differs from its source")


def non_layer_faults(
    source: ModelSource, candidate: ModelSource, changes: Changes, device: torch.device
) -> Iterator[str]:
    """Those of the embedding, the final norm and the head that are plain, and not as they should be."""
    written, names = changes.apply(source, device), candidate.non_layer_names.keys()
    for name in names:  # one at a time, as each can outweigh a layer
        if isinstance(actual := candidate.non_layer(names - {name})[name], Tensor):
            wanted = written.non_layer(names - {name})[name]
            if not (_is_close if changes.rotation else _is_copy)(actual, wanted):
                yield name


def checksum(weights: Mapping[str, Weight]) -> str:
    """Tells one model's weights from another's, however they are sharded.

    Hashing all their bytes would take a GPU run a second a layer. So a matrix is first cut down, where it lies, to the
    integer sums of its rows and of its columns, which are the same on any device.
    """
    digest = hashlib.sha256()
    for _, weight in sorted(plain_weights(weights).items()):
        parts: Iterable[Tensor] = [weight]
        if weight.ndim > 1 and weight.numel() and weight.shape[-1] * weight.itemsize % 4 == 0:
            words = _bytes(weight).view(torch.int32).view(*weight.shape[:-1], -1)
            parts = (words.sum(axis, dtype=torch.int32) for axis in (-1, -2))
        for part in parts:
            digest.update(_bytes(part).cpu().numpy().data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class ExpectedLayer:
    """What an output's layer should hold where it is not packed. Experts are kept as hashes, so this is small."""

    architecture: Architecture
    index: int
    changes: Changes
    copies: dict[str, Tensor]
    rotated: dict[str, Tensor]
    expert_hashes: dict[str, bytes]

    def faults(self, weights: Mapping[str, Weight]) -> Iterator[str]:
        """The names of those of the output's plain tensors that are not as they should be."""
        expected = dict(self.rotated)
        unknown = {*self._refitted_or_rotated(), *self._repeat_folds(expected, weights)}
        for name, actual in weights.items():
            if isinstance(actual, PackedWeight) or name in unknown:
                continue
            if name in self.expert_hashes:
                is_right = _hash(actual) == self.expert_hashes[name]
            elif _is_copy(expected[name], self.copies[name]):
                is_right = _is_copy(actual, expected[name])
            else:
                is_right = actual.dtype == self.copies[name].dtype and _is_close(actual, expected[name])
            if not is_right:
                yield name

    def _refitted_or_rotated(self) -> Iterator[str]:
        """What changes in ways that only its outputs can vouch for."""
        modules = self.architecture.dense_shapes(self.index)
        projections = [
            f"{module}.weight" for module in modules if "attn" in module and module.endswith(OUTPUT_PROJECTIONS)
        ]
        if self.changes.is_refitted:
            yield from (*projections, self.architecture.down)
        if self.changes.may_rotate_values:
            yield from (*projections, f"{VALUES}.weight", f"{VALUES}.bias")

    def _repeat_folds(self, expected: dict[str, Tensor], weights: Mapping[str, Weight]) -> list[str]:
        """Fold into `expected` the scales that each site's prev_op shows. Returns the biases for which none does."""
        architecture, unknown = self.architecture, []
        for site in architecture.specs[self.index].sites if self.changes.may_fold else ():
            linears = [f"{module}.weight" for module in site.linears + site.unquantized]
            fed = [*linears, *[architecture.gate_up] * (site.feeds == "mlp")]
            if not site.prev_op or not any(isinstance(weights.get(name), PackedWeight) for name in fed):
                continue
            prev_op, bias = f"{site.prev_op}.weight", f"{site.prev_op}.bias"
            if not isinstance(folded := weights[prev_op], Tensor):
                unknown.append(bias)
                continue
            if _is_copy(folded, expected[prev_op]):
                continue
            before, after = expected[prev_op].float(), folded.float().cpu()
            if folded.ndim == 1:
                offset = architecture.family.norm_offset
                divisors = _positive((before + offset) / (after + offset))
                expected[prev_op] = ((before + offset) / divisors - offset).to(folded.dtype)
            else:
                divisors = _positive(before.norm(dim=1) / after.norm(dim=1))
                expected[prev_op] = before / divisors[:, None]
            if bias in expected:
                expected[bias] = expected[bias].float() / divisors
            for name in (name for name in linears if isinstance(weights[name], Tensor)):
                expected[name] = expected[name].float() * divisors[architecture.prev_op_rows(self.index, site)]
        return unknown


class Expectations:
    """Takes the source's layers, which have been read already, through the views that `quantize` reads them with."""

    def __init__(self, source: ModelSource, changes: Changes, experts_are_packed: bool, device: torch.device) -> None:
        self._changes, self._source = changes, _AtHand(source)
        self._written = as_written(self._source)
        self._unrotated = _AtHand(self._written)
        self._rotated = changes.rotation and Rotated(self._unrotated, changes.rotation, False, 0, device)
        self._left_out = (source.architecture.gate_up, source.architecture.down) if experts_are_packed else ()

    def layer(self, index: int, weights: Mapping[str, Weight]) -> ExpectedLayer:
        """`weights` are spent."""
        architecture, changes = self._written.architecture, self._changes
        self._source.weights = {
            name: (weight[:0].clone() if name in self._left_out else weight).cpu()
            for name, weight in plain_weights(weights).items()
        }
        copies = plain_weights(self._written.layer(index))
        if index in changes.kept:
            copies |= cut(architecture, {n: w for n, w in copies.items() if w.numel()}, changes.kept[index])
        hashes = {name: _hash(copies.pop(name)) for name in (architecture.gate_up, architecture.down) if name in copies}
        rotated = copies
        if self._rotated:
            self._unrotated.weights = {name: weight.clone() for name, weight in copies.items()}
            rotated = plain_weights(self._rotated.layer(index))
        return ExpectedLayer(architecture, index, changes, copies, rotated, hashes)


class _AtHand(ModelView):
    """A model whose next layer is put in `weights`."""

    weights: dict[str, Weight]

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        weights, self.weights = self.weights, {}
        return weights


def _positive(divisors: Tensor) -> Tensor:
    """No fold divides by anything else. A channel of zeros is left as it is."""
    return divisors.where(divisors.isfinite() & (divisors > 0), 1)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _hash(tensor: Tensor) -> bytes:
    return hashlib.sha256(_bytes(tensor).cpu().numpy().data).digest()


def _is_copy(actual: Weight, expected: Weight) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return False
    is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return is_alike and torch.equal(_bytes(actual).cpu(), _bytes(expected).cpu())


def _is_close(actual: Tensor, expected: Weight) -> bool:
    """Row by row, within what rounding to the stored dtype explains."""
    assert isinstance(expected, Tensor)
    floor = torch.finfo(actual.dtype).tiny * actual.shape[-1] ** 0.5  # subnormal numbers are coarser
    pieces: Sequence[Sequence[Tensor]] = [
        torch.atleast_2d(each.cpu()).split(_ROWS_AT_ONCE) for each in (actual, expected)
    ]
    return all(
        ((got.float() - wanted.float()).norm(dim=-1) <= _ROUNDING * (wanted.float().norm(dim=-1) + floor)).all()
        for got, wanted in zip(*pieces, strict=True)
    )
