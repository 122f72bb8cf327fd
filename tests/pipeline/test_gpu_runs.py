"""Whole runs on a pretended GPU, which shows mixed devices and waits on any machine, and on a real one."""

import pytest
import torch

from moequant import MoequantError
from moequant.algorithms import ldl
from moequant.calibration.placement import Placement
from moequant.pipeline import loop as pipeline
from moequant.pipeline import resources
from moequant.system.devices import compute_dtype
from tests.pipeline.test_pipeline import RECIPES, files, run
from tests.pretended_gpu import GPU, HOST, pretended_gpu

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACEMENTS = Placement(GPU, GPU), Placement(GPU, HOST), Placement(HOST, HOST)


def in_every_placement(monkeypatch, model, folder, recipe, **options):
    for number, placement in enumerate(PLACEMENTS):
        monkeypatch.setattr(pipeline, "place_activations", lambda _, placement=placement: placement)
        yield files(run(model, folder / str(number), recipe, device=GPU, **options).path)


def test_the_pretended_gpu_refuses_what_cuda_does():
    with pretended_gpu() as gpu:
        here, there = torch.arange(3), torch.arange(3, device=GPU)
        assert ((there[1:] * here[2]).device, there[here].device, there.cpu().device) == (GPU, GPU, HOST)
        assert gpu.waits == 1
        for mixed in (lambda: here + there, lambda: here[there], lambda: torch.cat([here, there[1:]]), there.numpy):
            with pytest.raises(RuntimeError, match="on both"):
                mixed()


@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("qwen3_moe", "max-quality", {"dense_bits": 4}),
        ("granitemoe", "per-expert-gptq", {"prune": 0.25}),
    ],
)
def test_no_placement_mixes_devices_or_changes_a_byte(source, tmp_path, monkeypatch, family, recipe, options):
    model = source(family, num_hidden_layers=1)
    with pretended_gpu():
        first, *others = in_every_placement(monkeypatch, model, tmp_path, recipe, samples=4, **options)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama4_text", {"recipe": "rtn"}),
        ("deepseek_v3", {"recipe": "max-quality"}),
        ("qwen3_next", {"recipe": "per-expert-gptq", "dense_bits": 8}),
        ("mixtral", {"target_size": "800kB"}),
    ],
)
def test_other_runs_mix_no_devices(source, tmp_path, family, options):
    model = source(family)
    with pretended_gpu():
        assert run(model, tmp_path / "w4", device=GPU, **options).verification.probe.kl < 0.1


def test_activations_go_to_the_gpu_in_order_of_need(source, tmp_path, monkeypatch):
    model, array, seen = source("qwen3_moe"), 8 * 64 * 128 * 2, []

    def place(job):
        work = (80 << 30) - resources._spare_memory(job)
        for arrays in (5.1, 4.9, 2.1, 1.9):
            monkeypatch.setattr(resources, "free_memory", lambda _, arrays=arrays: work + arrays * array)
            seen.append(resources.place_activations(job))
        raise MoequantError("seen enough")

    monkeypatch.setattr(pipeline, "place_activations", place)
    with pretended_gpu(), pytest.raises(MoequantError, match="seen enough"):
        run(model, tmp_path / "w4", "max-quality", device=GPU)
    assert seen == [PLACEMENTS[0], PLACEMENTS[1], PLACEMENTS[1], PLACEMENTS[2]]


def test_activations_that_stay_on_the_gpu_need_no_disk(source, tmp_path, monkeypatch):
    model, needs = source("qwen3_moe"), []

    def note(job, _):
        array = 8 * 64 * 128 * compute_dtype(torch.bfloat16, job.device).itemsize
        needs.append((resources.disk_needed(job) - resources.output_size(job.model, job.plan)) / array)
        raise MoequantError("seen enough")

    monkeypatch.setattr(pipeline, "require_room", note)
    for device, free in ((GPU, 80 << 30), (GPU, 0), (HOST, 0)):
        with pretended_gpu(free), pytest.raises(MoequantError, match="seen enough"):
            run(model, tmp_path / "w4", device=device)
    assert needs == [0, 2, 3]  # none; the stream and the experts' inputs; those and the second layer's saved input


def test_large_hessians_factor_one_by_one_as_they_would_together(monkeypatch):
    rows = torch.randn(3, 24, 16, generator=torch.Generator().manual_seed(0))
    rows[1, 4:] = 0  # singular, so it is tried again with more damping
    hessians, order = rows.mT @ rows, torch.arange(16).expand(3, 16)
    expected = ldl.factor(hessians, order)
    monkeypatch.setattr(ldl, "_LARGEST_BATCHED", 8)
    with pretended_gpu():
        actual = ldl.factor(hessians.to(GPU), order.to(GPU))
    assert (actual.extra_damping > 0).tolist() == [False, True, False]
    torch.testing.assert_close(vars(actual), vars(expected))


def test_the_host_does_not_wait_for_each_expert(source, tmp_path, monkeypatch):
    waits, quantize_layers = [], pipeline._quantize_layers

    def counted(*arguments):
        before, result = gpu.waits, quantize_layers(*arguments)
        waits.append(gpu.waits - before)
        return result

    monkeypatch.setattr(pipeline, "_quantize_layers", counted)
    monkeypatch.setattr(pipeline.RefittingStream, "settle", lambda *_: None)
    for experts in (4, 24):
        model = source("qwen3_moe", num_experts=experts, num_hidden_layers=1)
        with pretended_gpu() as gpu:
            run(model, tmp_path / str(experts), "max-quality", device=GPU)
    assert waits[0] == waits[1] > 0


def test_a_gpu_resumes_from_its_last_saved_layer_with_other_free_memory(source, tmp_path, monkeypatch):
    model, solved, solve = source(num_hidden_layers=4), [], pipeline.solve_layer

    def solve_or_fail(state):
        solved.append(state.index)
        if solved == [0, 1, 2, 3]:
            raise MoequantError("stopped")
        return solve(state)

    monkeypatch.setattr(resources, "_LAYERS_BETWEEN_SAVES", 2)
    monkeypatch.setattr(pipeline, "solve_layer", solve_or_fail)
    with pretended_gpu(), pytest.raises(MoequantError, match="stopped"):
        run(model, tmp_path / "w4", device=GPU, samples=2)
    with pretended_gpu(free=4 << 20):
        resumed = files(run(model, tmp_path / "w4", device=GPU, samples=2).path)
    assert solved[4:] == [2, 3]
    with pretended_gpu():
        assert resumed == files(run(model, tmp_path / "whole", device=GPU, samples=2).path)


@pytest.fixture
def careless_caller():
    """Call it to change settings of torch that alter the last bits. It returns a function that reads them."""

    def change():
        torch.set_float32_matmul_precision("medium")
        torch.set_deterministic_debug_mode("warn")
        torch.backends.cuda.enable_flash_sdp(False)
        return lambda: (
            torch.get_float32_matmul_precision(),
            torch.get_deterministic_debug_mode(),
            torch.backends.cuda.flash_sdp_enabled(),
        )

    yield change
    torch.set_float32_matmul_precision("highest")
    torch.set_deterministic_debug_mode("default")
    torch.backends.cuda.enable_flash_sdp(True)


@pytest.mark.parametrize(
    ("device", "recipe"),
    [("cpu", "per-expert-awq"), *(pytest.param("cuda", recipe, marks=needs_gpu) for recipe in RECIPES)],
)
def test_the_same_bytes_twice_whatever_the_caller_has_set(source, tmp_path, careless_caller, device, recipe):
    # On a GPU, windows long enough for attention's backward pass to be split among programs.
    model, data = source("qwen3_moe", num_experts_per_tok=4), {"seq_len": 512} if device == "cuda" else {}
    options = {"device": device, "dense_bits": 4} | ({} if recipe == "rtn" else data)
    expected, read_settings = files(run(model, tmp_path / "plain", recipe, **options).path), careless_caller()
    with torch.inference_mode(), torch.autocast(device):
        assert files(run(model, tmp_path / "careless", recipe, **options).path) == expected
    assert read_settings() == ("medium", 1, False)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"prune": 0.25}], ids=["whole", "pruned"])
def test_no_placement_changes_a_byte_on_a_real_gpu(source, tmp_path, monkeypatch, options):
    first, *others = in_every_placement(monkeypatch, source("qwen3_moe"), tmp_path, "max-quality", **options)
    assert others == [first, first]
