"""A stage is its algorithm, its settings and one call. The settings alone get it what it needs."""

from dataclasses import dataclass, replace

import pytest

import moequant
from moequant.pipeline import loop, resources
from moequant.recipe import Need, Recipe, Stages, load_recipe


@dataclass(frozen=True)
class WithNewStage(Stages):
    new: object = None


def settings_that_need(need):
    return dataclass(frozen=True)(type("Settings", (), {"needs": need}))()


@pytest.mark.parametrize("need", [Need(0), *Need], ids=str)
def test_a_new_stage_gets_what_it_declares_and_no_more(source, tmp_path, monkeypatch, need):
    recipe, given, disk = Recipe(dense_bits=8, stages=WithNewStage(new=settings_that_need(need))), [], []
    solve, settle = loop.solve_layer, loop.RefittingStream.settle

    def solve_with_new_stage(state):
        found = {
            Need.HESSIANS: bool(state.statistics and state.statistics.experts.neurons),
            Need.FISHER: bool(state.fisher),
            Need.REPLAY: bool(state.replay),
        }
        given.extend(each for each in found if found[each])
        return solve(state)

    def measure(job, _):
        plain = replace(job, plan=replace(job.plan, recipe=load_recipe("per-expert-awq")))
        disk.extend(map(resources.disk_needed, (job, plain)))

    monkeypatch.setattr(loop, "load_recipe", lambda _: recipe)
    monkeypatch.setattr(loop, "solve_layer", solve_with_new_stage)
    monkeypatch.setattr(loop, "require_room", measure)
    monkeypatch.setattr(loop.RefittingStream, "settle", lambda *args: given.append(Need.SOURCE_STREAM) or settle(*args))
    moequant.quantize(source(), tmp_path / "out", **{"samples": 4, "seq_len": 64} if need else {})
    assert given == [*need] * 2  # in each layer
    assert (disk[0] > disk[1]) == (need == Need.SOURCE_STREAM)
