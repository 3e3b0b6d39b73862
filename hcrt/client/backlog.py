"""Bounds what one stream of jobs keeps in memory: one `map`, or all the other jobs of a client.

A submit waits while the stream's queued calls fill their budget. But nothing tells whether the queue will
ever move without the job that is being submitted. So the longer it stands still, the more calls go to disk.
"""

import contextlib
import logging
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from math import inf

from hcrt.client.spill import Spill
from hcrt.wire.blob import LARGE, Blob, Extent
from hcrt.wire.budget import Budget

Pickled = bytes | Blob | Extent

_STANDSTILL = 0.5  # Seconds.
_SPILLED_PER_SECOND = 256 << 20
_MOST_SPILLED_BY_MAP = 2 << 30
_LOOK_PERIOD = 0.05

_log = logging.getLogger("hcrt")


class Backlog:
    def __init__(
        self, id: int, budget: Budget, spill: Spill, report: Callable[[int, int], object], is_map: bool
    ) -> None:
        """`report` tells the host the stream's id, and the weight of the results that have been taken."""
        self.id = id
        self.is_map = is_map  # Its results count until its iterator takes them, and it can submit later.
        self.deadline = inf  # Of a map.
        self.is_full = False  # A map should submit no more until there is room.
        self.is_dropped = False  # Nobody can read a map's results.
        self._budget = budget
        self._spill = spill
        self._report = report
        self._lock = threading.Lock()
        self._calls: dict[
            object, tuple[int, Extent | None]
        ] = {}  # By queued job: a weight, or a place on disk.
        self._results: dict[object, int] = {}  # By job, the weight of a result that has not been taken.
        self._queued = self._spilled = self._unread = self._taken = self._kept = 0
        self._moved = time.monotonic()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def has_room(self) -> bool:
        return self._queued < self._budget.size

    def admit(self, call: bytes | Blob, check: Callable[[], object]) -> Pickled:
        """Wait until a call may be queued, and return it or its place on disk. `check` may end the wait."""
        has_warned = False
        while not self.has_room:
            check()
            now = time.monotonic()
            if self.is_map and (self._spilled >= _MOST_SPILLED_BY_MAP or now >= self.deadline):
                self.is_full = True
                break
            # The host holds the stream's jobs back while so many results are unread.
            seconds = inf if self._unread > self._budget.size else now - self._moved - _STANDSTILL
            if self._spilled < seconds * _SPILLED_PER_SECOND:
                if extent := self._spill.write(call):
                    return extent
                if self.is_map:
                    self.is_full = True
                    break
                if not has_warned and seconds > 60:
                    has_warned, folder = True, tempfile.gettempdir()
                    _log.warning("hcrt: submit waits for queued jobs to start, as %s is half full", folder)
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=_LOOK_PERIOD)
        return call

    def add_call(self, job: object, call: Pickled) -> None:
        on_disk = call if isinstance(call, Extent) else None
        weight = 0 if on_disk else self._budget.weight(len(call), isinstance(call, Blob))
        with self._lock:
            if not self._calls:
                self._moved = time.monotonic()
            self._calls[job] = weight, on_disk
            self._queued += weight
            self._spilled += len(on_disk or ())

    def remove_call(self, job: object) -> None:
        """The job has started or ended."""
        if job in self._calls:
            with self._lock:
                weight, on_disk = self._calls.pop(job)
                self._queued -= weight
                self._spilled -= len(on_disk or ())
            self._moved = time.monotonic()
            if self._bell.empty():
                self._bell.put(None)

    def add_result(self, job: object, weight: int) -> None:
        with self._lock:
            if self.is_map:
                self._results[job] = weight
                self._unread += weight
                return
        self._take(weight)

    def remove_result(self, job: object, next_is_ready: Callable[[], bool]) -> None:
        """A map's reader has a job's result. Before it waits for the next, the host must know that."""
        if job in self._results:
            with self._lock:
                weight = self._results.pop(job, 0)
                self._unread -= weight
            self._take(weight)
        if self._taken and not next_is_ready():
            self._take(0, least=1)

    def put_aside(self, result: bytes | Blob) -> Extent | None:
        """Move a result to disk if it belongs to a map that has had to run ahead of its reader."""
        if not self.id or self.is_map or self.is_dropped:
            return None
        self._kept += len(result)
        return self._spill.write(result) if self._kept > self._budget.size else None

    def stop_holding(self) -> None:
        """Let all the jobs of a map run, whether or not their results are taken."""
        with self._lock:
            weight, self._unread, self.is_map = self._unread, 0, False
            self._results.clear()
        self._take(weight, least=1)

    def _take(self, weight: int, least: int = LARGE) -> None:
        with self._lock:
            self._taken += weight
            if self._taken < least:
                return
            weight, self._taken = self._taken, 0
        self._report(self.id, weight)
