"""Reading and writing on a second thread while a GPU computes. Switched off, each happens when it is asked for."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Background:
    """One thread, so tasks run in the order given. None is left running after the `with` block."""

    def __init__(self, enabled: bool) -> None:
        self._thread = ThreadPoolExecutor(1) if enabled else None
        self._started: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._thread:
            self._thread.shutdown()
        if not failure:
            self.wait()

    def start(self, task: Callable[..., None], *arguments: Any) -> None:
        if self._thread:
            self._started.append(self._thread.submit(task, *arguments))
        else:
            task(*arguments)

    def wait(self) -> None:
        """Until all that was started is done. Raises what a task raised."""
        while self._started:
            self._started.popleft().result()

    def read_ahead[Value](self, read: Callable[[int], Value], indices: Sequence[int]) -> Iterator[Value]:
        """`read` of each index, staying one ahead. No reference is kept to a value that has been handed over."""
        if not self._thread:
            yield from map(read, indices)
            return
        reads: deque[Future[Value]] = deque()
        for index in indices:
            reads.append(self._thread.submit(read, index))
            if len(reads) > 1:
                yield reads.popleft().result()
        if reads:
            yield reads.popleft().result()
