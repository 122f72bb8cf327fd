"""The calibration tokens on their way through the model. Their state is saved after each layer, for resuming."""

import math
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from moequant.calibration.gradients import curvature_file, sweep
from moequant.calibration.statistics import LayerStatistics, Observer
from moequant.checkpoint.output import OutputFolder
from moequant.devices import free_memory
from moequant.models.families import Site
from moequant.models.streamed import StreamedModel
from moequant.progress import Progress
from moequant.recipe import Stages

_SHARE_OF_FREE_MEMORY = 0.15  # for one array of activations; there are two
_HOST_LIMIT = 2 << 30  # bytes; a larger array is mapped from a file, which the system keeps in memory if it can


class CalibrationStream:
    def __init__(self, model: StreamedModel, ids: Tensor, stages: Stages, folder: OutputFolder) -> None:
        self._model, self._ids, self._stages, self._folder = model, ids, stages, folder
        gptq = stages.gptq
        # 16-bit products are enough when the damping is well above their noise.
        hidden_size, architecture = model.architecture.hidden_size, model.architecture
        per_expert = ids.numel() * architecture.top_k / architecture.num_experts
        precise = gptq is not None and gptq.damping + gptq.shrinkage * hidden_size / per_expert < 0.3
        self._observer = Observer(architecture, self._allocate, not gptq or gptq.weigh_tokens, precise)
        self._hidden = torch.empty(0)

    def start(self, first_layer: int, dense: bool, progress: Progress) -> None:
        """Get ready for `first_layer`: the layers before it were done by an earlier run."""
        gradients, hidden_size = self._stages.gradients, self._model.architecture.hidden_size
        if gradients and not first_layer and not curvature_file(self._folder, 0).exists():
            rows = min(len(self._ids), math.ceil(gradients.tokens_per_channel * hidden_size / self._ids.shape[1]))
            sweep(self._model, self._ids[torch.arange(rows) * len(self._ids) // rows], dense, self._folder, progress)
        self._hidden = self._allocate(*self._ids.shape, hidden_size)
        if first_layer:
            with safe_open(self._state_file(first_layer), "pt") as file:
                self._hidden.copy_(file.get_tensor("hidden"))
        else:
            self._model.embed(self._ids, self._hidden)

    def observe(self, index: int, weights: dict[str, Tensor], sites: list[Site]) -> LayerStatistics:
        statistics = self._observer.observe(self._model.layer(index, weights), self._hidden, sites)
        self._folder.write_tensors(self._state_file(index + 1), {"hidden": self._hidden})
        return statistics

    def curvature(self, index: int) -> dict[str, Tensor]:
        return load_file(curvature_file(self._folder, index)) if self._stages.gradients else {}

    def forget(self, index: int) -> None:
        """Drop what was kept for a layer that is now finished."""
        self._state_file(index).unlink(missing_ok=True)
        curvature_file(self._folder, index).unlink(missing_ok=True)

    def _state_file(self, index: int) -> Path:
        return self._folder.work / f"input-{index}.safetensors"

    def _allocate(self, *shape: int) -> Tensor:
        """Activations live on the device if they are small, else in host memory, else on disk."""
        dtype, device = self._model.dtype, self._model.device
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" and size < _SHARE_OF_FREE_MEMORY * free_memory(device):
            return torch.empty(shape, dtype=dtype, device=device)
        if size < _HOST_LIMIT:
            return torch.empty(shape, dtype=dtype)
        with tempfile.NamedTemporaryFile(dir=self._folder.work) as file:  # the mapping outlives the name
            return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype).view(shape)
