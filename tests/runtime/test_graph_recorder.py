"""What `Recorder` asks of CUDA, and in which order. `test_graph_on_gpu` has the real thing."""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch

from moequant.runtime.graph.capture import Recorder


@pytest.fixture
def cuda(monkeypatch):
    cuda, new_pools = SimpleNamespace(pools=[], generator="own", claimed=None, recording=False), itertools.count(1)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self._pool, cuda.claimed, cuda.recording = pool or next(new_pools), cuda.generator, True
            cuda.pools.append(self._pool)

        def capture_end(self):
            cuda.recording = False

        def pool(self):
            return self._pool

    generator = SimpleNamespace(
        graphsafe_get_state=lambda: cuda.generator,
        graphsafe_set_state=lambda state: setattr(cuda, "generator", state),
        clone_state=lambda: "spare",
    )
    stream = SimpleNamespace(device=torch.device("cuda", 0), wait_stream=lambda _: None)
    stand_ins = {
        "CUDAGraph": Graph,
        "Stream": lambda _: stream,
        "stream": contextlib.nullcontext,
        "default_generators": [generator],
        **dict.fromkeys(("current_stream", "current_blas_handle", "empty_cache"), lambda: None),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return cuda


def test_a_step_runs_once_before_it_is_recorded_with_no_collection_and_a_spare_generator(cuda):
    seen = []
    Recorder(None).record(lambda: seen.append((cuda.recording, gc.isenabled(), cuda.generator)))
    assert seen == [(False, True, "own"), (True, False, "own")]
    assert cuda.claimed == "spare" and gc.isenabled()


def test_graphs_share_a_pool_while_one_lives_and_none_has_failed(cuda):
    def waits():
        if cuda.recording:
            raise RuntimeError("operation not permitted when stream is capturing")

    recorder = Recorder(None)
    kept = [recorder.record(int), recorder.record(int)]
    kept.clear()
    kept.append(recorder.record(int))
    with pytest.warns(UserWarning, match="cannot be a CUDA graph .operation not permitted"):
        assert recorder.record(waits) is waits
    recorder.record(int)
    assert cuda.pools == [1, 1, 2, 2, 3] and not cuda.recording
