"""Measures what a worker and its descendants use, and holds them to their job's limit on memory.

The kernel gives the CPU time of a process that has been waited for, and the peak memory of each one alone.
What several hold at once, and any excess over a limit, can only be seen by looking while they run.
"""

import os
import signal
import struct
import time
from collections.abc import Callable
from typing import ClassVar

from hcrt.agent import processes
from hcrt.schedule.sizes import MIB, size_text
from hcrt.wire import memory
from hcrt.wire import page as slots
from hcrt.wire.control import Failed, Usage
from hcrt.wire.loop import Loop, Timer

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.01, 1.0
_FIRST_SAMPLE = 0.02
_FASTEST_GROWTH = 4e9  # Bytes a second. A job is looked at before it could reach its limit.
_COST_SHARE, _TOTAL_COST_SHARE = 0.05, 0.25  # Of one CPU: for sampling one worker, and all together.
# The host is told of a running job after a second, and then after each twentieth of its time.
_FIRST_REPORT, _REPORT_PERIOD, _REPORT_SHARE = 1.0, 2.0, 0.05
_LEAST_CPU = 0.01  # A job that was never sampled, and has used less, is too short to measure.
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # The second is what a shell makes of its child's death.


class Meter:
    _sampling: ClassVar[set["Meter"]] = set()
    _agent_peak = 0

    def __init__(
        self,
        loop: Loop,
        crew: int,
        job: int,
        page: int | None,
        limit: int,
        pids: Callable[[], list[int]],
        tell: Callable[[Usage | Failed], object],
        kill: Callable[[], object],
    ) -> None:
        """A command has a `job`. A worker that runs functions has a `page`, which says what it is running."""
        self._loop = loop
        self._crew = crew
        self._page = page
        self._limit = limit
        self._pids = pids
        self._tell = tell
        self._kill = kill
        self._timer: Timer | None = None
        self._reaped_cpu = 0.0
        self._peak = 0
        self._begin(job, 0)
        if page is None:
            self._sample_after(_FIRST_SAMPLE)

    def watch(self) -> None:
        """A function has run for long enough to be measured."""
        self._sample_after(0)

    def reaped(self, cpu_seconds: float, peak: int, was_spawned: bool) -> None:
        """Add what `wait4` has said of the worker, or of an orphan of it."""
        self._reaped_cpu += cpu_seconds
        # A spawned program begins with its parent's peak, and a warm worker has that of earlier jobs.
        if was_spawned and peak > Meter._agent_peak:
            Meter._agent_peak = memory.of_process().peak
        if self._page is None and not (was_spawned and peak <= Meter._agent_peak):
            self._peak = max(self._peak, peak - self._files)

    def explain_exit(self, code: int) -> None:
        """If the worker died because its machine ran out of memory, say so."""
        if code in _KILLED and self._kills and memory.oom_kills() > self._kills[0]:
            cause = (
                "was killed when its machine or cgroup ran out of memory, and had taken "
                f"{size_text(self._peak)}: give the jobs a `memory`, so that fewer run at once"
            )
            self._tell(Failed(self._crew, 0, cause, 128 + signal.SIGKILL))

    def close(self) -> None:
        """Report the totals, now that all the processes have ended."""
        self._stop()
        cpu_before, _ = self._follow_job()
        if self._job and (self._kills or self._reaped_cpu - cpu_before >= _LEAST_CPU):
            self._tell(Usage(self._crew, self._job, max(self._reaped_cpu - cpu_before, 0), self._peak))

    def _begin(self, job: int, since: int) -> None:
        self._job, self._since = job, since
        self._began = since / 1e9 or time.monotonic()
        self._report_at = self._began + _FIRST_REPORT
        self._peak = self._files = 0
        self._kills: list[int] = []  # The kernel's count at the last two reports: the latest may be too late.

    def _follow_job(self) -> tuple[float, int]:
        """See what a warm worker is running. Return its earlier jobs' CPU time, and the memory they left."""
        if self._page is None:
            return 0.0, 0
        page = memoryview(os.pread(self._page, slots.SIZE, 0)).cast("q")
        if page[slots.SINCE] != self._since:
            self._begin(page[slots.SINCE] and page[slots.JOB], page[slots.SINCE])
        return page[slots.CPU_BEFORE] / 1e6, page[slots.MEMORY_LEFT]

    def _sample(self) -> None:
        cpu_before, left = self._follow_job()
        if not self._job:
            return self._stop()
        cost, now, pids = -time.thread_time(), time.monotonic(), self._pids()
        limit = self._limit and self._limit + left
        used = self._measure(pids, limit)
        if limit and used > limit:
            return self._end_job(used - left)
        if self._page is not None:
            os.pwrite(self._page, struct.pack("3q", self._since, self._peak, self._files), 8 * slots.SAMPLED)
        self._kills = self._kills or [memory.oom_kills()]
        age = now - self._began
        if now >= self._report_at:
            self._report_at = now + max(_REPORT_PERIOD, age * _REPORT_SHARE)
            self._kills = [self._kills[-1], memory.oom_kills()]
            cpu = self._reaped_cpu + sum(map(processes.cpu_seconds, pids)) - cpu_before
            self._tell(Usage(self._crew, self._job, max(cpu, 0), self._peak))
        period = min(max(age / 8, _FIRST_SAMPLE), _LONGEST_PERIOD)
        if limit:
            period = min(period, max((limit - used) / _FASTEST_GROWTH, _SHORTEST_PERIOD))
        cost += time.thread_time()
        self._sample_after(max(period, cost / min(_COST_SHARE, _TOTAL_COST_SHARE / len(self._sampling))))

    def _measure(self, pids: list[int], limit: int) -> int:
        """Note the peak. Return the memory in use, or a figure between that and the limit."""
        every = {pid: memory.of_process(pid) for pid in pids}
        found = {pid: own for pid, own in every.items() if not own.is_same_as(every.get(own.parent))}
        for figures in found.values():
            self._files = max(self._files, figures.files)
            self._peak = max(self._peak, figures.held, figures.peak - self._files)
        used = sum(figures.held for figures in found.values())
        if used > self._peak + MIB or used > limit > 0:
            # Processes share pages. One that ends during a reading leaves its share to be counted again.
            used = sum(map(memory.share_of_process, found))
            if used > self._peak + MIB or used > limit > 0:
                used = min(used, sum(map(memory.share_of_process, found)))
                self._peak = max(self._peak, used)
        return used

    def _end_job(self, used: int) -> None:
        job = self._job
        self._stop()
        self._follow_job()
        if self._job == job:  # It has not ended while it was being measured.
            cause = (
                f"took {size_text(max(used, self._limit + MIB))} of memory, over its limit of "
                f"{size_text(self._limit)}: give it a larger `memory`"
            )
            self._tell(Failed(self._crew, 0, cause, None))
            self._kill()

    def _sample_after(self, seconds: float) -> None:
        self._stop()
        self._sampling.add(self)
        self._timer = self._loop.after(seconds, self._sample)

    def _stop(self) -> None:
        self._sampling.discard(self)
        if self._timer:
            self._timer.cancel()
