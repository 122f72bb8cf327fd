"""--target-size: which schemes each part of a model may take, what they weigh, and the best that fit."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from moequant.algorithms.allocation import allocate
from moequant.checkpoint.schemes import Scheme
from moequant.errors import MoequantError
from moequant.footprint import folder_limit, language_model_size, packed_limit, plain_itemsize
from moequant.models.architecture import Architecture
from moequant.models.pruned import Pruned, prunable_counts
from moequant.models.stored import StoredModel
from moequant.plan import EXPERTS, HEAD, Plan, dense_width, expert_widths, fitting_groups, part_name, pruning
from moequant.sizes import format_minimum, format_size
from moequant.solver.sensitivity import Losses

_UNASKED_PRUNING = 0.5  # past this share, the user must ask for it with --prune
_SIDE_FILES = 50_000_000  # bytes; more than the tokenizers of the listed families take


@dataclass(frozen=True)
class Choice:
    """Parts that must share a scheme, since vLLM fuses them or transformers reads one scheme for all."""

    parts: Sequence[str]
    sizes: Mapping[Scheme | None, int]  # the first is the smallest


def choices(model: StoredModel, plan: Plan, from_config: bool = False) -> Iterator[Choice]:
    """With `from_config`, no weights are looked at."""
    assert plan.budget and plan.experts
    architecture, itemsize, fixed = model.architecture, model.checkpoint.dtype.itemsize, plan.budget.dense_bits
    itemsizes = itemsize, itemsize if from_config else plain_itemsize(model)

    def choice(
        parts: Sequence[str], shapes: Sequence[Sequence[int]], widths: set[float], bits: Sequence[int]
    ) -> Choice:
        groups = [size for size in fitting_groups(widths) if plan.recipe.group_size in ("auto", size)]
        # At 8 bits the error is too small for finer groups to matter.
        schemes = [Scheme(each, size) for each in bits if each < 16 for size in groups[: None if each == 4 else 1]]
        options = [*schemes, *([None] if 16 in bits or not schemes else [])]
        return Choice(parts, {each: sum(packed_limit(shape, each, *itemsizes) for shape in shapes) for each in options})

    width, hidden, layers = architecture.expert_width, architecture.hidden_size, architecture.moe_layers
    for shared in [[index] for index in layers] if plan.budget.mixed_experts else [layers]:
        shapes = [(3 * architecture.num_experts * len(shared), width, hidden)]
        parts, bits = [part_name(index, EXPERTS) for index in shared], sorted({plan.experts.bits, 8})
        yield choice(parts, shapes, expert_widths(architecture, plan.tp), bits)
    for index in range(len(architecture.layers)):
        known = architecture.dense_shapes(index)
        for modules in (site.readers for site in architecture.sites(index) if site.readers):
            parts = [part_name(index, module) for module in modules]
            widths = {dense_width(module, known[module][1], plan.tp) for module in modules}
            yield choice(parts, [known[module] for module in modules], widths, [fixed] if fixed else [4, 8, 16])
    if _head_can_be_packed(architecture):
        yield choice([HEAD], [(architecture.config.vocab_size, hidden)], {hidden}, [4, 8, 16])


def smallest_plan(model: StoredModel, plan: Plan) -> Plan:
    """With every part in its smallest scheme, and as few experts pruned as the budget needs."""
    assert plan.budget
    budget, counts = plan.budget.size, _counts(model.architecture, plan)

    def candidate(dropped: int) -> tuple[Plan, int]:
        written = Pruned(model, dropped) if dropped else model
        least = _with(pruning(plan, model.architecture, dropped), {}, list(choices(written, plan)))
        return least, folder_limit(written, least)

    if (least := candidate(counts[0]))[1] <= budget:
        return least[0]
    if (size := candidate(counts[-1])[1]) > budget:
        raise _too_small(model.architecture, plan, size)
    return candidate(counts[bisect.bisect_left(counts, True, 1, key=lambda n: candidate(n)[1] <= budget)])[0]


def require_possible(model: StoredModel, plan: Plan) -> None:
    """From the config alone, so that a hopeless budget costs no download."""
    assert plan.budget
    dropped = _counts(model.architecture, plan)[-1]
    written = Pruned(model, dropped) if dropped else model
    least = _with(plan, {}, list(choices(written, plan, from_config=True)))
    if (size := language_model_size(written.architecture, least, model.checkpoint.dtype.itemsize)) > plan.budget.size:
        refusal = _too_small(model.architecture, plan, int(1.005 * size) + _SIDE_FILES, ", by its config, about")
        raise MoequantError(f"{refusal}, plus any vision tower{'' if dropped else ' or multi-token-prediction layer'}")


def has_room_to_untie(model: StoredModel, plan: Plan) -> bool:
    """A rotation gives a tied model a second embedding. Those bytes buy more as finer schemes, so it comes last."""
    assert plan.budget
    known, architecture = list(choices(model, plan)), model.architecture
    finest = {}
    for each in known:
        packed = [scheme for scheme in each.sizes if scheme and (scheme.bits == 4 or EXPERTS not in each.parts[0])]
        finest[each.parts[0]] = packed[-1] if packed else next(iter(each.sizes))
    shape = architecture.config.vocab_size, architecture.hidden_size
    head = packed_limit(shape, None, model.checkpoint.dtype.itemsize, plain_itemsize(model))
    return folder_limit(model, _with(plan, finest, known)) + head <= plan.budget.size


def best_plan(model: StoredModel, plan: Plan, losses: Losses) -> Plan:
    """The plan with the least estimated divergence within the budget."""
    assert plan.budget
    known = list(choices(model, plan))
    options = [
        [
            (size, math.fsum(losses.get(part, {}).get(scheme, 0) for part in each.parts) if scheme else 0.0)
            for scheme, size in each.sizes.items()
        ]
        for each in known
    ]
    rest = folder_limit(model, _with(plan, {}, known)) - sum(each[0][0] for each in options)
    picks = allocate(options, plan.budget.size - rest)
    picked = {each.parts[0]: list(each.sizes)[pick] for each, pick in zip(known, picks, strict=True)}
    return _with(plan, picked, known)


def estimated_loss(plan: Plan, losses: Losses) -> float:
    schemes = {part: plan.chosen.get(part, plan.experts) for part in losses}
    return math.fsum(losses[part][scheme] for part, scheme in schemes.items() if scheme)


def _with(plan: Plan, picked: Mapping[str, Scheme | None], known: Sequence[Choice]) -> Plan:
    """`picked` is by a choice's first part. The other choices get their smallest scheme."""
    chosen = {part: picked.get(each.parts[0], next(iter(each.sizes))) for each in known for part in each.parts}
    experts = {part: scheme for part, scheme in chosen.items() if part.endswith(f".{EXPERTS}")}
    usual = Counter(experts.values()).most_common(1)[0][0]
    if len(set(experts.values())) == 1:
        chosen = {part: scheme for part, scheme in chosen.items() if part not in experts}
    return replace(plan, experts=usual, dense=None, chosen=chosen)


def _counts(architecture: Architecture, plan: Plan) -> Sequence[int]:
    if plan.budget and plan.budget.fixed_pruning:
        return [plan.dropped]
    return [count for count in prunable_counts(architecture) if count <= _UNASKED_PRUNING * architecture.num_experts]


def _head_can_be_packed(architecture: Architecture) -> bool:
    """A tied head is the embedding, which stays as it is, so a packed copy would only add bytes."""
    family = architecture.family
    return family.listed and not family.plain_head and not architecture.config.tie_word_embeddings


def _too_small(architecture: Architecture, plan: Plan, size: int, hedge: str = "") -> MoequantError:
    assert plan.budget
    dropped = _counts(architecture, plan)[-1]
    how = f", with {dropped} of each layer's {architecture.num_experts} experts pruned" if dropped else ""
    return MoequantError(
        f"--target-size {format_size(plan.budget.size)} is too small for {architecture.name}; the smallest that works "
        f"is{hedge} {format_minimum(size)}{how}"
    )
