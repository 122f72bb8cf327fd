"""Where a model's weights come from: a checkpoint, or a view that rewrites another source as it is read."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from moequant.checkpoint.reader import Checkpoint, Weight, is_finite
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.system.devices import HOST

EMBEDDING = "model.embed_tokens.weight"


class ModelSource(Protocol):
    """Experts come stacked, as gate_up [E, 2I, H] (gate first) and down [E, H, I]. Packed weights stay packed."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    architecture: Architecture

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        """Every tensor of one decoder layer, by its name within the layer. Plain experts are read onto `device`."""

    def non_layer(self, skip: Iterable[str] = ()) -> dict[str, Weight]:
        """The embedding, the final norm and an untied head, by transformers' full name."""

    def passthrough_tensors(self) -> list[str]:
        """The other weights on disk, such as a vision tower or a multi-token-prediction layer."""

    def used_tensors(self) -> set[str]:
        """The tensors on disk that the language model is made of. Fails if it lacks any."""

    @property
    def prefix(self) -> str:
        """What precedes "layers.0." on disk."""

    @property
    def dtype(self) -> torch.dtype:
        return self.checkpoint.dtype

    @property
    def is_tied(self) -> bool:
        return bool(self.architecture.config.tie_word_embeddings)

    @property
    def unpruned(self) -> "ModelSource":
        return self

    @property
    def non_layer_names(self) -> dict[str, str]:
        """For each tensor of `non_layer`, its name on disk."""
        head_prefix = "language_model." if self.prefix.startswith("language_model.") else ""
        return {
            name: self.prefix + name.removeprefix("model.") if name.startswith("model.") else head_prefix + name
            for name in self.architecture.non_layer_tensors
            if not (name == "lm_head.weight" and self.is_tied)
        }

    def source_head(self) -> Tensor:
        """The untied output head of a model that is to be quantized."""
        head = self.non_layer(skip=(EMBEDDING,))["lm_head.weight"]
        assert isinstance(head, Tensor)
        return head

    def source_layer(self, index: int, device: torch.device = HOST) -> dict[str, Tensor]:
        """A layer that is to be quantized, whose weights must be plain and finite."""
        weights = {}
        for name, weight in self.layer(index, device).items():
            if not isinstance(weight, Tensor) or not is_finite(weight):
                raise MoequantError(f"{name} in layer {index} of the source holds NaN or infinity")
            weights[name] = weight
        return weights


class ModelView(ModelSource):
    """Passes everything through from `inner`, under another config if it is given one."""

    def __init__(self, inner: ModelSource, config: dict[str, Any] | None = None) -> None:
        self.inner, self.checkpoint, self.config = inner, inner.checkpoint, config or inner.config
        self.architecture = Architecture(config, self.checkpoint.name) if config else inner.architecture

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        return self.inner.layer(index, device)

    def non_layer(self, skip: Iterable[str] = ()) -> dict[str, Weight]:
        return self.inner.non_layer(skip)

    def passthrough_tensors(self) -> list[str]:
        return self.inner.passthrough_tensors()

    def used_tensors(self) -> set[str]:
        return self.inner.used_tensors()

    @property
    def prefix(self) -> str:
        return self.inner.prefix


def plain_weights(weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    """A source has no packed weights."""
    return {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}
