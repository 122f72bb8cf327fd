"""The processes of one run, and all that passes between them. With one process, nothing here does any work.

Every operation opens with a meeting over gloo, at which a rank either brings a value or reports that it has failed.
So an error reaches the others at whichever operation they come to next, a dead rank shows as a closed socket, and
nccl, which notices neither, is entered only once all ranks are known to be there.
"""

import atexit
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moequant.errors import MoequantError
from moequant.system.devices import choose_device
from moequant.system.launch import Launch, ReportedByFirstRank, current_launch

_CONNECTING = timedelta(minutes=10)  # also for one transfer over nccl
_WAITING = timedelta(hours=24)  # at a meeting: rank 0 may be downloading or verifying a terabyte
_PIECE = 64 << 20  # elements in one transfer, which bounds the copy that a spilled array needs on the GPU


class Ranks:
    """All ranks must call the same operations in the same order, from the main thread."""

    def __init__(self, launch: Launch) -> None:
        self.rank, self.count, self.is_first = launch.rank, launch.count, launch.rank == 0
        self._launch, self._device = launch, torch.device("cpu")
        self._gloo: Any = None
        self._nccl: Any = None
        self._stopped = self._lost = False

    @classmethod
    @contextmanager
    def join(cls) -> Iterator["Ranks"]:
        """Connect to the other ranks, if the environment names any. The block is run `together`."""
        ranks = cls(current_launch())
        ranks._connect()
        try:
            with ranks.together():
                yield ranks
        finally:
            ranks._disconnect()

    @contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block before all have ended it, and an error on one is raised on all."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and not self._stopped:
                self._meet(None, error)
            raise
        except BaseException:  # an interrupt may have come in the middle of a transfer
            self._stopped = self._lost = self.count > 1
            raise
        self.barrier()

    def take_device(self, name: str | torch.device | None) -> torch.device:
        """The device that this rank computes on, and moves tensors through."""
        device = choose_device(name)
        if self.count == 1:  # with its index: on another thread, a bare "cuda" would mean the first GPU
            return torch.empty(0, device=device).device
        self.require_same({"device": device.type})
        if device.type == "cuda":
            if device.index is not None and self._launch.local_count > 1:
                raise MoequantError(f"ranks cannot share {device}; use --device cuda, and set CUDA_VISIBLE_DEVICES")
            self._device = device if device.index is not None else choose_device(f"cuda:{self._launch.local_rank}")
            torch.cuda.set_device(self._device)
            self.barrier()
            self._nccl = dist.new_group(backend="nccl", timeout=_CONNECTING)
        return self._device

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. Parts are in rank order, and empty where ranks outnumber the things."""
        return slice(count * self.rank // self.count, count * (self.rank + 1) // self.count)

    def barrier(self) -> None:
        self.gather(None)

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value. They are pickled, so tensors among them should be small and on the host."""
        return [value] if self.count == 1 else self._meet(value)

    def from_first[Value](self, compute: Callable[[], Value]) -> Value:
        """Only rank 0 calls `compute`, and all get its result."""
        values: list[Any] = self.gather(compute() if self.is_first else None)
        return values[0]

    def require_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.gather(settings)
        for rank, other in enumerate(others, 1):
            if changed := [key for key in first if first[key] != other.get(key)]:
                raise MoequantError(
                    f"ranks 0 and {rank} differ in {', '.join(changed)}; give all the same command, model and libraries"
                )

    def sum_(self, *tensors: Tensor) -> None:
        """Replace each contiguous tensor by its sum over the ranks."""
        for tensor in tensors if self.count > 1 else ():
            self._transfer(tensor, partial(dist.all_reduce, op=dist.ReduceOp.SUM))

    def max_(self, tensor: Tensor) -> None:
        if self.count > 1:
            self._transfer(tensor, partial(dist.all_reduce, op=dist.ReduceOp.MAX))

    def spans(self, length: int) -> list[slice]:
        """Where each rank's `length` rows lie, once those of all are laid end to end."""
        return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(self.gather(length))])]

    def fill_(self, rows: Tensor, spans: Sequence[slice]) -> None:
        """Each rank has written its own span of `rows`. Afterwards all have all."""
        for rank, span in enumerate(spans) if self.count > 1 else ():
            self._transfer(rows[span], partial(dist.broadcast, src=rank))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts of all ranks, joined along the first axis. A rank may have none."""
        if self.count == 1:
            return torch.cat(list(parts))
        kinds = self.gather([(part.shape[1:], part.dtype, part.is_cuda) for part in parts[:1]])
        (shape, dtype, is_cuda), spans = next(itertools.chain(*kinds)), self.spans(sum(map(len, parts)))
        rows = torch.empty(spans[-1].stop, *shape, dtype=dtype, device=self._device if is_cuda else "cpu")
        for place, part in zip(rows[spans[self.rank]].split(list(map(len, parts))), parts, strict=True):
            place.copy_(part)
        self.fill_(rows, spans)
        return rows

    def _transfer(self, tensor: Tensor, operation: Callable[..., object]) -> None:
        for piece in tensor.view(-1).split(_PIECE) if tensor.numel() else ():
            staged = piece.to(self._device)
            self.barrier()
            with self._in_contact():
                operation(staged, group=self._nccl or self._gloo)
            piece.copy_(staged)

    def _meet(self, value: Any, error: Exception | None = None) -> list[Any]:
        brought: list[Any] = [None] * self.count
        with self._in_contact():
            dist.all_gather_object(brought, (value, error and _describe(error)), self._gloo)
        values, failures = zip(*brought, strict=True)
        if not any(failures):
            return list(values)
        self._stopped = True
        if error and (self.is_first or not _is_expected(error)):  # a bug keeps its traceback
            raise error
        rank, message = next((rank, message) for rank, message in enumerate(failures) if message)
        kind = MoequantError if self.is_first else ReportedByFirstRank
        raise kind(f"rank {rank}: {message}" if rank else message) from error

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # gloo raises no narrower class
            self._stopped = self._lost = True
            raise MoequantError(
                f"rank {self.rank} lost contact with another rank, which may have been killed; the same command will "
                "resume the run"
            ) from error

    def _connect(self) -> None:
        if self.count == 1:
            return
        try:
            # The default group stays for the life of the process: a second one would find the first one's addresses.
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=_CONNECTING)
                atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            self._gloo = dist.new_group(backend="gloo", timeout=_CONNECTING)
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise MoequantError(f"rank {self.rank} of {self.count} cannot reach the others: {reason}") from error
        self._gloo.set_timeout(_WAITING)

    def _disconnect(self) -> None:
        if self.count == 1:
            return
        if not self._lost:  # torchrun kills all ranks when one exits, and rank 0 may still be cleaning up
            with suppress(MoequantError):
                self.barrier()
        if self._nccl and self._lost:
            self._nccl.abort()  # an orderly end would wait for the dead rank
        for group in filter(None, (self._nccl, self._gloo)):
            dist.destroy_process_group(group)
        self._gloo = self._nccl = None


ALONE = Ranks(Launch())


def _is_expected(error: Exception) -> bool:
    return isinstance(error, MoequantError | OSError | torch.OutOfMemoryError)


def _describe(error: Exception) -> str:
    return str(error) if _is_expected(error) and str(error) else repr(error)
