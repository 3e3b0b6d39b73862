"""Measures each job of a warm worker apart from the others, at no cost to those too short to measure."""

import contextlib
import os
import resource
import time

from hcrt.wire import memory, system
from hcrt.wire import page as slots
from hcrt.wire.control import Outcome

SHORTEST_JOB = 0.01
STALE = 0.002  # Seconds after which the next job needs a new start for its counts.
_LEFT_SHARE = 8  # A worker is replaced once its jobs have left one part in so many of their limit behind.


class JobUsage:
    def __init__(self, page: memoryview, limit: int) -> None:
        self.counted_from = 0.0
        self._page = page
        self._limit = limit
        self._first_held = memory.private_bytes()
        self._cpu = 0.0
        self._child_peak = 0

    def restart(self, now: float) -> None:
        """Count from here on."""
        self.counted_from = now
        self._cpu, self._child_peak = _totals()
        self._page[slots.CPU_BEFORE] = int(self._cpu * 1e6)
        with contextlib.suppress(OSError):
            fd = os.open("/proc/self/clear_refs", os.O_WRONLY)
            try:
                os.write(fd, b"5")  # Resets the peak of resident memory.
            finally:
                os.close(fd)

    def measure(self, outcome: Outcome) -> None:
        """Fill in what the job that has just returned has used, with what the agent has seen of it."""
        (cpu, child_peak), own = _totals(), memory.of_process()
        since, sampled, files = self._page[slots.SAMPLED : slots.SAMPLED + 3]
        if since != self._page[slots.SINCE]:
            sampled = files = 0
        peak = max(own.peak, child_peak * (child_peak > self._child_peak))
        outcome.cpu_seconds = cpu - self._cpu
        outcome.peak_memory = max(sampled, own.held, peak - max(files, own.files))

    def has_left_little(self, lasting: int) -> bool:
        """Whether jobs with a limit have left little memory behind, apart from these bytes that all need.

        The agent does not hold that little against the next job.
        """
        left = self._page[slots.MEMORY_LEFT] = max(memory.private_bytes() - self._first_held - lasting, 0)
        return left <= self._limit // _LEFT_SHARE


def _totals() -> tuple[float, int]:
    """Return the CPU time of this process with the children that it has waited for, and their peak."""
    cpu, peak = system.usage_of(resource.getrusage(resource.RUSAGE_CHILDREN))
    return time.process_time() + cpu, peak
