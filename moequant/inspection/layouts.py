"""Which ways of spreading a model over GPUs work, and which to choose."""

import contextlib
from dataclasses import dataclass
from typing import Any

from moequant.errors import MoequantError
from moequant.inspection.kv_cache import CACHE_ITEMSIZE
from moequant.inspection.serving import Server
from moequant.inspection.structure import Structure
from moequant.inspection.weights import declared_schemes, stored_sizes
from moequant.models.architecture import Architecture
from moequant.planning.footprint import tensor_sizes
from moequant.planning.plan import Plan, make_plan
from moequant.recipe import Recipe


@dataclass(frozen=True)
class Layout:
    gpus: int
    expert_parallel: bool
    current: dict[str, Any] | None  # memory on each GPU, of the model as it is
    quantized: dict[str, Any] | None = None  # and of its 4-bit copy
    plan: Plan | None = None

    @property
    def fits(self) -> bool:
        """Of the 4-bit copy, if there can be one."""
        memory = self.quantized or self.current
        return bool(memory and memory["fits"])

    @property
    def group_size(self) -> int | None:
        return self.plan.experts.group_size if self.plan and self.plan.experts else None

    def as_dict(self) -> dict[str, Any]:
        described = {key: value for key, value in vars(self).items() if key != "plan"}
        return described | {"group_size": self.group_size}


def layouts_as_is(structure: Structure, server: Server, tp: int | None) -> list[Layout]:
    """For a model that will not be quantized."""
    if not (sizes := stored_sizes(structure, CACHE_ITEMSIZE)):
        return []
    return [
        Layout(gpus, whole, server.on_each_gpu(sizes, gpus, whole))
        for gpus, whole in server.splits(tp)
        if _groups_stay_whole(structure, gpus, whole)
    ]


def layouts_once_quantized(
    structure: Structure, written: Architecture, server: Server, recipe: Recipe, tp: int | None
) -> list[Layout]:
    current, layouts = stored_sizes(structure, CACHE_ITEMSIZE), []
    sizes: dict[tuple[Any, ...], dict[str, int]] = {}  # by schemes, as most layouts share theirs
    for gpus, whole in server.splits(tp):
        with contextlib.suppress(MoequantError):  # no group fits
            # Expert parallelism still splits the dense matrices, so their groups need --tp.
            plan = make_plan(written, recipe, 1 if whole and recipe.dense_bits == 16 else gpus)
            if (schemes := tuple(plan.schemes.values())) not in sizes:
                sizes[schemes] = tensor_sizes(written, plan, CACHE_ITEMSIZE)
            before = server.on_each_gpu(current, gpus, whole) if current else None
            layouts.append(Layout(gpus, whole, before, server.on_each_gpu(sizes[schemes], gpus, whole), plan))
    return layouts


def choose_layout(layouts: list[Layout], tp: int | None) -> Layout | None:
    """With `tp`, that many GPUs. Otherwise the fewest that fit, and on those the largest groups."""
    if tp is None:
        fitting = [layout for layout in layouts if layout.fits]
        return min(fitting, key=lambda each: (each.gpus, -(each.group_size or 0)), default=None)
    chosen = next((layout for layout in layouts if layout.gpus == tp), None)
    if layouts and not chosen:
        counts = ", ".join(map(str, sorted({layout.gpus for layout in layouts})))
        raise MoequantError(f"this model's heads and groups do not divide over --tp {tp}; these work: {counts}")
    return chosen


def _groups_stay_whole(structure: Structure, gpus: int, expert_parallel: bool) -> bool:
    """A packed matrix that is split along its columns must be cut between groups."""
    return all(
        structure.tensors[name].shape[-1] / gpus % scheme.group_size == 0
        for name, scheme in declared_schemes(structure).items()
        if scheme.group_size > 0
        and name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj"))
        and not (expert_parallel and name in structure.routed)
    )
