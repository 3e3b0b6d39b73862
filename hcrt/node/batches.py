"""Watches a worker go through a batch of jobs without being woken for each, and takes back what must wait."""

import os
import time
from collections.abc import Callable, Sequence

from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.control import Report
from hcrt.wire.loop import Loop, Timer

# A busy worker is looked at this long after it got its work, and less often the longer its job has run.
_FIRST_LOOK, _LONGEST_LOOK = 0.02, 0.5
# The part of a batch that has not started is taken back behind a long job, or when the batch is old.
_LONG_JOB, _OLD_BATCH = 0.01, 0.2
_READ = 1 << 16


class Batches:
    def __init__(
        self,
        loop: Loop,
        crew: int,
        rank: int,
        page: memoryview,
        ends: Sequence[Blob],
        on_look: Callable[[Report], object],
    ) -> None:
        self._loop = loop
        self._crew = crew
        self._leads = rank == 0
        self._page = page
        self._ours, self._theirs = (end.release() for end in ends)
        self._on_look = on_look
        self._tickets_out = False
        self._since = 0.0
        self._seen_running = 0
        self._timer: Timer | None = None

    def begin(self, count: int) -> None:
        if count > 1 and self._leads:
            os.write(self._ours, bytes(count - 1))
            self._tickets_out, self._since = True, time.monotonic()
        self.watch()

    def watch(self, seconds: float = _FIRST_LOOK) -> None:
        self._timer = self._loop.after(seconds, self._look_if_slow)

    def look(self, recalled: bool = False) -> None:
        """Take back the jobs that have not started, and report the one that runs."""
        report = Report(self._crew, unstarted=self.stop(), recalled=recalled)
        job, elapsed = self._page[slots.JOB], self._elapsed()
        if elapsed and (recalled or job != self._seen_running):
            self._seen_running = report.running = job
            report.elapsed = elapsed
        self._on_look(report)

    def take_outcomes(self) -> bytes:
        return _drain(self._ours)

    def stop(self) -> int:
        """Let no further job start, and return how many that leaves."""
        were_out, self._tickets_out = self._tickets_out, False
        return len(_drain(self._theirs)) if were_out else 0

    def end(self) -> None:
        self.stop()
        self._seen_running = 0
        if self._timer:
            self._timer.cancel()

    def close(self) -> None:
        self.end()
        os.close(self._ours)
        os.close(self._theirs)

    def _look_if_slow(self) -> None:
        elapsed = self._elapsed()
        if elapsed > _LONG_JOB or (self._page[slots.JOB] and time.monotonic() - self._since > _OLD_BATCH):
            self.look()
        self.watch(min(max(elapsed, _FIRST_LOOK), _LONGEST_LOOK))

    def _elapsed(self) -> float:
        since = self._page[slots.SINCE]
        return since and (time.monotonic_ns() - since) / 1e9


def _drain(fd: int) -> bytes:
    """Read all that there is, however much the kernel lets it hold. Each write arrives whole."""
    data = b""
    try:
        while len(data) % _READ == 0 and (more := os.read(fd, _READ)):
            data += more
    except BlockingIOError:
        pass
    return data
