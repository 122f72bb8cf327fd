"""What an expert computes between its two matmuls."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import silu


@dataclass(frozen=True)
class Activation:
    name: str
    function: Callable[..., Tensor]  # elementwise: of (gate, up), or of up alone
    gated: bool
    fold_power: float | None  # dividing up by s**fold_power divides the neuron by s; None if no power does

    @property
    def projections(self) -> int:
        """How many matrices are stacked in gate_up."""
        return 2 if self.gated else 1

    def __call__(self, gate_up: Tensor) -> Tensor:
        """[..., projections * I], with up last, to the neurons [..., I]."""
        return self.function(*gate_up.chunk(self.projections, -1))


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


SWIGLU = Activation("SwiGLU", _swiglu, gated=True, fold_power=1)
