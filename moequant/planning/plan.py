"""What a run will do, settled from the config alone, so that a bad request fails before any weight is fetched."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moequant.data.windows import window_length
from moequant.errors import MoequantError
from moequant.formats.auto_formats import AutoFormat, Awq, Gptq
from moequant.formats.compressed_tensors import FORMAT, FORMATS, Format, Scheme
from moequant.models.architecture import Architecture
from moequant.models.families import OUTPUT_PROJECTIONS
from moequant.models.pruned import experts_to_drop
from moequant.recipe import GROUP_SIZES, Recipe, Refit, Stages
from moequant.system.sizes import parse_size

HEAD, EXPERTS = "lm_head", "experts"
Losses = dict[str, dict[Scheme, float]]  # by `part_name` of a module, or HEAD
_TOKENS_PER_CHANNEL = 8  # for the average expert; below this its Hessian is mostly noise
_TOKEN_RANGE = (8_192, 1_048_576)  # the default budget stays within this
_TOKEN_LIMIT = 1 << 26


def part_name(index: int, module: str) -> str:
    """What `Plan.chosen` and the manifest call a dense module of a layer, or its EXPERTS."""
    return f"layers.{index}.{module}"


@dataclass(frozen=True)
class Budget:
    size: int  # bytes of the whole output folder
    mixed_experts: bool = False  # their scheme may differ by layer
    dense_bits: int | None = None  # if the user has fixed them


@dataclass(frozen=True)
class Plan:
    """A scheme of None means 16 bits."""

    recipe: Recipe
    experts: Scheme | None
    dense: Scheme | None
    tp: int
    samples: int
    seq_len: int
    format: Format
    dropped: int = 0  # experts pruned from each layer
    budget: Budget | None = None
    chosen: Mapping[str, Scheme | None] = field(default_factory=dict)  # for a budget; these override the two above
    source_names: tuple[str, ...] = ()  # of the data, as the manifest will give them; a budget must leave room

    def scheme(self, index: int, module: str) -> Scheme | None:
        return self.chosen.get(part_name(index, module), self.experts if module == EXPERTS else self.dense)

    @property
    def head(self) -> Scheme | None:
        return self.chosen.get(HEAD)

    @property
    def quantizes_dense(self) -> bool:
        chosen = (scheme for name, scheme in self.chosen.items() if name != HEAD and not name.endswith(f".{EXPERTS}"))
        return bool(self.dense) or any(chosen)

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
    if budget and format != FORMAT.name:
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
    experts = None
    if recipe.expert_bits < 16:
        experts = Scheme(recipe.expert_bits, _group_size(recipe, expert_widths(architecture, tp), "the experts", tp))
    if (heads := architecture.config.num_attention_heads) % tp:
        raise MoequantError(f"--tp {tp} does not divide the model's {heads} attention heads")
    dense, layout = _dense_scheme(architecture, recipe, tp), FORMATS[format]
    if isinstance(layout, AutoFormat):
        if not experts or experts.bits != 4:
            raise MoequantError(f"--format {format} holds 4-bit experts only; use the default format")
        _require_loadable(layout, architecture, dense)
        if dense:  # these formats have one group size, and the smaller of two divides the larger
            experts = dense = Scheme(4, min(experts.group_size, dense.group_size))
    return Plan(recipe, experts, dense, tp, samples, seq_len, layout, dropped, budget)


def pruning(plan: Plan, architecture: Architecture, dropped: int) -> Plan:
    """The plan with that many experts dropped from each layer."""
    if dropped == plan.dropped:
        return plan
    return replace(plan, recipe=_settled(plan.recipe.overridden(dropped / architecture.num_experts)), dropped=dropped)


def expert_widths(architecture: Architecture, tp: int) -> set[float]:
    """What the experts' groups must divide."""
    return {architecture.hidden_size, architecture.expert_width / tp}


def dense_width(module: str, columns: int, tp: int) -> float:
    """What a dense matrix's groups must divide. vLLM splits one that writes to the stream along its groups."""
    return columns / (tp if module.endswith(OUTPUT_PROJECTIONS) else 1)


def fitting_groups(widths: set[float]) -> list[int]:
    """From the largest."""
    return [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]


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


def _dense_scheme(architecture: Architecture, recipe: Recipe, tp: int) -> Scheme | None:
    if recipe.dense_bits == 16:
        return None
    if not architecture.family.listed:
        raise MoequantError(f"only the experts of {architecture.family.name} can be quantized; use --dense-bits 16")
    widths = {
        dense_width(module, shape[1], tp)
        for index in range(len(architecture.layers))
        for module, shape in architecture.dense_shapes(index).items()
    }
    return Scheme(recipe.dense_bits, _group_size(recipe, widths, "the dense matrices (--dense-bits)", tp))


def _require_loadable(layout: AutoFormat, architecture: Architecture, dense: Scheme | None) -> None:
    family, flag = architecture.family, f"--format {layout.name}"
    if isinstance(layout, Awq) and not family.listed:
        raise MoequantError(
            f"{flag} must name every module that stays in 16 bits, and what engines call those of {family.name} is "
            "not known; use gptq or the default format"
        )
    if isinstance(layout, Gptq) and family.misrouted_in_gptq:
        raise MoequantError(
            f"vLLM on a processor would route {family.name} wrongly in {flag}; use awq or the default format"
        )
    if not dense:
        return
    if dense.bits != 4:
        raise MoequantError(f"{flag} has one width for all matrices; use --dense-bits 4 or 16, or the default format")
    if family.reordered_heads:
        raise MoequantError(
            f"vLLM would misread the attention of {family.name} in {flag}; use --dense-bits 16 or the default format"
        )
    for index in range(len(architecture.layers)):
        for module, (rows, _) in architecture.dense_shapes(index).items():
            if rows % layout.row_multiple:
                raise MoequantError(
                    f"{flag} needs a multiple of {layout.row_multiple} rows, and {module} has {rows}; use "
                    "--dense-bits 16 or the default format"
                )


def _group_size(recipe: Recipe, widths: set[float], what: str, tp: int) -> int:
    """The recipe's group size, or the largest that divides every width."""
    fitting = fitting_groups(widths)
    if fitting and recipe.group_size == "auto":
        return fitting[0]
    if recipe.group_size in fitting:
        return int(recipe.group_size)
    shapes = f"{what}, whose widths are {', '.join(f'{width:g}' for width in sorted(widths))}"
    shapes += f" at --tp {tp}" if tp > 1 else ""
    if fitting:
        raise MoequantError(f"groups of {recipe.group_size} do not fit {shapes}; use {' or '.join(map(str, fitting))}")
    advice = "; use a smaller --tp (vLLM's --enable-expert-parallel keeps experts whole)" if tp > 1 else ""
    raise MoequantError(f"no group size (32, 64 or 128) fits {shapes}{advice}")
