"""What every file format is: how a packed matrix becomes named tensors and back, and how a config announces them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.targets import Part, Targets
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight
from moequant.schemes.scheme import Scheme

Config = dict[str, Any]  # a `quantization_config`
BySuffix = Callable[[str], Tensor]  # reads one of a module's tensors, and fails if it is absent


class Format(ABC):
    name: str
    marker: str  # the suffix that shows a module to be packed
    suffixes: tuple[str, ...]  # of all that `encode` writes
    other_suffixes: tuple[str, ...] = ()  # what other tools may store beside them
    half_scales = False  # else they are stored in the model's dtype
    mixes_schemes = True
    caveat: str | None = None  # where it does not load rightly

    def refusal(self, part: Part, scheme: Scheme | None) -> str | None:
        """Why it cannot hold the part in that scheme, as the rest of a sentence about the format."""
        return None

    def nbytes(self, shape: Sequence[int], scheme: Scheme, itemsize: int) -> int:
        """What an engine holds of a weight [..., N, K]."""
        return scheme.nbytes(shape, itemsize)

    def overhead(self, columns: int) -> int:
        """Bytes of tensor data that a file spends on each matrix beside `nbytes`."""
        return 0

    @abstractmethod
    def encode(self, weight: PackedWeight) -> dict[str, Tensor]:
        """A matrix's tensors, by suffix."""

    @abstractmethod
    def decode(self, stored: BySuffix, columns: int) -> PackedWeight: ...

    @abstractmethod
    def config(self, targets: Targets) -> Config: ...

    @abstractmethod
    def check(self, config: Config) -> None:
        """Refuse a config whose matrices `read` would not read rightly."""

    @abstractmethod
    def declared(self, config: Config, module: str, by_class: bool = True) -> Scheme | None:
        """The scheme that an engine will assume for a module. Without `by_class`, only if the config names it."""

    def packing_obstacle(self, config: Config) -> str | None:
        """Why no `Scheme` stands for what the config describes, so that its matrices are read dequantized."""
        return None

    def read(
        self, config: Config, module: str, stored: BySuffix, has: Callable[[str], bool], columns: int
    ) -> PackedWeight | Tensor:
        """A module's matrix, if it is what the config says. It is in fp32 where there is a `packing_obstacle`."""
        weight, declared = self.decode(stored, columns), self.declared(config, module)
        is_by_row = declared == IntegerScheme(weight.bits, -1) and weight.scheme.group_size == columns
        if declared != weight.scheme and not is_by_row:
            said = declared and declared.name
            raise MoequantError(f"it is stored as {weight.scheme.name}, but its config says {said}")
        return weight
