"""4-bit quantization of Mixture-of-Experts models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moequant.errors import MoequantError

if TYPE_CHECKING:
    from moequant.evaluation.compare import evaluate
    from moequant.inspection.survey import inspect
    from moequant.pipeline.loop import quantize
    from moequant.runtime.loader import load
    from moequant.verification.verify import verify

__version__ = "0.3.0.dev0"
__all__ = ["MoequantError", "evaluate", "inspect", "load", "quantize", "verify"]

# Resolved on first use, so that `moequant --help` does not wait for torch.
_HOMES = {
    "evaluate": "moequant.evaluation.compare",
    "inspect": "moequant.inspection.survey",
    "load": "moequant.runtime.loader",
    "quantize": "moequant.pipeline.loop",
    "verify": "moequant.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moequant' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
