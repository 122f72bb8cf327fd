"""--target-size: which schemes each part of a model may take, what they weigh, and the best that fit."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from moequant.algorithms.allocation import allocate
from moequant.errors import MoequantError
from moequant.formats.compressed_tensors import is_misread_in_silence
from moequant.formats.targets import HEAD, Part
from moequant.models.pruned import Pruned, prunable_counts
from moequant.models.source import ModelSource
from moequant.models.written import takes_packed_head
from moequant.planning.footprint import folder_limit, language_model_size, size_limits
from moequant.planning.plan import Losses, Plan, dense_parts, expert_parts, fitting_groups, pruning
from moequant.recipe import GROUP_SIZES
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.scheme import Scheme
from moequant.system.sizes import format_minimum, format_size

_INT8 = {IntegerScheme(8, size) for size in GROUP_SIZES}
_SIDE_FILES = 50_000_000  # bytes; more than the tokenizers of the listed families take


@dataclass(frozen=True)
class Choice:
    """Parts that must share a scheme, since vLLM fuses them or transformers reads one scheme for all."""

    parts: Sequence[Part]
    sizes: Mapping[Scheme | None, int]  # the first is the smallest


def choices(model: ModelSource, plan: Plan, from_config: bool = False) -> Iterator[Choice]:
    """With `from_config`, no weights are looked at."""
    assert plan.budget
    architecture, limits, fixed = model.architecture, size_limits(model, plan, from_config), plan.budget.dense_bits

    def choice(parts: Sequence[Part], bits: Sequence[int]) -> Choice:
        groups = [size for size in fitting_groups(parts, plan.tp) if plan.recipe.group_size in ("auto", size)]
        by_bits = {4: groups, 8: groups[:1], 16: []}  # at 8 bits the error is too small for finer groups to matter
        schemes = [IntegerScheme(each, size) for each in bits for size in by_bits[each]]
        options = [*schemes, *([None] if 16 in bits or not schemes else [])]
        return Choice(parts, {each: sum(limits.of_part(part, each) for part in parts) for each in options})

    experts = expert_parts(architecture)
    for parts in [[part] for part in experts] if plan.budget.mixed_experts else [experts]:
        yield choice(parts, sorted({plan.recipe.expert_bits, 8}))
    for parts in dense_parts(architecture):
        yield choice(parts, [fixed] if fixed else [4, 8, 16])
    # A tied head is the embedding, which stays as it is, so a packed copy would only add bytes.
    if takes_packed_head(architecture) and not model.is_tied:
        yield choice([replace(HEAD, shape=(architecture.config.vocab_size, architecture.hidden_size))], [4, 8, 16])


def smallest_plan(model: ModelSource, plan: Plan) -> Plan:
    """With every part in its smallest scheme. Fails if even that is over the budget."""
    return _least(model, plan, folder_limit, from_config=False)


def require_possible(model: ModelSource, plan: Plan) -> None:
    """From the config alone, so that a hopeless budget costs no download."""

    def size(written: ModelSource, least: Plan) -> int:
        return language_model_size(written.architecture, least, model.checkpoint.dtype.itemsize)

    _least(model, plan, size, from_config=True)


def has_room_to_untie(model: ModelSource, plan: Plan) -> bool:
    """A rotation gives a tied model a second embedding. Those bytes buy more as finer schemes, so it comes last."""
    assert plan.budget
    known = list(choices(model, plan))
    finest = {}
    for each in known:
        packed = [scheme for scheme in each.sizes if scheme and not (scheme in _INT8 and each.parts[0].is_experts)]
        finest[each.parts[0]] = packed[-1] if packed else next(iter(each.sizes))
    head = size_limits(model, plan).of_plain_head()
    return folder_limit(model, _with(plan, finest, known)) + head <= plan.budget.size


def best_plan(model: ModelSource, plan: Plan, losses: Losses) -> Plan:
    """The plan with the least estimated divergence within the budget."""
    known = list(choices(model, plan))
    best = _allocated(model, plan, losses, known)
    if _is_misread(best):
        best = _allocated(model, plan, losses, [_without_dense_8_bits(each) for each in known])
    if _is_misread(best):
        raise MoequantError(
            "transformers would misread this model's 8-bit matrices beside a 4-bit head; drop --dense-bits"
        )
    return best


def _allocated(model: ModelSource, plan: Plan, losses: Losses, known: Sequence[Choice]) -> Plan:
    assert plan.budget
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
    return math.fsum(losses[part][scheme] for part in losses if (scheme := plan.schemes[part]))


def _is_misread(plan: Plan) -> bool:
    dense = [(scheme, part.shape[1]) for part, scheme in plan.schemes.items() if scheme and not part.is_experts]
    return is_misread_in_silence(dense)


def _without_dense_8_bits(choice: Choice) -> Choice:
    sizes = {scheme: size for scheme, size in choice.sizes.items() if scheme not in _INT8}
    return replace(choice, sizes=sizes) if sizes and not choice.parts[0].is_experts else choice


def _with(plan: Plan, picked: Mapping[Part, Scheme | None], known: Sequence[Choice]) -> Plan:
    """`picked` is by a choice's first part. The other choices get their smallest scheme."""
    schemes = {part: picked.get(each.parts[0], next(iter(each.sizes))) for each in known for part in each.parts}
    return replace(plan, schemes=schemes)


def _least(model: ModelSource, plan: Plan, measure: Callable[[ModelSource, Plan], int], from_config: bool) -> Plan:
    """The smallest plan, if it fits. If not, the refusal gives its size and the flags that go lower."""
    assert plan.budget
    architecture, budget = model.architecture, plan.budget

    def smallest(plan: Plan, dropped: int) -> tuple[Plan, int]:
        written = Pruned(model, dropped) if dropped else model
        least = _with(pruning(plan, architecture, dropped), {}, list(choices(written, plan, from_config)))
        return least, measure(written, least)

    def size(plan: Plan, dropped: int) -> int:
        measured = smallest(plan, dropped)[1]
        return int(1.005 * measured) + _SIDE_FILES if from_config else measured

    if (least := smallest(plan, plan.dropped))[1] <= budget.size:
        return least[0]
    current, total, ways = size(plan, plan.dropped), architecture.num_experts, []
    freed = {
        "--expert-bits 4": replace(plan, recipe=plan.recipe.overridden(expert_bits=4)),
        "--dense-bits 4": replace(plan, budget=replace(budget, dense_bits=None)),
        "a larger --group-size": replace(plan, recipe=replace(plan.recipe, group_size="auto")),
        "--tp 1": replace(plan, tp=1),
    }
    for flag, other in freed.items():
        if (lower := size(other, plan.dropped)) < 0.999 * current:
            ways.append(f"{flag} reaches {format_minimum(lower)}")
    if counts := [count for count in prunable_counts(architecture) if count > plan.dropped]:
        count = counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=lambda n: size(plan, n) <= budget.size)]
        ways.append(
            f"--prune {count / total:.4g} reaches {format_minimum(size(plan, count))}, but costs far more accuracy "
            "than rounding"
        )
    message = (
        f"--target-size {format_size(budget.size)} is too small for {architecture.name}; the smallest that works is"
    )
    message += f"{', by its config, about' * from_config} {format_minimum(current)}"
    message += f", with {plan.dropped} of each layer's {total} experts pruned" * bool(plan.dropped)
    if from_config:
        message += f", plus any vision tower{'' if plan.dropped else ' or multi-token-prediction layer'}"
    raise MoequantError(message + f"; to go lower, {'; '.join(ways)}" * bool(ways))
