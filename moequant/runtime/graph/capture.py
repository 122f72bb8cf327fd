"""Recording a function's kernels as a CUDA graph, and telling beforehand whether that would be faithful."""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder:
    """Its graphs share their working memory, so a result holds only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # only one, since cuBLAS keeps a workspace for each
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`run` takes its inputs from tensors that stay in place, and must do no harm by being called twice."""
        graph, earlier = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)  # a pool ends with its last graph
        run()  # compiles and checks kernels, which cannot be recorded
        torch.cuda.empty_cache()  # a recording can neither use nor free what the allocator has cached
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), _no_collection():
                torch.cuda.current_blas_handle()  # its workspace for this stream must outlive the graph
                with _spare_generator(self._stream.device):
                    graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
                try:
                    result = run()
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error.__context__ or error).strip().split("\n")[0]
            warnings.warn(f"A step cannot be a CUDA graph ({reason}); its kernels launch one by one.", stacklevel=2)
            self._graphs.clear()  # torch may think that their pool is still being recorded to
            return run
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A recording claims the default generator, which then refuses other threads, and for good if it fails."""
    generator = torch.cuda.default_generators[device.index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph or pinned memory would break the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def involves_host(run: Callable[[], Tensor]) -> bool:
    """Whether `run` reads a tensor's values in Python or copies between devices. A graph can repeat neither."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:  # torch documents the class, but keeps its module private
        return True
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            seen.append(_needs_host(operator, args, result))
            return result

    run()  # a kernel's first use is checked, on the host
    with Watch():
        run()
    return any(seen)


def _needs_host(operator: Any, args: Any, result: Any) -> bool:
    if (name := str(operator)) in ("aten.index.Tensor", "aten.index_put_.default"):  # only a mask is counted
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in ("aten._to_copy.default", "aten.copy_.default"):
        return len({each.device for each in (*args, result) if isinstance(each, Tensor)}) > 1
    return not _READING_TAGS.isdisjoint(operator.tags)
