"""What a checkpoint quantizes and how finely, in terms that no file format owns."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moequant.schemes.scheme import Scheme

EXPERTS = "experts"


@dataclass(frozen=True)
class Part:
    """What takes one scheme: a dense matrix of a layer, its EXPERTS together, or the output head."""

    layer: int | None
    module: str  # within the layer
    shape: tuple[int, ...] = field(default=(), compare=False)  # [N, K]; for the experts, that of one down projection

    def __str__(self) -> str:
        """As the manifest names it."""
        return self.module if self.layer is None else f"layers.{self.layer}.{self.module}"

    @property
    def is_experts(self) -> bool:
        return self.module == EXPERTS


HEAD = Part(None, "lm_head")


@dataclass(frozen=True)
class Targets:
    """Modules are named within a decoder layer, as on disk: "self_attn.q_proj"."""

    experts: Mapping[int, Scheme]  # by layer
    dense: Mapping[str, Mapping[int, Scheme | None]]  # by module and layer, for those that some layer quantizes
    head: Scheme | None
    expert_modules: Sequence[str]
    plain_modules: Sequence[str]  # every other matrix but the routers
    plain_parts: Sequence[Collection[str]]  # by layer, the largest modules that hold only unquantized matrices
    routers: Sequence[str]  # in every spelling
    passthrough_parts: Sequence[str]  # sub-models that may hold modules of the same names: "layers.61", "mtp"
    experts_are_linears: bool = False  # transformers loads them as it does dense matrices
    bars_sglang: bool = False  # it would misread the checkpoint, so the config must be one that it refuses

    @property
    def only_scheme(self) -> Scheme:
        """For a format that has one for all matrices."""
        return next(iter(self.experts.values()))

    @property
    def plain_patterns(self) -> list[str]:
        """Regular expressions that match, from its start, the full name of any module in a plain part.

        Engines fuse and rename the matrices within a part, so it is named as a whole.
        """
        patterns = []
        for part in sorted({part for parts in self.plain_parts for part in parts} - {*self.routers}):
            layers = [index for index, parts in enumerate(self.plain_parts) if part in parts]
            patterns.append(rf"{layers_pattern(layers, len(self.plain_parts))}{re.escape(part)}(\.|$)")
        return patterns

    @property
    def router_patterns(self) -> list[str]:
        return [rf".*\.{re.escape(router)}(\.|$)" for router in self.routers]

    @property
    def passthrough_patterns(self) -> list[str]:
        """Regular expressions that match, from its start, the full name of any module in a passthrough part."""
        return [rf"(.*\.)?{re.escape(part)}\." for part in self.passthrough_parts]


def layers_pattern(layers: Sequence[int], count: int) -> str:
    """A regular expression for the start of a module's name, in some of the `count` layers that have it."""
    numbers = r"\d+" if len(layers) == count else f"({'|'.join(map(str, layers))})"
    return rf".*\.layers\.{numbers}\."


def scheme_record(scheme: Scheme | None) -> dict[str, int] | None:
    """As the manifest and `inspect` give it."""
    return {"bits": scheme.levels.bits, "group_size": scheme.group_size} if scheme else None


def describe_schemes(schemes: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A manifest's `schemes` in words, as pairs such as ("Routed experts", "4 bits, groups of 128")."""
    by_module: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for part, scheme in schemes.get("parts", {}).items():
        if found := re.fullmatch(r"layers\.(\d+)\.(.+)", part):
            by_module[found[2]][_in_words(scheme)].append(int(found[1]))
    texts = {
        module: "; ".join(words + f" in {_layers(layers)}" * (len(each) > 1) for words, layers in sorted(each.items()))
        for module, each in by_module.items()
    }
    yield "Routed experts", texts.pop("experts", _in_words(schemes["experts"]))
    if not texts:
        yield "Attention and other dense matrices", _in_words(schemes["dense"])
    for text, modules in itertools.groupby(texts, texts.__getitem__):
        yield ", ".join(modules), text
    yield "Output head", _in_words(schemes.get("parts", {}).get("lm_head"))


def experts_differ(schemes: Mapping[str, Any]) -> bool:
    """By layer, which stock transformers cannot load."""
    return any(part.endswith(".experts") for part in schemes.get("parts", {}))


def _in_words(scheme: Mapping[str, int] | None) -> str:
    return f"{scheme['bits']} bits, groups of {scheme['group_size']}" if scheme else "not quantized"


def _layers(indices: Sequence[int]) -> str:
    """As "layers 0-3, 7"."""
    runs = [[index for _, index in run] for _, run in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(indices) > 1)} {', '.join(spans)}"
