"""Device time of calls that follow one another in a CUDA graph, as a model's layers do."""

import statistics
import time
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

REPLAYS = 7


class Timing(NamedTuple):
    microseconds: float  # of one call: the median over replays
    result: torch.Tensor  # of the first call, as last replayed
    launches: list  # of the last call: each kernel's name, and the microseconds by which it outlasts those before it


def time_calls(calls, device, by_launch=False):
    """The calls have been run before. For a cold L2, they must between them read several times its size."""
    if device.type != "cuda":  # a rehearsal
        start, result = time.perf_counter(), calls[0]()
        return Timing((time.perf_counter() - start) * 1e6, result, [])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.empty_cache()  # what earlier graphs held cannot be freed during a capture
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # torch.cuda.graph would also collect garbage, which takes longer than the timing
        graph.capture_begin()
        try:
            result = calls[0]()
            for call in calls[1:]:
                call()
        finally:
            graph.capture_end()
    # All are queued before the first is waited for, so the host's time to launch a graph is not counted.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    took = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)
    return Timing(took, result.clone(), _last_launches(graph, len(calls)) if by_launch else [])


def _last_launches(graph, calls):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    ends = [min((event.time_range.start for event in kernels), default=0), *(each.time_range.end for each in kernels)]
    last_call = range(len(kernels) - len(kernels) // calls, len(kernels))
    return [(kernels[i].name[:40], round(ends[i + 1] - ends[i], 1)) for i in last_call]
