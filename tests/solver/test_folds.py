"""With rounding off, every stage leaves the model's function as it was."""

import pytest
import torch

from moequant.calibration.statistics import Observer
from moequant.models.streamed import StreamedModel
from moequant.pipeline.job import open_source, prepare_job
from moequant.planning.plan import make_plan
from moequant.progress import SILENT
from moequant.recipe import load_recipe
from moequant.schemes.packing import PackedWeight
from moequant.solver import experts, folds, layer
from tests.reference import stock_logits
from tests.tiny import FAMILIES, random_ids

CPU = torch.device("cpu")


@pytest.fixture
def wild_scales_and_no_rounding(monkeypatch):
    def keep(weight, *_):  # a scale for every element
        return PackedWeight.from_integers(torch.ones_like(weight), weight, 4), torch.zeros(len(weight))

    def wild(squares, importance, group_size, exponents, ties):
        scales = 10 ** (2 * torch.rand(importance.shape, generator=generator) - 1)
        return scales if ties is None else scales[:, ties], torch.zeros(len(scales), dtype=torch.long)

    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(experts, "round_weight", keep)
    monkeypatch.setattr(layer, "round_weight", keep)
    monkeypatch.setattr(folds, "search_channel_scales", wild)


@pytest.mark.filterwarnings("ignore:the residual stream is not rotated")
@pytest.mark.usefixtures("wild_scales_and_no_rounding")
@pytest.mark.parametrize(
    "stages",
    [
        "awq: {}",
        "awq: {per_expert: false}",
        "awq: {}, rotate: {residual: true}",
        "awq: {}, rotate: {residual: true, by_gain: true}",
    ],
)
@pytest.mark.parametrize(
    ("family", "changes"), [*((family, {}) for family in FAMILIES), ("olmoe", {"clip_qkv": 0.5})], ids=str
)
def test_folds_are_exact(source, tmp_path, family, changes, stages):
    folder, ids = source(family, torch_dtype="float32", **changes), random_ids()
    (tmp_path / "recipe.yaml").write_text(f"dense_bits: 4\nstages: {{{stages}}}")
    stored = open_source(folder)
    plan = make_plan(stored.architecture, load_recipe(tmp_path / "recipe.yaml"), samples=2, seq_len=32)
    stored = prepare_job(stored, plan, "test", None, CPU, False, SILENT).model
    model, architecture = StreamedModel(stored, CPU), stored.architecture
    observer = Observer(architecture, lambda *shape: torch.empty(shape), weigh_tokens=True, precise=True)

    calibration, hidden = model.embed(random_ids(seed=1)), model.embed(ids)
    for index in range(len(architecture.layers)):
        weights = stored.layer(index)
        sites = layer.quantized_sites(architecture, index, plan)
        statistics = observer.observe(model.layer(index, weights), calibration, sites)
        state = layer.LayerState(architecture, index, weights, statistics, {}, plan, torch.float32, CPU)
        solved, _ = layer.solve_layer(state)
        for norm in ("input_layernorm.weight", "post_attention_layernorm.weight"):
            assert (solved[norm] - weights[norm]).abs().max() > 1, "the scales were not folded in"
        model.layer(index, solved).advance(hidden)
    torch.testing.assert_close(model.logits(hidden), stock_logits(folder, ids), atol=5e-4, rtol=1e-3)


def test_a_fold_never_overflows_fp16(source):
    stored = open_source(source("mixtral", torch_dtype="float16"))
    weights, architecture = stored.layer(0), stored.architecture
    site = next(site for site in architecture.specs[0].sites if site.prev_op == "post_attention_layernorm")
    norm, router = "post_attention_layernorm.weight", "mlp.gate.weight"
    weights[norm][0], weights[router][0, 1] = 60000, 60000
    before = weights[norm].float() * weights[router].float()
    wanted = torch.tensor([0.1, 10.0]).repeat(64)

    scales = folds.fold(architecture, 0, weights, site, wanted)
    assert scales[:2].tolist() == [1, 1]
    torch.testing.assert_close(scales[2:], wanted[2:], rtol=1e-3, atol=0)
    torch.testing.assert_close(weights[norm].float() * weights[router].float(), before, rtol=1e-3, atol=1e-6)
