"""Finds the receivers of the messages of `hcrt.net`."""

from collections import defaultdict
from collections.abc import Callable

from hcrt.host.lifecycle.run import Run
from hcrt.schedule.state import JobEntry
from hcrt.wire.mail import Answer, Located, Lookup, Party


class Directory:
    def __init__(self, jobs: dict[int, JobEntry], run_of: Callable[[int], Run | None]) -> None:
        self._jobs = jobs
        self._run_of = run_of
        self._by_name: defaultdict[str, list[JobEntry]] = defaultdict(list)
        self._indexed = 0

    def look_up(self, question: Lookup) -> Answer:
        jobs, name = self._jobs, question.name
        for number in range(self._indexed + 1, len(jobs) + 1):
            self._by_name[jobs[number].name].append(jobs[number])
        self._indexed = len(jobs)
        # A job that was over before the asker was submitted is not the one that it means.
        since = jobs[question.asker[0]].submitted
        named = [job for job in self._by_name.get(name, ()) if job.ended is None or job.ended > since]
        live = [job for job in named if job.ended is None]
        answer = Answer(question.crew, question.serial)
        if len(live) > 1:
            answer.error = f"{len(live)} jobs are named {name!r}: give each its own name"
        elif named:
            answer.job = (live or named)[-1].id
        else:
            answer.error = f"no unfinished job is named {name!r}; `hcrt jobs` lists them"
            answer.may_come = True
        return answer

    def locate(self, to: Party) -> Located:
        number, rank = to
        job = self._jobs.get(number)
        if job is None:
            return Located(to, error=f"there is no job {number}; `hcrt jobs` lists them")
        if job.ended is not None:
            return Located(to, error=f"job {number} ({job.name}) has ended")
        if not 0 <= rank < job.options.ranks:
            last = job.options.ranks - 1
            return Located(to, error=f"job {number} ({job.name}) has ranks 0 to {last}, and no rank {rank}")
        if (run := self._run_of(number)) and not run.crew.terminated and rank < len(run.crew.nodes):
            return Located(to, (run.crew.nodes[rank], run.crew.id))
        return Located(to)
