"""A model in another orthogonal basis. It computes the same, and its weights have fewer outliers."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.checkpoint.reader import Weight
from moequant.checkpoint.side_files import unread_drafts
from moequant.models.architecture import Architecture
from moequant.models.families import ATTENTION_NORM, FEED_FORWARD_NORM, OUTPUT_PROJECTIONS, VALUES
from moequant.models.stored import EMBEDDING, StoredModel
from moequant.system.devices import HOST

_FINAL_NORM, _HEAD = "model.norm.weight", "lm_head.weight"
_ROWS_AT_ONCE = 2048


def residual_obstacle(model: StoredModel) -> str | None:
    """Why the residual stream cannot be rotated, if it cannot."""
    architecture = model.architecture
    if not architecture.family.listed:
        return f"{architecture.family.name} is not a listed family"
    if isinstance(architecture.layers[0].get_submodule(ATTENTION_NORM), torch.nn.LayerNorm):
        return "its norms subtract the mean, which a rotation changes"
    if others := [name for name in model.passthrough_tensors() if not name.endswith("inv_freq")]:
        return f"other parts use the stream too, such as {others[0]}"
    if drafts := unread_drafts(model.checkpoint):
        return f"the draft model in {drafts[0]} uses the stream too"
    return None


def values_obstacle(architecture: Architecture) -> str | None:
    """Why attention's values cannot be rotated, if they cannot."""
    if architecture.family.gated_attention:
        return "their channels are gated one by one"
    if not any(site.prev_op == VALUES for site in architecture.sites(0)):
        return "they are latent or clipped"
    return None


def channels_by_gain(model: StoredModel) -> list[int]:
    """The residual stream's channels, from the one that the experts' norms weigh least.

    A rotation folds those gains into the weights. Mixing all channels would then give every group the step of the
    large ones, where mixing like with like leaves the small ones a group, and a fine step, of their own.
    """
    stored, offset = StoredModel(model.checkpoint), model.architecture.family.norm_offset
    norms = [stored.tensor(index, f"{FEED_FORWARD_NORM}.weight") for index in model.architecture.moe_layers]
    squares = (torch.stack(norms).double() + offset).square()
    order: list[int] = (squares / squares.mean(1, keepdim=True)).nansum(0).argsort(stable=True).tolist()
    return order


class Rotated(StoredModel):
    """Reads through another model, and rotates each weight as it passes."""

    def __init__(
        self, inner: StoredModel, residual: Rotation | None, values: bool, seed: int, device: torch.device
    ) -> None:
        self._inner, self._values, self._seed, self._device = inner, values, seed, device
        self.checkpoint, self.config, self.architecture = inner.checkpoint, inner.config, inner.architecture
        self._rotation = residual
        if residual and inner.is_tied:  # the final norm folds into the head, but not into the embedding
            self.config = inner.config | {"tie_word_embeddings": False}
            self.architecture = Architecture(self.config, self.checkpoint.name)

    def used_tensors(self) -> set[str]:
        return self._inner.used_tensors()

    def passthrough_tensors(self) -> list[str]:
        return self._inner.passthrough_tensors()

    def non_layer(self, skip: Iterable[str] = ()) -> dict[str, Weight]:
        if not self._rotation:
            return self._inner.non_layer(skip)
        skip = set(skip)
        is_head_copied = self._inner.is_tied and _HEAD not in skip
        weights = _tensors(self._inner.non_layer(skip - {_FINAL_NORM} - ({EMBEDDING} if is_head_copied else set())))
        gain = self._take_gain(weights, _FINAL_NORM)
        if _HEAD not in skip:
            weights[_HEAD] = weights[EMBEDDING].clone() if is_head_copied else weights[_HEAD]
            self._rotate(self._rotation, weights[_HEAD], gain)
        if EMBEDDING not in skip:
            self._rotate(self._rotation, weights[EMBEDDING])
        return {name: weight for name, weight in weights.items() if name not in skip}

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        architecture, weights = self.architecture, _tensors(self._inner.layer(index, device))
        for site in architecture.sites(index):
            if site.prev_op == VALUES and self._values:
                heads = architecture.config.num_key_value_heads
                size = len(weights[f"{VALUES}.weight"]) // heads
                rotation = Rotation(size, self._seed)
                self._rotate(rotation, weights[f"{VALUES}.weight"].view(heads, size, -1).mT)
                self._rotate(rotation, weights[f"{site.linears[0]}.weight"].view(-1, size))
                if (bias := weights.get(f"{VALUES}.bias")) is not None:
                    self._rotate(rotation, bias.view(heads, size))
            if site.prev_op in (ATTENTION_NORM, FEED_FORWARD_NORM) and self._rotation:
                linears = [f"{module}.weight" for module in site.linears + site.unquantized]
                linears += [architecture.gate_up] if site.prev_op == FEED_FORWARD_NORM else []
                gain = self._take_gain(weights, f"{site.prev_op}.weight")
                for name in filter(weights.__contains__, linears):
                    self._rotate(self._rotation, weights[name], gain)
        for name, weight in weights.items():
            if self._rotation and name.removesuffix(".weight").removesuffix(".bias").endswith(OUTPUT_PROJECTIONS):
                self._rotate(self._rotation, weight[None] if weight.ndim == 1 else weight.mT)
        return dict(weights)

    def _take_gain(self, weights: dict[str, Tensor], norm: str) -> Tensor:
        """Only a norm that treats all channels alike commutes with a rotation, so its weight moves to its readers."""
        offset = self.architecture.family.norm_offset
        gain = weights[norm].float() + offset
        weights[norm] = torch.full_like(weights[norm], 1 - offset)
        return gain.to(self._device)

    def _rotate(self, rotation: Rotation, rows: Tensor, gain: Tensor | float = 1.0) -> None:
        """rows [..., n, size] in place, a part at a time so that no fp32 copy of the whole exists."""
        for matrix in rows if rows.ndim == 3 else [rows]:
            for part in matrix.split(_ROWS_AT_ONCE):
                part.copy_(rotation(part.to(self._device, torch.float32) * gain))


def _tensors(weights: dict[str, Weight]) -> dict[str, Tensor]:
    """A source has no packed weights."""
    return {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}
