"""The calibration tokens on their way through the model. Their state is saved as they go, for resuming."""

from collections.abc import Container, Iterator, Mapping
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from moequant.calibration.backprop import Backprop, spread_rows
from moequant.calibration.gradients import fisher_file, write_fishers
from moequant.calibration.placement import Placement, allocate
from moequant.calibration.replay import REPLAYED_TOKENS, Replay
from moequant.calibration.statistics import LayerStatistics, Observer
from moequant.checkpoint.output import OutputFolder
from moequant.checkpoint.reader import Weight
from moequant.models.streamed import StreamedModel, batches
from moequant.models.wiring import Site
from moequant.progress import Progress
from moequant.recipe import Need, Stages
from moequant.system.overlap import Background
from moequant.system.ranks import Ranks


class CalibrationStream:
    """Layers are run with the source's weights, so that no layer is fitted to another's rounding noise.

    Each rank carries its own share of the rows of ids [rows, length].
    """

    _STATES: tuple[str, ...] = ("hidden",)  # each [rows, length, H]

    def __init__(
        self,
        model: StreamedModel,
        ids: Tensor,
        stages: Stages,
        folder: OutputFolder,
        ranks: Ranks,
        writing: Background,
        placement: Placement,
        saved: Container[int],
    ) -> None:
        """`saved` are the layers whose input is kept on disk, so that a run can resume there."""
        self._placement, self._saved = placement, saved
        self._allocate_routed = partial(
            allocate, dtype=model.dtype, place=placement.routed, device=model.device, folder=folder
        )
        self._allocate_stream = partial(self._allocate_routed, place=placement.streams)
        self._model, self._ids, self._stages, self._folder, self._ranks = model, ids, stages, folder, ranks
        unpruned = model.stored.unpruned
        self._unpruned = model if unpruned is model.stored else StreamedModel(unpruned, model.device)
        self._writing, gptq = writing, stages.gptq
        # 16-bit matmuls are enough when the damping is well above their noise.
        hidden_size, architecture = model.architecture.hidden_size, model.architecture
        per_expert = ids.numel() * architecture.top_k / architecture.num_experts
        precise = gptq is not None and gptq.damping + gptq.shrinkage * hidden_size / per_expert < 0.3
        weigh_tokens, solves = not gptq or gptq.weigh_tokens, Need.HESSIANS in stages.needs
        self._observer = Observer(
            architecture, self._allocate_routed, weigh_tokens, precise, ranks, neuron_hessians=solves
        )
        self._states: dict[str, Tensor] = {}

    @property
    def hidden(self) -> Tensor:
        """The input of the next layer, for this rank's rows."""
        return self._states["hidden"]

    def start(self, first_layer: int, dense: bool, overlap: bool, progress: Progress) -> None:
        """Get ready for `first_layer`: the layers before it were done by an earlier run."""
        hidden_size, ranks = self._model.architecture.hidden_size, self._ranks
        tokens = self._stages.fisher_tokens(hidden_size)
        if tokens and not first_layer and not ranks.from_first(fisher_file(self._folder, 0).exists):
            sample = spread_rows(self._ids, tokens)
            write_fishers(Backprop(self._unpruned, sample, self._folder, ranks, overlap, progress), dense)
        ids = self._ids[ranks.share(len(self._ids))]
        for name, model in zip(self._STATES, (self._model, self._unpruned), strict=False):
            # Also when resuming: it loads what lies around the layers, which must not happen while one is read ahead.
            self._states[name] = model.embed(ids, self._allocate_stream(*ids.shape, hidden_size))
            if first_layer:
                with safe_open(self._state_file(first_layer, ranks.rank), "pt") as file:
                    self._states[name].copy_(file.get_tensor(name))

    def replay(self, index: int) -> Replay | None:
        """If the recipe wants one. It copies a sample of the layer's input, so it comes before `observe`."""
        if Need.REPLAY not in self._stages.needs:
            return None
        tokens = REPLAYED_TOKENS * self._model.architecture.hidden_size // self._ranks.count
        return Replay(self._model, index, spread_rows(self.hidden, tokens), self._ranks)

    def observe(self, index: int, weights: dict[str, Tensor], sites: list[Site]) -> LayerStatistics:
        statistics = self._observer.observe(self._model.layer(index, weights), self.hidden, sites)
        self._save(index + 1)
        return statistics

    def settle(self, index: int, solved: Mapping[str, Weight]) -> None:
        """Take note of the layer as it will be written."""

    def head_inputs(self) -> Iterator[Tensor]:
        """Once every layer is done, pieces [n, H] of what the output head reads."""
        for rows in batches(self.hidden, self._model.device):
            yield self._model.head_inputs(self.hidden[rows]).flatten(0, 1)

    def fisher(self, index: int) -> dict[str, Tensor]:
        return load_file(fisher_file(self._folder, index)) if Need.FISHER in self._stages.needs else {}

    def forget(self, index: int) -> None:
        """Drop what any rank kept for a layer that will not be done again."""
        for rank in range(self._ranks.count):
            self._state_file(index, rank).unlink(missing_ok=True)
        fisher_file(self._folder, index).unlink(missing_ok=True)

    def _save(self, index: int) -> None:
        """Keep the streams as the input of that layer. The writing must be done before they next change."""
        if index in self._saved:
            self._writing.start(self._folder.write_tensors, self._state_file(index, self._ranks.rank), self._states)

    def _state_file(self, index: int, rank: int) -> Path:
        return self._folder.work / f"input-{index}-{rank}.safetensors"
