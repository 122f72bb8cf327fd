"""How closely candidates follow their source on the same tokens. Every model is streamed, so any size fits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.data.windows import Windows
from moequant.errors import MoequantError
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.progress import SILENT, Progress

_POSITIONS_AT_ONCE = 128  # bounds the fp32 logits


@dataclass(frozen=True)
class Fidelity:
    """Means over tokens. A sample's first position is left out: it is an attention sink, whose output nobody uses."""

    tokens: int
    kl: float  # KL(source ‖ candidate), nats
    kl_p99: float
    top1_agreement: float
    perplexity: float
    source_perplexity: float
    routing_agreement: list[float]  # for each MoE layer, the share of the source's choices that the candidate makes


@dataclass
class Trace:
    """One model's forward pass over some samples."""

    model: StreamedModel
    hidden: Tensor  # [rows, length, H], after the last layer
    choices: list[Tensor]  # for each MoE layer, [rows, length, k]

    @classmethod
    def of(cls, stored: StoredModel, ids: Tensor, device: torch.device, progress: Progress = SILENT) -> "Trace":
        model = StreamedModel(stored, device, fp32_routing=False)  # as stock engines run it
        architecture, hidden, choices = stored.architecture, model.embed(ids), []
        for index in progress.track(range(len(architecture.layers)), f"Running {stored.checkpoint.name}"):
            layer = model.layer(index)
            chosen: list[Tensor] = []
            if index in architecture.moe_layers:
                experts = layer.module.get_submodule(architecture.experts)
                experts.register_forward_pre_hook(
                    lambda _, inputs, chosen=chosen: chosen.append(inputs[1].short().cpu())
                )
            layer.advance(hidden)
            if chosen:
                choices.append(torch.cat(chosen).view(*ids.shape, -1))
            del layer  # before the next one is read
        return cls(model, hidden, choices)

    def log_probabilities(self, row: int, positions: slice) -> Tensor:
        return self.model.logits(self.hidden[row : row + 1, positions])[0].log_softmax(-1, dtype=torch.float32)


def require_comparable(source: StoredModel, candidate: StoredModel) -> None:
    if candidate.architecture.config.vocab_size != source.architecture.config.vocab_size:
        raise MoequantError(
            f"{candidate.checkpoint.name} was not made from {source.checkpoint.name}: their vocabularies differ"
        )


@torch.no_grad()
def measure_fidelity(
    source: StoredModel,
    candidates: Sequence[StoredModel],
    data: Sequence[Windows],
    device: torch.device,
    progress: Progress = SILENT,
) -> list[dict[str, Fidelity]]:
    """For each candidate, its fidelity on each data source."""
    for candidate in candidates:
        require_comparable(source, candidate)
    ids = torch.cat([windows.ids for windows in data])
    reference, *traces = [Trace.of(model, ids, device, progress) for model in (source, *candidates)]
    return compare_traces(reference, traces, data, progress)


def compare_traces(
    reference: Trace, traces: Sequence[Trace], data: Sequence[Windows], progress: Progress = SILENT
) -> list[dict[str, Fidelity]]:
    ids = torch.cat([windows.ids for windows in data])
    scores = torch.stack(
        [_score_row(reference, traces, row, ids[row]) for row in progress.track(range(len(ids)), "Comparing")]
    )
    results: list[dict[str, Fidelity]] = [{} for _ in traces]
    first = 0
    for windows in data:
        rows = slice(first, first := first + len(windows.ids))
        for number, trace in enumerate(traces):
            kl, agrees, loss, source_loss = scores[rows, number].transpose(0, 1)  # each [rows, length - 1]
            results[number][windows.source] = Fidelity(
                tokens=kl.numel(),
                kl=kl.mean().item(),
                kl_p99=kl.flatten().quantile(0.99).item(),
                top1_agreement=agrees.mean().item(),
                perplexity=loss[:, :-1].mean().exp().item(),  # the last position has no next token
                source_perplexity=source_loss[:, :-1].mean().exp().item(),
                routing_agreement=_routing_agreement(reference, trace, rows),
            )
    return results


def _score_row(reference: Trace, traces: Sequence[Trace], row: int, ids: Tensor) -> Tensor:
    """[candidates, 4, length - 1]: KL, whether the top token agrees, and both models' loss on the next token."""
    following = ids.roll(-1)[:, None].to(reference.model.device)
    scores = torch.empty(len(traces), 4, len(ids))
    for start in range(0, len(ids), _POSITIONS_AT_ONCE):
        positions = slice(start, start + _POSITIONS_AT_ONCE)
        expected = reference.log_probabilities(row, positions)
        probabilities, best = expected.exp(), expected.argmax(-1)
        for number, trace in enumerate(traces):
            actual = trace.log_probabilities(row, positions)
            losses = [-each.gather(1, following[positions])[:, 0] for each in (actual, expected)]
            agrees = actual.argmax(-1) == best
            kl = -actual.sub_(expected).mul_(probabilities).sum(-1)
            scores[number, :, positions] = torch.stack((kl, agrees, *losses))
    return scores[..., 1:]


def _routing_agreement(reference: Trace, trace: Trace, rows: slice) -> list[float]:
    same_experts = reference.model.architecture.num_experts == trace.model.architecture.num_experts
    if not same_experts or len(reference.choices) != len(trace.choices):
        return []
    return [
        (expected[rows, 1:, :, None] == actual[rows, 1:, None, :]).any(-1).float().mean().item()
        for expected, actual in zip(reference.choices, trace.choices, strict=True)
    ]
