"""Adds up what the ranks of a job have used, over all the crews of one attempt."""

from hcrt.host.lifecycle.core import Core
from hcrt.schedule.records import Measured

Counted = dict[tuple[int, int], float]  # The CPU time of a crew that has been added so far, by job and rank.


class Accounts:
    def __init__(self, core: Core) -> None:
        self.unrecorded: dict[int, tuple[float, int]] = {}  # By job: further CPU time, and a peak.
        self._core = core

    def add(self, counted: Counted, job: int, rank: int, cpu_seconds: float, peak_memory: int) -> None:
        """Take note of a rank's totals so far."""
        more = max(cpu_seconds - counted.get((job, rank), 0), 0)
        counted[job, rank] = counted.get((job, rank), 0) + more
        cpu, peak = self.unrecorded.get(job, (0, 0))
        self.unrecorded[job] = cpu + more, max(peak, peak_memory)

    def record(self) -> None:
        """Put the new totals into the journal: once for all the ranks that have reported meanwhile."""
        core = self._core
        for job in list(map(core.jobs.__getitem__, self.unrecorded)):
            if job.state != "queued":
                cpu, peak = self.unrecorded.pop(job.id)
                cpu, peak = cpu + (job.cpu_seconds or 0), max(peak, job.peak_memory or 0)
                core.scheduler.record(Measured(core.now, job.id, round(cpu, 3), peak or None))
            elif not core.scheduler.grant_of(job.id):  # That attempt is over, and the next counts anew.
                del self.unrecorded[job.id]
