"""Jobs that wait for other jobs. Those with the same `after` share one wait."""

from msgspec import Struct

from hcrt.schedule.ledger import Job, job_ids
from hcrt.schedule.records import JobRanges

_HOW = {"failed": "failed", "timeout": "timed out", "cancelled": "was cancelled", "skipped": "was skipped"}


class Wait(Struct, gc=False):
    pending: int = 0
    broken: str = ""  # Why its jobs are skipped.
    jobs: list[Job] = []


class Dependencies:
    def __init__(self, jobs: dict[int, Job]) -> None:
        self._jobs = jobs
        self._waits: dict[JobRanges, Wait] = {}
        self.awaited: dict[int, list[Wait]] = {}

    def wait_for(self, after: JobRanges) -> Wait:
        wait = self._waits.get(after)
        if wait is None:
            wait = self._waits[after] = Wait()
            for job in map(self._jobs.__getitem__, job_ids(after)):
                if job.state in _HOW:
                    wait.broken = _skip_reason(job)
                    break
                if job.state != "done":
                    wait.pending += 1
                    self.awaited.setdefault(job.id, []).append(wait)
        return wait

    def ended(self, job: Job) -> list[tuple[Job, str]]:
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


def _skip_reason(job: Job) -> str:
    return f"job {job.id} {_HOW[job.state]}"
