"""What a run will do, settled from the config alone, so that a bad request fails before any weight is fetched."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moequant.data.windows import window_length
from moequant.errors import MoequantError
from moequant.formats.auto_formats import AwqFormat, GptqFormat
from moequant.formats.base import Format
from moequant.formats.compressed_tensors import FORMAT
from moequant.formats.registry import FORMATS
from moequant.formats.targets import EXPERTS, HEAD, Part, scheme_record
from moequant.models.architecture import Architecture
from moequant.models.families import OUTPUT_PROJECTIONS
from moequant.models.pruned import experts_to_drop
from moequant.recipe import GROUP_SIZES, Recipe, Refit, Stages
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.scheme import Scheme
from moequant.system.sizes import parse_size

Losses = dict[Part, dict[Scheme, float]]
_TOKENS_PER_CHANNEL = 8  # for the average expert; below this its Hessian is mostly noise
_TOKEN_RANGE = (8_192, 1_048_576)  # the default budget stays within this
_TOKEN_LIMIT = 1 << 26


@dataclass(frozen=True)
class Budget:
    size: int  # bytes of the whole output folder
    mixed_experts: bool = False  # their scheme may differ by layer
    dense_bits: int | None = None  # if the user has fixed them


@dataclass(frozen=True)
class Plan:
    """A part whose scheme is None or missing stays in 16 bits."""

    recipe: Recipe
    schemes: Mapping[Part, Scheme | None]
    tp: int
    samples: int
    seq_len: int
    format: Format
    dropped: int = 0  # experts pruned from each layer
    budget: Budget | None = None
    source_names: tuple[str, ...] = ()  # of the data, as the manifest will give them; a budget must leave room

    def scheme(self, index: int, module: str) -> Scheme | None:
        return self.schemes.get(Part(index, module))

    @property
    def experts(self) -> Scheme | None:
        """Their scheme in most layers."""
        return Counter(scheme for part, scheme in self.schemes.items() if part.is_experts).most_common(1)[0][0]

    @property
    def head(self) -> Scheme | None:
        return self.schemes.get(HEAD)

    @property
    def quantizes_dense(self) -> bool:
        return any(scheme for part, scheme in self.schemes.items() if part != HEAD and not part.is_experts)

    def scheme_records(self) -> dict[str, Any]:
        """The manifest's `schemes`. Single parts are named only with a budget, and experts only if they differ."""
        experts, dense = self.experts, {part: scheme for part, scheme in self.schemes.items() if not part.is_experts}
        if not self.budget:
            return {"experts": scheme_record(experts), "dense": scheme_record(next(iter(dense.values()), None))}
        is_mixed = any(scheme != experts for part, scheme in self.schemes.items() if part.is_experts)
        parts = {str(part): scheme_record(scheme) for part, scheme in (self.schemes if is_mixed else dense).items()}
        return {"experts": scheme_record(experts), "dense": None} | ({"parts": parts} if parts else {})

    @property
    def needs_data(self) -> bool:
        return self.recipe.needs_data or bool(self.budget)


def make_budget(size: str | int | None, mixed_experts: bool, recipe: Recipe, dense_bits: int | None) -> Budget | None:
    """`dense_bits` is the flag's value. A recipe's own counts as fixed only if it is not the default."""
    if size is None:
        if mixed_experts:
            raise MoequantError("--mixed-experts widens the choices of --target-size; give that too")
        return None
    fixed = recipe.dense_bits if dense_bits or recipe.dense_bits < 16 else None
    return Budget(parse_size(size, "--target-size"), mixed_experts, fixed)


def make_plan(
    architecture: Architecture,
    recipe: Recipe,
    tp: int = 1,
    samples: int | None = None,
    seq_len: int | None = None,
    format: str = FORMAT.name,
    budget: Budget | None = None,
) -> Plan:
    if format not in FORMATS:
        raise MoequantError(f"--format must be {' or '.join(FORMATS)}, not {format!r}")
    if budget and not FORMATS[format].mixes_schemes:
        raise MoequantError(f"--target-size mixes schemes, and --format {format} holds only one; drop either")
    if budget and recipe.expert_bits == 16:
        raise MoequantError("--target-size chooses among 4- and 8-bit experts; drop it, or --expert-bits 16")
    for flag, value in (("--tp", tp), ("--samples", samples)):
        if value is not None and value < 1:
            raise MoequantError(f"{flag} must be at least 1, not {value}")
    seq_len = window_length(architecture, seq_len)
    samples = samples or math.ceil(token_budget(architecture) / seq_len)
    if samples * seq_len > _TOKEN_LIMIT:
        raise MoequantError(f"{samples} samples of {seq_len} tokens are past the limit of {_TOKEN_LIMIT:,} tokens")

    recipe = _settled(recipe)
    dropped = experts_to_drop(architecture, recipe.stages.prune.fraction) if recipe.stages.prune else 0
    schemes = _uniform(expert_parts(architecture), recipe.expert_bits, recipe, "the experts", tp)
    if (heads := architecture.config.num_attention_heads) % tp:
        raise MoequantError(f"--tp {tp} does not divide the model's {heads} attention heads")
    if recipe.dense_bits < 16 and not architecture.family.listed:
        raise MoequantError(f"only the experts of {architecture.family.name} can be quantized; use --dense-bits 16")
    dense = [part for fused in dense_parts(architecture) for part in fused]
    schemes |= _uniform(dense, recipe.dense_bits, recipe, "the dense matrices (--dense-bits)", tp)
    _require_loadable(layout := FORMATS[format], architecture, schemes)
    if not layout.mixes_schemes:  # the smaller of two group sizes divides the larger
        finest = min(filter(None, schemes.values()), key=lambda scheme: scheme.group_size)
        schemes = {part: scheme and finest for part, scheme in schemes.items()}
    return Plan(recipe, schemes, tp, samples, seq_len, layout, dropped, budget)


def expert_parts(architecture: Architecture) -> list[Part]:
    shape = architecture.hidden_size, architecture.expert_width
    return [Part(index, EXPERTS, shape) for index in architecture.moe_layers]


def dense_parts(architecture: Architecture) -> Iterator[list[Part]]:
    """Together, those that read one input. Engines fuse them."""
    for index, spec in enumerate(architecture.specs):
        shapes = architecture.dense_shapes(index)
        yield from ([Part(index, name, shapes[name]) for name in site.linears] for site in spec.sites if site.linears)


def pruning(plan: Plan, architecture: Architecture, dropped: int) -> Plan:
    """The plan with that many experts dropped from each layer."""
    if dropped == plan.dropped:
        return plan
    return replace(plan, recipe=_settled(plan.recipe.overridden(dropped / architecture.num_experts)), dropped=dropped)


def fitting_groups(parts: Sequence[Part], tp: int) -> list[int]:
    """The group sizes that suit all these parts, from the largest."""
    return [size for size in GROUP_SIZES if all(width % size == 0 for width in _widths(parts, tp))]


def token_budget(architecture: Architecture) -> int:
    """The default number of calibration tokens."""
    tokens = _TOKENS_PER_CHANNEL * architecture.hidden_size * architecture.num_experts // architecture.top_k
    return min(max(tokens, _TOKEN_RANGE[0]), _TOKEN_RANGE[1])


def _settled(recipe: Recipe) -> Recipe:
    """With the stages that will run, and no others."""
    prune = recipe.stages.prune if recipe.stages.prune and recipe.stages.prune.fraction else None
    refit = recipe.stages.refit or (Refit() if prune and prune.refit else None)
    if recipe.expert_bits < 16:
        return recipe.with_stages(prune=prune, refit=refit)
    if not prune or recipe.dense_bits < 16:
        raise MoequantError("--expert-bits 16 is for pruning alone: give --prune, and no --dense-bits")
    return recipe.with_stages(**vars(Stages(prune=prune, refit=refit)))


def _widths(parts: Sequence[Part], tp: int) -> set[float]:
    """What groups must divide. vLLM splits an output projection along them, and the experts' down too."""
    is_split = {part: part.is_experts or part.module.endswith(OUTPUT_PROJECTIONS) for part in parts}
    widths = {part.shape[1] / (tp if is_split[part] else 1) for part in parts}
    return widths | {part.shape[0] for part in parts if part.is_experts}  # the columns of gate and up


def _require_loadable(layout: Format, architecture: Architecture, schemes: Mapping[Part, Scheme | None]) -> None:
    family, flag = architecture.family, f"--format {layout.name}"
    for part, scheme in schemes.items():
        if refusal := layout.refusal(part, scheme):
            raise MoequantError(f"{flag} {refusal}")
    if isinstance(layout, AwqFormat) and not family.listed:
        raise MoequantError(
            f"{flag} must name every module that stays in 16 bits, and what engines call those of {family.name} is "
            "not known; use gptq or the default format"
        )
    if isinstance(layout, GptqFormat) and family.misrouted_in_gptq:
        raise MoequantError(f"vLLM on a CPU would route {family.name} wrongly in {flag}; use awq or the default format")
    has_dense = any(scheme for part, scheme in schemes.items() if not part.is_experts)
    if family.reordered_heads and isinstance(layout, AwqFormat | GptqFormat) and has_dense:
        raise MoequantError(
            f"vLLM would misread the attention of {family.name} in {flag}; use --dense-bits 16 or the default format"
        )


def _uniform(parts: Sequence[Part], bits: int, recipe: Recipe, what: str, tp: int) -> dict[Part, Scheme | None]:
    """One scheme for all: in the recipe's group size, or the largest that fits."""
    fitting = fitting_groups(parts, tp)
    if (wanted := [size for size in fitting if recipe.group_size in ("auto", size)]) or bits == 16:
        return dict.fromkeys(parts, IntegerScheme(bits, wanted[0]) if bits < 16 else None)
    shapes = f"{what}, whose widths are {', '.join(f'{width:g}' for width in sorted(_widths(parts, tp)))}"
    shapes += f" at --tp {tp}" if tp > 1 else ""
    if fitting:
        raise MoequantError(f"groups of {recipe.group_size} do not fit {shapes}; use {' or '.join(map(str, fitting))}")
    advice = "; use a smaller --tp (vLLM's --enable-expert-parallel keeps experts whole)" if tp > 1 else ""
    raise MoequantError(f"no group size (32, 64 or 128) fits {shapes}{advice}")
