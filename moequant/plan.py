"""What a run will do, settled from the config alone, so that a bad request fails before any weight is fetched."""

import math
from dataclasses import dataclass

from moequant.checkpoint.auto_formats import AutoFormat, Awq, Gptq
from moequant.checkpoint.formats import FORMAT, FORMATS, Format, Scheme
from moequant.errors import MoequantError
from moequant.models.architecture import Architecture
from moequant.models.families import STREAM_WRITERS
from moequant.recipe import GROUP_SIZES, Recipe

DEFAULT_SEQ_LEN = 512
_TOKENS_PER_CHANNEL = 8  # for the average expert; below this its Hessian is mostly noise
_TOKEN_RANGE = (8_192, 1_048_576)  # the default budget stays within this
_TOKEN_LIMIT = 1 << 26


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    experts: Scheme
    dense: Scheme | None
    tp: int
    samples: int
    seq_len: int
    format: Format


def make_plan(
    architecture: Architecture,
    recipe: Recipe,
    tp: int = 1,
    samples: int | None = None,
    seq_len: int | None = None,
    format: str = FORMAT.name,
) -> Plan:
    if format not in FORMATS:
        raise MoequantError(f"--format must be {' or '.join(FORMATS)}, not {format!r}")
    for flag, value, least in (("--tp", tp, 1), ("--samples", samples, 1), ("--seq-len", seq_len, 2)):
        if value is not None and value < least:
            raise MoequantError(f"{flag} must be at least {least}, not {value}")
    context = getattr(architecture.config, "max_position_embeddings", None) or math.inf
    seq_len = seq_len or int(min(DEFAULT_SEQ_LEN, context))
    if seq_len > context:
        raise MoequantError(f"--seq-len {seq_len} is longer than the model's context of {context}")
    samples = samples or math.ceil(token_budget(architecture) / seq_len)
    if samples * seq_len > _TOKEN_LIMIT:
        raise MoequantError(f"{samples} samples of {seq_len} tokens are past the limit of {_TOKEN_LIMIT:,} tokens")

    widths = {architecture.hidden_size, architecture.expert_width / tp}
    experts = Scheme(4, _group_size(recipe, widths, "the experts", tp))
    if (heads := architecture.config.num_attention_heads) % tp:
        raise MoequantError(f"--tp {tp} does not divide the model's {heads} attention heads")
    dense, layout = _dense_scheme(architecture, recipe, tp), FORMATS[format]
    if isinstance(layout, AutoFormat):
        _require_loadable(layout, architecture, dense)
        if dense:  # these formats have one group size, and the smaller of two divides the larger
            experts = dense = Scheme(4, min(experts.group_size, dense.group_size))
    return Plan(recipe, experts, dense, tp, samples, seq_len, layout)


def token_budget(architecture: Architecture) -> int:
    """The default number of calibration tokens."""
    tokens = _TOKENS_PER_CHANNEL * architecture.hidden_size * architecture.num_experts // architecture.top_k
    return min(max(tokens, _TOKEN_RANGE[0]), _TOKEN_RANGE[1])


def _dense_scheme(architecture: Architecture, recipe: Recipe, tp: int) -> Scheme | None:
    if recipe.dense_bits == 16:
        return None
    if not architecture.family.listed:
        raise MoequantError(f"only the experts of {architecture.family.name} can be quantized; use --dense-bits 16")
    widths = {
        shape[1] / (tp if module.endswith(STREAM_WRITERS) else 1)  # those are split along their groups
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
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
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
