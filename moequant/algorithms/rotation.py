"""Hadamard rotation (QuaRot): an orthogonal change of basis that spreads every channel over the others."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGEST_FACTOR = 128


class Rotation:
    """Random signs, then a Kronecker product of Hadamard matrices and, for an odd factor of the size, a cosine one.

    With an `order`, the channels are put in it and then mixed only within runs of 128, which is a group or a few.
    The seed and the order go into the manifest, so the result must not depend on torch's version or device.
    """

    def __init__(self, size: int, seed: int, order: Sequence[int] | None = None) -> None:
        self.seed, self.order, signs = seed, order, random.Random(seed)
        self._order = None if order is None else torch.tensor(order)
        self._signs = torch.tensor([1.0 if signs.random() < 0.5 else -1.0 for _ in range(size)])
        self._factors = []
        while size % 2 == 0:
            width = min(size & -size, _LARGEST_FACTOR)
            self._factors.append(_hadamard(width))
            size //= width
        if size > 1:
            self._factors.append(_cosines(size))
        if order is not None:
            del self._factors[1:]
        self._copies: dict[torch.device, tuple[Tensor | None, Tensor, list[Tensor]]] = {}

    def __call__(self, rows: Tensor) -> Tensor:
        """rows [..., size] in fp32, times the rotation."""
        order, signs, factors = self._constants(rows.device)
        result, stride = (rows if order is None else rows.index_select(-1, order)) * signs, 1
        for factor in factors:  # each mixes one digit of the channel's index, the lowest first
            digits = result.reshape(-1, len(factor), stride)
            result = digits[..., 0] @ factor if stride == 1 else factor.T @ digits
            stride *= len(factor)
        return result.reshape(rows.shape)

    def _constants(self, device: torch.device) -> tuple[Tensor | None, Tensor, list[Tensor]]:
        """Kept on each device, since an upload waits for all that a GPU has been given."""
        if device not in self._copies:
            order = None if self._order is None else self._order.to(device)
            self._copies[device] = order, self._signs.to(device), [factor.to(device) for factor in self._factors]
        return self._copies[device]


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5


def _cosines(size: int) -> Tensor:
    """The type-IV discrete cosine transform, which is orthogonal at any size."""
    steps = torch.arange(size, dtype=torch.float64) + 0.5
    return (torch.cos(torch.pi / size * steps[:, None] * steps) * (2 / size) ** 0.5).float()
