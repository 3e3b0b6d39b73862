"""One call of `map`.

As in any executor, it takes all its items before it returns, and their jobs run whether or not anyone reads
the results. That gives way only where neither memory nor the disk should hold what is waiting: the other
items are then taken as results are read, or at the latest when the executor is shut down.
"""

import concurrent.futures
import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any, Generic, TypeVar

from hcrt.client.backlog import Backlog
from hcrt.client.client import Client
from hcrt.client.job import Job
from hcrt.wire import pickles
from hcrt.wire.blob import Extent

T = TypeVar("T")

_REFILL_PERIOD = 0.02


class Mapping(Generic[T]):
    def __init__(
        self,
        client: Client,
        executor: object,
        submit: Callable[[Backlog, tuple[Any, ...]], Job[T]],
        is_open: Callable[[], bool],
        calls: Iterator[tuple[Any, ...]],
        ahead: int | None,
        timeout: float | None,
    ) -> None:
        self._client = client
        self._executor = executor
        self._backlog = client.new_backlog()
        self._deadline = self._backlog.deadline = inf if timeout is None else time.monotonic() + timeout
        self._submit = partial(submit, self._backlog)
        self._is_open = is_open
        self._calls: Iterator[tuple[Any, ...]] | None = calls  # None once all are taken.
        self._ahead = ahead
        self._jobs: deque[Job[T]] = deque()
        self._is_dropped = False
        self._error: Exception | None = None  # Why the items after those of `_jobs` have no job.
        self._lock = threading.RLock()

    def start(self) -> Iterator[T]:
        """Submit the first jobs, and return the results."""
        with self._abandoning():
            self._submit_more(self._ahead, lambda: self._backlog.is_full)
        self._client.maps[self.finish] = self._executor
        self._finaliser = weakref.finalize(results := self._results(), self._drop)
        self._finaliser.atexit = False
        return results

    def finish(self, submit_rest: bool = True) -> None:
        """Let the jobs run without waiting for a reader. Items that `buffersize` holds back stay so."""
        self._backlog.stop_holding()
        if submit_rest and not self._ahead:
            self._submit_later(None, bool)
        self._client.maps.pop(self.finish, None)

    def _results(self) -> Iterator[T]:
        self._finaliser.detach()  # From here on, dropping the iterator cancels the rest.
        jobs, deadline = self._jobs, self._deadline
        with self._abandoning():
            while jobs or (self._calls and self._refill()):
                if self._calls:
                    self._refill()
                value = jobs[0].result(None if deadline == inf else deadline - time.monotonic())
                self._backlog.remove_result(jobs.popleft(), jobs[0].done if jobs else bool)
                yield pickles.loads(value.load()) if isinstance(value, Extent) else value
            if self._error:
                raise self._error
        self.finish()

    def _refill(self) -> bool:
        """Submit what there is room for while the next result is awaited, and return whether one is."""
        jobs, backlog = self._jobs, self._backlog
        if self._ahead:
            if self._is_open() or not jobs:  # Then it raises if a shutdown has left items without a job.
                self._submit_more(1, bool)
            return bool(jobs)
        while True:
            if backlog.has_room or not jobs:
                self._submit_later(None, lambda: not backlog.has_room)
            if not (self._calls and jobs) or jobs[0].done() or time.monotonic() >= self._deadline:
                return bool(jobs)
            concurrent.futures.wait([jobs[0]], _REFILL_PERIOD)

    def _submit_later(self, count: int | None, enough: Callable[[], bool]) -> None:
        """An item that cannot be submitted raises its error in its place among the results."""
        with self._lock:
            try:
                self._submit_more(count, enough)
            except Exception as error:
                self._calls, self._error = None, error

    def _submit_more(self, count: int | None, enough: Callable[[], bool]) -> None:
        taken = 0
        for args in itertools.islice(self._calls or (), count):
            self._jobs.append(self._submit(args))
            taken += 1
            if self._is_dropped:
                self._jobs.clear()
            if enough():
                return
        if taken != count:
            self._calls = None

    def _drop(self) -> None:
        """Nobody can read the results any more. This runs in a finaliser, where nothing can be waited for."""
        self._is_dropped = self._backlog.is_dropped = True
        self._jobs.clear()
        self._client.soon(self.finish)

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        """Cancel the rest of a failed `map`. Ctrl-C also ends its running jobs, which nobody else holds."""
        try:
            yield
        except BaseException as why:
            self._calls = None
            if left := [job for job in list(self._jobs) if not job.done()]:
                self._client.soon(partial(self._client.cancel, left, isinstance(why, KeyboardInterrupt)))
            self._client.soon(self.finish)
            raise
