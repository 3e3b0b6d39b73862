"""The processes that a worker leaves behind: how long to wait for them, and what the job's log is told."""

import os
import select
import time
from collections.abc import Sequence

from hcrt.agent.processes import cpu_ticks
from hcrt.wire.system import process_status

_PERIOD = 2.0  # They are idle once they have used less than the share below of one CPU for this long.
_IDLE_SHARE = 0.05
_LONGEST_WORK = 60.0


class Remnants:
    """As under mpiexec, a command lasts until its output is closed, so a filter in `>(...)` finishes.

    Processes that have let go of the output are waited for while they work, within a limit.
    """

    def __init__(self, pipes: Sequence[int]) -> None:
        self._poll = select.poll()
        for pipe in pipes:
            self._poll.register(pipe, select.POLLHUP)
        self._pipes = len(pipes)
        self._busy_at = self._writing_at = self._since = time.monotonic()
        self._ticks = 0
        self._announced = False

    def are_worth_waiting_for(self, pids: Sequence[int]) -> bool:
        now = time.monotonic()
        if len(self._poll.poll(0)) < self._pipes:
            self._busy_at = self._writing_at = now
        ticks = sum(map(cpu_ticks, pids))
        if abs(ticks - self._ticks) > _IDLE_SHARE * _PERIOD * os.sysconf("SC_CLK_TCK"):
            self._busy_at, self._ticks = now, ticks
        return now - self._busy_at < _PERIOD and now - self._writing_at < _LONGEST_WORK

    def explain_wait(self, pids: Sequence[int]) -> str:
        """Return, once, why a job that seems to be over is not."""
        if self._announced or self._writing_at - self._since < _PERIOD:
            return ""
        self._announced = True
        return f"the program has exited, and the job waits for {describe(pids)} to close its output"

    @property
    def next_look(self) -> float:
        return min((time.monotonic() - self._since) / 8 + 0.002, _PERIOD / 4)


def describe(pids: Sequence[int]) -> str:
    return ", ".join(f"{process_status(pid)[0]} (pid {pid})" for pid in pids[:8]) + ", ..." * (len(pids) > 8)
