"""Jobs that wait for other jobs. Those with the same `after` share one wait."""

from msgspec import Struct

from hcrt.schedule.records import JobRanges
from hcrt.schedule.state import JobEntry, job_ids

_HOW = {"failed": "failed", "timeout": "timed out", "cancelled": "was cancelled", "skipped": "was skipped"}


class Prerequisites(Struct, gc=False):
    pending: int = 0
    broken: str = ""  # Why its jobs are skipped.
    jobs: list[JobEntry] = []


class Dependencies:
    def __init__(self, jobs: dict[int, JobEntry]) -> None:
        self._jobs = jobs
        self._waits: dict[JobRanges, Prerequisites] = {}
        self.awaited: dict[int, list[Prerequisites]] = {}

    def wait_for(self, after: JobRanges) -> Prerequisites:
        wait = self._waits.get(after)
        if wait is None:
            wait = self._waits[after] = Prerequisites()
            for job in map(self._jobs.__getitem__, job_ids(after)):
                if job.state in _HOW:
                    wait.broken = _skip_reason(job)
                    break
                if job.state != "done":
                    wait.pending += 1
                    self.awaited.setdefault(job.id, []).append(wait)
        return wait

    def ended(self, job: JobEntry) -> list[tuple[JobEntry, str]]:
        """Return the jobs that now wait no longer, each with the reason to skip it or ""."""
        freed = []
        for wait in self.awaited.pop(job.id, ()):
            wait.pending -= 1
            if job.state != "done" and not wait.broken:
                wait.broken = _skip_reason(job)
            if wait.broken or not wait.pending:
                freed += [(waiter, wait.broken) for waiter in wait.jobs]
                wait.jobs.clear()
        return freed

    def forget_failures(self) -> None:
        self._waits = {after: wait for after, wait in self._waits.items() if not wait.broken}


def _skip_reason(job: JobEntry) -> str:
    return f"job {job.id} {_HOW[job.state]}"
