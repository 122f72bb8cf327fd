"""A model after a Hadamard rotation (QuaRot). It computes the same, and its weights have fewer outliers."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moequant.algorithms.rotation import Rotation
from moequant.checkpoint.reader import Weight
from moequant.checkpoint.side_files import unread_drafts
from moequant.models.architecture import Architecture
from moequant.models.families import OUTPUT_PROJECTIONS, VALUES
from moequant.models.source import EMBEDDING, ModelSource, ModelView, plain_weights
from moequant.models.stored import StoredModel
from moequant.system.devices import HOST

_FINAL_NORM, _HEAD = "model.norm.weight", "lm_head.weight"
_ROWS_AT_ONCE = 2048


def residual_obstacle(model: ModelSource) -> str | None:
    """Why the residual stream cannot be rotated, if it cannot."""
    architecture = model.architecture
    if not architecture.family.adds_to_residual:
        return f"{architecture.family.name} is not known to add each block's output straight to it"
    if isinstance(architecture.layers[0].get_submodule(str(architecture.specs[0].mlp_norm)), torch.nn.LayerNorm):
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
    if not any(site.prev_op == VALUES for site in architecture.specs[0].sites):
        return "they are latent or clipped"
    return None


def channels_by_gain(model: ModelSource) -> list[int]:
    """The residual stream's channels, from the one that the experts' norms weigh least.

    A rotation folds those gains into the weights. Mixing all channels would then give every group the step of the
    large ones, where mixing like with like leaves the small ones a group, and a fine step, of their own.
    """
    architecture = model.architecture
    stored, offset = StoredModel(model.checkpoint), architecture.family.norm_offset
    norms = [stored.tensor(index, f"{architecture.specs[index].mlp_norm}.weight") for index in architecture.moe_layers]
    squares = (torch.stack(norms).double() + offset).square()
    order: list[int] = (squares / squares.mean(1, keepdim=True)).nansum(0).argsort(stable=True).tolist()
    return order


class Rotated(ModelView):
    """Reads through another model, and rotates each weight as it passes."""

    def __init__(
        self, inner: ModelSource, residual: Rotation | None, values: bool, seed: int, device: torch.device
    ) -> None:
        # The final norm folds into the head, but not into the embedding.
        super().__init__(inner, inner.config | {"tie_word_embeddings": False} if residual and inner.is_tied else None)
        self._rotation, self._values, self._seed, self._device = residual, values, seed, device

    def non_layer(self, skip: Iterable[str] = ()) -> dict[str, Weight]:
        if not self._rotation:
            return self.inner.non_layer(skip)
        skip = set(skip)
        is_head_copied = self.inner.is_tied and _HEAD not in skip
        needed = {_FINAL_NORM, EMBEDDING} if is_head_copied else {_FINAL_NORM}
        weights = plain_weights(self.inner.non_layer(skip - needed))
        gain = self._take_gain(weights, _FINAL_NORM)
        if _HEAD not in skip:
            weights[_HEAD] = weights[EMBEDDING].clone() if is_head_copied else weights[_HEAD]
            self._rotate(self._rotation, weights[_HEAD], gain)
        if EMBEDDING not in skip:
            self._rotate(self._rotation, weights[EMBEDDING])
        return {name: weight for name, weight in weights.items() if name not in skip}

    def layer(self, index: int, device: torch.device = HOST) -> dict[str, Weight]:
        architecture, weights = self.architecture, plain_weights(self.inner.layer(index, device))
        for site in architecture.specs[index].sites:
            if site.prev_op == VALUES and self._values:
                heads = architecture.config.num_key_value_heads
                size = len(weights[f"{VALUES}.weight"]) // heads
                rotation = Rotation(size, self._seed)
                self._rotate(rotation, weights[f"{VALUES}.weight"].view(heads, size, -1).mT)
                self._rotate(rotation, weights[f"{site.linears[0]}.weight"].view(-1, size))
                if (bias := weights.get(f"{VALUES}.bias")) is not None:
                    self._rotate(rotation, bias.view(heads, size))
            if site.feeds and self._rotation:
                linears = [f"{module}.weight" for module in site.linears + site.unquantized]
                linears += [architecture.gate_up] if site.feeds == "mlp" else []
                gain = self._take_gain(weights, f"{site.prev_op}.weight")
                for name in filter(weights.__contains__, linears):
                    self._rotate(self._rotation, weights[name], gain)
        for name, weight in weights.items():
            if self._rotation and name.removesuffix(".weight").removesuffix(".bias").endswith(OUTPUT_PROJECTIONS):
                self._rotate(self._rotation, weight[None] if weight.ndim == 1 else weight.mT)
        return dict(weights)

    def _take_gain(self, weights: dict[str, Tensor], norm: str) -> Tensor:
        """Only a norm that treats all channels alike commutes with a rotation, so its weight moves to the linears."""
        offset = self.architecture.family.norm_offset
        gain = weights[norm].float() + offset
        weights[norm] = torch.full_like(weights[norm], 1 - offset)
        return gain.to(self._device)

    def _rotate(self, rotation: Rotation, rows: Tensor, gain: Tensor | float = 1.0) -> None:
        """rows [..., n, size] in place, a part at a time so that no fp32 copy of the whole exists."""
        for matrix in rows if rows.ndim == 3 else [rows]:
            for part in matrix.split(_ROWS_AT_ONCE):
                part.copy_(rotation(part.to(self._device, torch.float32) * gain))
