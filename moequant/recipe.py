"""Recipes: the validated, frozen settings of a run. docs/recipes.md explains each."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from moequant.errors import MoequantError, nearest
from moequant.system.options import flag

DEFAULT_RECIPE = "per-expert-awq"
RECIPE_FORMAT = 1
GROUP_SIZES = (128, 64, 32)
_FILE_LIMIT = 64_000  # bytes
# The wheel carries the recipes inside the package; a checkout has them beside it.
_BUILT_IN = next(path for parent in Path(__file__).parents[:2] if (path := parent / "recipes").is_dir())


def _one_of(default: Any, *others: Any) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


def _between(default: float, low: float, high: float) -> Any:
    """A number, which must be whole if the default is an int."""
    return field(default=default, metadata={"range": (low, high)})


def _section(kind: type, default: Any = None) -> Any:
    return field(default=default, metadata={"section": kind})


@dataclass(frozen=True)
class Rotate:
    values: bool = _one_of(True, False)  # within each attention head, between v_proj and o_proj
    residual: bool = _one_of(False, True)
    by_gain: bool = _one_of(False, True)  # mix only those channels of the stream that the norms weigh alike
    seed: int = _between(0, 0, 2**31)


@dataclass(frozen=True)
class Prune:
    fraction: float = _between(0.25, 0, 0.75)
    score: str = _one_of("energy", "reap")
    refit: bool = _one_of(True, False)  # turns the stage `refit` on


@dataclass(frozen=True)
class Refit:
    shrinkage: float = _between(80.0, 0.001, 100_000)  # the damping is this × a matrix's inputs / its tokens


@dataclass(frozen=True)
class Gradients:
    tokens_per_channel: int = _between(8, 1, 1024)  # times the hidden size: how much of the data the backward pass uses
    damping: float = _between(0.03, 0.001, 100)


@dataclass(frozen=True)
class Awq:
    """Scales of the form activation^a / weight^b are tried, for a and b in even steps from zero."""

    activation_exponent: float = _between(0.25, 0, 1)
    activation_steps: int = _between(2, 1, 100)
    weight_exponent: float = _between(1.0, 0, 1)
    weight_steps: int = _between(2, 1, 100)
    per_expert: bool = _one_of(True, False)
    sort_neurons: bool = _one_of(True, False)


@dataclass(frozen=True)
class Gptq:
    act_order: bool = _one_of(True, False)
    damping: float = _between(0.05, 0, 100)
    shrinkage: float = _between(4.0, 0, 1000)  # adds this × hidden size / tokens to the damping
    weigh_tokens: bool = _one_of(True, False)
    refit_writers: bool = _one_of(False, True)  # o_proj and dense down projections, to the rounded matrices before them


@dataclass(frozen=True)
class Stages:
    """A stage runs if the recipe names it. They always run in this order."""

    rotate: Rotate | None = _section(Rotate)
    gradients: Gradients | None = _section(Gradients)
    prune: Prune | None = _section(Prune)
    refit: Refit | None = _section(Refit)
    awq: Awq | None = _section(Awq)
    gptq: Gptq | None = _section(Gptq)

    def __post_init__(self) -> None:
        if self.gradients and not self.gptq:
            raise MoequantError("the stage `gradients` serves the stage `gptq`; add that one too")


@dataclass(frozen=True)
class Recipe:
    format: int = _one_of(RECIPE_FORMAT)
    description: str = ""
    group_size: int | str = _one_of("auto", *GROUP_SIZES)
    expert_bits: int = _one_of(4, 8, 16)
    dense_bits: int = _one_of(16, 8, 4)
    scales: str = _one_of("search", "absmax")
    stages: Stages = _section(Stages, Stages())

    @property
    def needs_data(self) -> bool:
        return bool(self.stages.awq or self.stages.gptq or self.stages.prune or self.stages.refit)

    def overridden(self, prune: float | None = None, **settings: Any) -> "Recipe":
        """With those of the settings that are not None, which come from the command line."""
        fields = {each.name: each for each in (*dataclasses.fields(self), *dataclasses.fields(Prune))}
        given = {name: value for name, value in settings.items() if value is not None}
        recipe = dataclasses.replace(
            self,
            **{name: _checked(fields[name], value, flag(name)) for name, value in given.items()},
        )
        if prune is None:
            return recipe
        fraction = _checked(fields["fraction"], prune, "--prune")
        return recipe.with_stages(prune=dataclasses.replace(self.stages.prune or Prune(), fraction=fraction))

    def with_stages(self, **stages: Any) -> "Recipe":
        return dataclasses.replace(self, stages=dataclasses.replace(self.stages, **stages))

    def as_dict(self) -> dict[str, Any]:
        """Every setting, in the layout of a recipe file."""
        return dataclasses.asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.yaml"))}


def recipe_file(name: str | Path) -> Path:
    """The file of a built-in recipe, or the user's own."""
    built_in = built_in_recipes()
    path = built_in.get(str(name), Path(name).expanduser())
    if not path.is_file():
        raise MoequantError(
            f"no such recipe: {name} is not a file and not built in; did you mean {nearest(str(name), built_in)}?"
        )
    return path


def load_recipe(name: str | Path) -> Recipe:
    path = recipe_file(name)
    if path.stat().st_size > _FILE_LIMIT:
        raise MoequantError(f"{path} is too large to be a recipe (over 64 kB)")
    try:
        content = yaml.load(path.read_bytes(), _StrictLoader)
        if content is None:
            raise MoequantError("the recipe is empty")
        recipe: Recipe = _parsed(Recipe, content, "")
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise MoequantError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except MoequantError as error:
        raise MoequantError(f"{path}: {error}") from error
    return recipe


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win in silence, and has no error of its own for a bad value."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError) as error:  # its readers take a tag on trust
            kind = node.tag.rpartition(":")[2]
            raise MoequantError(f"line {node.start_mark.line + 1}: the value is no valid {kind}") from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():  # a tag may call anything a mapping
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                raise MoequantError(f"line {key.start_mark.line + 1}: a key must be a plain name")
            if key.value in seen:
                raise MoequantError(f"line {key.start_mark.line + 1}: `{key.value}` is set twice")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parsed(kind: type, content: Any, prefix: str) -> Any:
    if content is None:  # a stage that is named and left at its defaults
        content = {}
    if not isinstance(content, dict):
        raise MoequantError(f"`{prefix.rstrip('.') or 'the recipe'}` must hold lines of the form `key: value`")
    fields = {each.name: each for each in dataclasses.fields(kind)}
    settings = {}
    for key, value in content.items():
        if key not in fields:
            raise MoequantError(f"unknown key `{prefix}{key}`; did you mean `{_nearest_key(str(key), prefix)}`?")
        section = fields[key].metadata.get("section")
        path = f"{prefix}{key}"
        settings[key] = _parsed(section, value, f"{path}.") if section else _checked(fields[key], value, f"`{path}`")
    return kind(**settings)


def _all_keys(kind: type, prefix: str = "") -> list[str]:
    keys = []
    for each in dataclasses.fields(kind):
        keys.append(prefix + each.name)
        if section := each.metadata.get("section"):
            keys += _all_keys(section, f"{prefix}{each.name}.")
    return keys


def _nearest_key(key: str, prefix: str) -> str:
    """Searched at every level, since a right name at the wrong indentation is a common slip."""
    paths = sorted(_all_keys(Recipe), key=lambda path: path.startswith(prefix))
    by_name = {path.rpartition(".")[2]: path for path in paths}
    return by_name[nearest(key, by_name)]


def _checked(setting: dataclasses.Field[Any], value: Any, label: str) -> Any:
    shown = "a list or mapping" if isinstance(value, list | dict | set) else repr(value)
    if choices := setting.metadata.get("choices"):
        for choice in choices:
            if not isinstance(value, list | dict | set) and str(value).strip().lower() == str(choice).lower():
                return choice
        raise MoequantError(f"{label} must be {' or '.join(str(choice).lower() for choice in choices)}, not {shown}")
    if limits := setting.metadata.get("range"):
        whole = isinstance(setting.default, int)
        try:
            number = float(value)  # YAML reads 1e-2 as a string
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not limits[0] <= number <= limits[1] or (whole and not number.is_integer()):
            kind = "a whole number" if whole else "a number"
            raise MoequantError(f"{label} must be {kind} from {limits[0]} to {limits[1]}, not {shown}")
        return int(number) if whole else number
    if not isinstance(value, str | None):
        raise MoequantError(f"{label} must be text, not {shown}")
    return value or ""
