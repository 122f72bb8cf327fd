"""The expert cache on a GPU. Without one, the kernels are emulated and CUDA's streams are played by `LazyCuda`."""

import contextlib
import gc
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import moequant
from moequant.kernels import dispatch
from moequant.runtime.expert_cache import cache
from moequant.runtime.expert_cache.pinned import PinnedStore
from moequant.runtime.loader import kernels_used
from tests.tiny import random_ids


class LazyCuda(TorchFunctionMode):
    """A copy stream that is as late as it may be: a copy happens only once the kernels' stream waits for it."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.copies, self.done, self.pinned = [], 0, set()
        self.kernels_may_be_running = False
        driver = SimpleNamespace(
            cudaHostRegister=lambda address, *_: self.pinned.add(address) or 0, cudaHostUnregister=self.pinned.remove
        )
        for name in ("Stream", "stream", "current_stream", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, lambda _: self)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        monkeypatch.setattr(cache, "_open_store", PinnedStore)

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is not torch.Tensor.copy_:
            return function(*arguments, **options or {})
        assert options == {"non_blocking": True} and not self.kernels_may_be_running
        self.copies.append(arguments)

    def record_event(self):
        count = len(self.copies)
        return SimpleNamespace(count=count, query=lambda: self.done >= count)

    def wait_event(self, event):
        for target, source in self.copies[self.done : event.count]:
            target.copy_(source)
        self.done, self.kernels_may_be_running = max(self.done, event.count), True

    def wait_stream(self, _):
        self.kernels_may_be_running = False


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_both_regimes_are_identical_whether_or_not_their_experts_fit(gpu, source, tmp_path, monkeypatch):
    cuda = LazyCuda(monkeypatch) if gpu.type == "cpu" else SimpleNamespace(pinned=None)
    monkeypatch.setattr(dispatch, "_passes", lambda *_: True)  # slow in emulation, and would hide a wrong kernel
    tiny = source("mixtral", hidden_size=64, intermediate_size=32, num_local_experts=6)
    folder = moequant.quantize(tiny, tmp_path / "w4", recipe="rtn", device="cpu").path
    resident = moequant.load(folder, gpu)
    expert_bytes = sum(stack[0].nbytes for stack in resident.model.layers[0].mlp.experts.buffers())
    cached = moequant.load(folder, gpu, expert_cache=3 * expert_bytes)
    assert kernels_used(cached) == ["triton"]
    assert resident.get_memory_footprint() - cached.get_memory_footprint() == 9 * expert_bytes

    pool, bypassed = cached.model.layers[0].mlp.experts.pool, []
    pool.count_bypass = bypassed.append
    # From slots; from host memory, since one launch needs more experts than there are slots; in turns; from slots.
    for seed, tokens in enumerate((1, 4, 9, 1)):
        ids = random_ids(1, tokens, seed).to(gpu)
        assert torch.equal(cached(ids).logits, resident(ids).logits)
        assert bool(bypassed) == (tokens == 4)
        bypassed.clear()
    assert cached.expert_cache.stats.misses
    del cached, pool
    gc.collect()
    assert not cuda.pinned
