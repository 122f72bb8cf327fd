"""Device time of a call under a CUDA graph, with a cold L2."""

import functools
import statistics
import time

import torch

REPLAYS = 5


def microseconds(call, device):
    """The median time of `call`, which has been run before, and what it returned when last replayed."""
    if device.type != "cuda":  # a rehearsal
        start = time.perf_counter()
        result = call()
        return (time.perf_counter() - start) * 1e6, result

    # Launching a graph takes about as long as a layer does at one token, so the graph holds several calls, each after
    # a flush, and the flushes' own time is taken off.
    def flush_and_call():
        _flush(device)
        return call()

    repeats = 1 if _elapsed(call) > 1000 else 8
    total, result = _replay(flush_and_call, repeats)
    return (total - _flush_time(device, repeats)) / repeats, result


@functools.cache
def _ballast(device):
    return torch.ones(torch.cuda.get_device_properties(device).L2_cache_size, device=device)  # four times the cache


def _flush(device):
    """By reading: writing would leave dirty lines for the timed call to write back."""
    return _ballast(device).sum()


@functools.cache
def _flush_time(device, repeats):
    return statistics.median(_replay(lambda: _flush(device), repeats)[0] for _ in range(5))


def _replay(call, repeats):
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            result = call()
    graph.replay()
    return statistics.median(_elapsed(graph.replay) for _ in range(REPLAYS)), result.clone()


def _elapsed(call):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
