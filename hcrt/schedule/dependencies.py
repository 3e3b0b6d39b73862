"""Jobs that wait for other jobs. Those with the same `after` and `after_any` share one wait."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from hcrt.schedule.records import JobRanges, Options
from hcrt.schedule.state import JobEntry, job_ids

_HOW = {"failed": "failed", "timeout": "timed out", "cancelled": "was cancelled", "skipped": "was skipped"}


class Prerequisites(Struct, gc=False):
    pending: int = 0
    broken: str = ""  # Why its jobs are skipped.
    jobs: list[JobEntry] = []


class Dependencies:
    def __init__(self, jobs: dict[int, JobEntry]) -> None:
        self._jobs = jobs
        self._waits: dict[tuple[JobRanges, JobRanges], Prerequisites] = {}
        self._first_failures: dict[int, JobEntry] = {}  # By skipped job.
        # By job, the waits that it is part of, and whether each needs it to be done.
        self.awaited: dict[int, list[tuple[Prerequisites, bool]]] = {}

    def wait_for(self, options: Options) -> Prerequisites:
        key = options.after, options.after_any
        wait = self._waits.get(key)
        if wait is None:
            wait = self._waits[key] = Prerequisites()
            for ranges, must_be_done in zip(key, (True, False), strict=True):
                for job in map(self._jobs.__getitem__, job_ids(ranges)):
                    if must_be_done and job.state in _HOW:
                        wait.broken = self._skip_reason(job)
                        return wait
                    if job.ended is None:
                        wait.pending += 1
                        self.awaited.setdefault(job.id, []).append((wait, must_be_done))
        return wait

    def ended(self, job: JobEntry) -> list[tuple[JobEntry, str]]:
        """Return the jobs that now wait no longer, each with the reason to skip it or ""."""
        freed = []
        for wait, must_be_done in self.awaited.pop(job.id, ()):
            wait.pending -= 1
            if must_be_done and job.state != "done" and not wait.broken:
                wait.broken = self._skip_reason(job)
            if wait.broken or not wait.pending:
                freed += [(waiter, wait.broken) for waiter in wait.jobs]
                wait.jobs.clear()
        return freed

    def _skip_reason(self, job: JobEntry) -> str:
        first = job
        while first.state == "skipped" and (earlier := self._cause(first)):
            first = earlier
        if first is job:
            return f"job {job.id} {_HOW[job.state]}"
        self._first_failures[job.id] = first
        return f"job {first.id} ({first.name}) {_HOW[first.state]}, so job {job.id} was skipped"

    def _cause(self, skipped: JobEntry) -> JobEntry | None:
        earlier = map(self._jobs.__getitem__, job_ids(skipped.options.after))
        return self._first_failures.get(skipped.id) or next((j for j in earlier if j.state in _HOW), None)


def dependents(options: dict[int, Options], ids: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield each other job that waits for these, directly or not, with the job that leads to it."""
    groups: defaultdict[JobRanges, list[int]] = defaultdict(list)
    for job, own in options.items():
        if own.after or own.after_any:
            groups[own.after + own.after_any].append(job)
    waiters: defaultdict[int, list[list[int]]] = defaultdict(list)
    for ranges, group in groups.items():
        for job in job_ids(ranges):
            waiters[job].append(group)
    reached = list(ids)
    seen = set(reached)
    for job in reached:
        for group in waiters.get(job, ()):
            fresh = [waiter for waiter in group if waiter not in seen]
            group.clear()  # A sweep that waits for a sweep costs their sum, and not their product.
            seen.update(fresh)
            reached += fresh
            yield from ((waiter, job) for waiter in fresh)
