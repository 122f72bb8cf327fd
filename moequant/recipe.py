"""Recipes: the validated, frozen settings of a run. docs/recipes.md explains each."""

from dataclasses import asdict, dataclass, replace
from enum import Flag, auto
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, with_config

from moequant.errors import MoequantError
from moequant.system.options import flag
from moequant.system.validation import described, validate
from moequant.system.yaml_files import YamlFiles

RECIPES = YamlFiles("recipe", "recipes")
RECIPE_FORMAT = 1
GROUP_SIZES = (128, 64, 32)


def _one_of(*choices: Any) -> PlainValidator:
    """Quoted or not, in either case."""
    spelled = {str(choice).lower(): choice for choice in choices}

    def choose(value: Any) -> Any:
        if isinstance(value, list | dict) or (word := str(value).strip().lower()) not in spelled:
            raise ValueError(f"must be {' or '.join(spelled)}")
        return spelled[word]

    return PlainValidator(choose)


def _between(low: float, high: float, noun: str = "a number") -> Any:
    """Text counts too, since YAML reads 1e-2 as that. True and false do not."""
    read = BeforeValidator(lambda value: None if isinstance(value, bool) else float(value))
    return Field(ge=low, le=high), read, described(f"{noun} from {low} to {high}")


def _with_defaults(stages: Any) -> Any:
    """YAML gives None for a stage that is named and left at its defaults."""
    if isinstance(stages, dict):
        return {name: {} if settings is None else settings for name, settings in stages.items()}
    return {} if stages is None else stages


Switch = Annotated[bool, _one_of(True, False)]
Exponent = Annotated[float, *_between(0, 1)]
Steps = Annotated[int, *_between(1, 100, "a whole number")]


class Need(Flag):
    """What a stage's settings ask of calibration, in `needs`. A run makes room for it, too."""

    HESSIANS = auto()  # of the inputs of every matrix that is quantized
    FISHER = auto()  # of their outputs, from a backward pass
    REPLAY = auto()  # a sample of the layer's input, to run again
    SOURCE_STREAM = auto()  # the source's residual stream, beside that of the model as it is written


@dataclass(frozen=True)
class Rotate:
    needs = Need(0)
    values: Switch = True  # within each attention head, between v_proj and o_proj
    residual: Switch = False
    by_gain: Switch = False  # mix only those channels of the residual stream that the norms weigh alike
    seed: Annotated[int, *_between(0, 2**31, "a whole number")] = 0


@dataclass(frozen=True)
class Prune:
    needs = Need.SOURCE_STREAM
    fraction: Annotated[float, *_between(0, 0.75)] = 0.25
    score: Annotated[str, _one_of("energy", "reap")] = "energy"
    refit: Switch = True  # turns the stage `refit` on


@dataclass(frozen=True)
class Refit:
    needs = Need.SOURCE_STREAM
    # The damping is this × a matrix's inputs / its tokens.
    shrinkage: Annotated[float, *_between(0.001, 100_000)] = 80.0


@dataclass(frozen=True)
class Gradients:
    needs = Need.FISHER
    # Times the hidden size: how much of the data the backward pass uses.
    tokens_per_channel: Annotated[int, *_between(1, 1024, "a whole number")] = 8
    damping: Annotated[float, *_between(0.001, 100)] = 0.03


@dataclass(frozen=True)
class Awq:
    """Scales of the form activation^a / weight^b are tried, for a and b in even steps from zero."""

    needs = Need.HESSIANS
    activation_exponent: Exponent = 0.25
    activation_steps: Steps = 2
    weight_exponent: Exponent = 1.0
    weight_steps: Steps = 2
    per_expert: Switch = True
    sort_neurons: Switch = True


@dataclass(frozen=True)
class Gptq:
    act_order: Switch = True
    damping: Annotated[float, *_between(0, 100)] = 0.05
    shrinkage: Annotated[float, *_between(0, 1000)] = 4.0  # adds this × hidden size / tokens to the damping
    weigh_tokens: Switch = True
    refit_writers: Switch = False  # o_proj and dense down projections, to the rounded matrices before them

    @property
    def needs(self) -> Need:
        return Need.HESSIANS | Need.REPLAY if self.refit_writers else Need.HESSIANS


@dataclass(frozen=True)
class Stages:
    """A stage runs if the recipe names it. They always run in this order."""

    rotate: Rotate | None = None
    gradients: Gradients | None = None
    prune: Prune | None = None
    refit: Refit | None = None
    awq: Awq | None = None
    gptq: Gptq | None = None

    def __post_init__(self) -> None:
        if self.gradients and not self.gptq:
            raise MoequantError("the stage `gradients` serves the stage `gptq`; add that one too")

    @property
    def needs(self) -> Need:
        return reduce(or_, (stage.needs for stage in vars(self).values() if stage), Need(0))

    def fisher_tokens(self, hidden_size: int) -> int:
        """How many tokens the backward pass takes."""
        return (self.gradients or Gradients()).tokens_per_channel * hidden_size if Need.FISHER in self.needs else 0


@with_config(extra="forbid")
@dataclass(frozen=True)
class Recipe:
    format: Annotated[int, _one_of(RECIPE_FORMAT)] = RECIPE_FORMAT
    description: Annotated[str, BeforeValidator(lambda text: "" if text is None else text)] = ""
    group_size: Annotated[int | str, _one_of("auto", *GROUP_SIZES)] = "auto"
    expert_bits: Annotated[int, _one_of(4, 8, 16)] = 4
    dense_bits: Annotated[int, _one_of(16, 8, 4)] = 16
    scales: Annotated[str, _one_of("search", "absmax")] = "search"
    stages: Annotated[Stages, BeforeValidator(_with_defaults)] = Stages()

    @property
    def needs_data(self) -> bool:
        return bool(self.stages.needs)

    def overridden(self, prune: float | None = None, **settings: Any) -> "Recipe":
        """With those of the settings that are not None, which come from the command line."""
        kinds = Recipe.__annotations__
        given = {name: validate(kinds[name], new, flag(name)) for name, new in settings.items() if new is not None}
        recipe = replace(self, **given)
        if prune is None:
            return recipe
        fraction = validate(Prune.__annotations__["fraction"], prune, "--prune")
        return recipe.with_stages(prune=replace(self.stages.prune or Prune(), fraction=fraction))

    def with_stages(self, **stages: Any) -> "Recipe":
        return replace(self, stages=replace(self.stages, **stages))

    def as_dict(self) -> dict[str, Any]:
        """Every setting, in the layout of a recipe file."""
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})


def load_recipe(name: str | Path) -> Recipe:
    return RECIPES.load(name, lambda content: validate(Recipe, content, "the recipe"))
