"""Tells nodes where a rank of a job is, for the letters of `hcrt.net`."""

from typing import TYPE_CHECKING

from hcrt.schedule.ledger import Job
from hcrt.wire.mail import Addressee, Located

if TYPE_CHECKING:
    from hcrt.host.host import Host


class Directory:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self._by_name: dict[str, list[Job]] = {}
        self._indexed = 0

    def locate(self, to: Addressee) -> Located:
        name, rank = to
        jobs = self._named(name)
        live = [job for job in jobs if job.ended is None]
        if not live:
            problem = f"job {name!r} has ended" if jobs else f"there is no job {name!r}"
            return Located(to, error=problem, may_come=not jobs)
        if len(live) > 1:
            return Located(to, error=f"{len(live)} jobs are named {name!r}: give each its own name")
        job = live[0]
        if not 0 <= rank < job.options.ranks:
            return Located(
                to, error=f"job {name!r} has ranks 0 to {job.options.ranks - 1}, and no rank {rank}"
            )
        for run in self._host.runs.values():
            if job.id in run.grant.jobs and rank < len(run.crew.nodes):
                return Located(to, (run.crew.nodes[rank], run.crew.id, job.id))
        return Located(to)

    def _named(self, name: int | str) -> list[Job]:
        jobs = self._host.ledger.jobs
        if isinstance(name, int):
            return [jobs[name]] if name in jobs else []
        for number in range(self._indexed + 1, len(jobs) + 1):
            if jobs[number].options.name:
                self._by_name.setdefault(jobs[number].options.name, []).append(jobs[number])
        self._indexed = len(jobs)
        return self._by_name.get(name, [])
