"""Running the streaming code on a model whose weights are all zero and take no memory.

transformers builds many models that cannot be run a layer at a time. This finds out from the config, in the model's
real shapes, what would otherwise show only after its weights had been downloaded.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from moequant.checkpoint.reader import Weight
from moequant.errors import MoequantError, brief
from moequant.models.architecture import Architecture
from moequant.models.source import ModelSource, ModelView
from moequant.models.streamed import Layer, StreamedModel
from moequant.system.devices import HOST, choose_device, compute_dtype

_ROWS, _LENGTH = 3, 8  # a tensor of two rows would pass for the pair that some models expect of a layer
_SEVERAL_OUTPUTS = "its layers return more than the residual stream, and moequant carries nothing else between them"


def require_streamable(model: ModelSource) -> None:
    architecture, obstacle = model.architecture, _obstacle(model, HOST)
    if obstacle and (device := choose_device()).type != "cpu":  # an installed kernel may run on a GPU alone
        obstacle = _obstacle(model, device)
    if obstacle:
        raise MoequantError(f"{architecture.name} ({architecture.config.model_type}) is not supported: {obstacle}")


def _obstacle(model: ModelSource, device: torch.device) -> str | None:
    try:
        with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"), _NoMatmuls():
            _stream(_Blank(model, device), device)
    except MoequantError as error:
        return str(error)
    return None


def _stream(blank: "_Blank", device: torch.device) -> None:
    architecture = blank.architecture
    with _attempt("the code around its layers"):
        model = StreamedModel(blank, device)
        try:
            hidden = model.embed(torch.zeros(_ROWS, min(_LENGTH, architecture.context), dtype=torch.long))
        except ValueError as error:  # the layers are bypassed here, and give one tensor
            if "values to unpack" in str(error):
                raise MoequantError(_SEVERAL_OUTPUTS) from error
            raise
    if not hasattr(architecture.skeleton.model, "norm"):
        raise MoequantError("moequant looks for its final norm as `model.norm`, and it has none of that name")
    for index in _unlike_layers(architecture):
        with _attempt(f"layer {index}"):
            layer = model.layer(index)
            if index in architecture.moe_layers:
                experts = layer.module.get_submodule(architecture.experts)
                experts.forward = lambda inputs, *_, **__: torch.zeros_like(inputs)
            _step(layer, hidden[:1])
        with _attempt(f"layer {index}", " when one row's masks and positions serve a batch of rows"):
            _step(layer, hidden)
    with _attempt("its output head"):
        model.logits(hidden)


def _step(layer: Layer, hidden: Tensor) -> None:
    if not isinstance(layer(hidden), Tensor):
        raise MoequantError(_SEVERAL_OUTPUTS)


def _unlike_layers(architecture: Architecture) -> Iterable[int]:
    """The first layer of each kind: of those with the same tensors and the same kind of attention."""
    types = getattr(architecture.config, "layer_types", None) or ()
    first: dict[Any, int] = {}
    for index, layer in enumerate(architecture.layers):
        shapes = tuple((name, weight.shape) for name, weight in layer.named_parameters())
        first.setdefault((shapes, *types[index : index + 1]), index)
    return first.values()


@contextlib.contextmanager
def _attempt(part: str, circumstance: str = "") -> Iterator[None]:
    try:
        yield
    except (MoequantError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # it is transformers' code, which takes the config on trust
        raise MoequantError(f"in a trial run, {part} fails{circumstance} ({brief(error)})") from error


class _Blank(ModelView):
    """Each weight is a single zero, spread to its shape."""

    def __init__(self, inner: ModelSource, device: torch.device) -> None:
        super().__init__(inner)
        self._zero = torch.zeros((), device=device)

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(torch.bfloat16, self._zero.device)  # so that no cast gives a weight storage

    def non_layer(self, skip: Iterable[str] = ()) -> dict[str, Weight]:
        tensors = self.architecture.non_layer_tensors
        return self._zeros({name: tensor for name, tensor in tensors.items() if name not in skip})

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        return self._zeros(self.architecture.layers[index].state_dict())

    def _zeros(self, tensors: Mapping[str, Tensor]) -> dict[str, Weight]:
        return {
            name: self._zero.to(self.dtype if tensor.is_floating_point() else tensor.dtype).expand(tensor.shape)
            for name, tensor in tensors.items()
        }


class _NoMatmuls(TorchFunctionMode):
    """A matmul would copy its weight out in full. With one of zeros, only the shape of the result matters."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and len(args) > 1 and args[1].ndim == 2 and args[0].shape[-1] == args[1].shape[1]:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        return func(*args, **kwargs or {})
