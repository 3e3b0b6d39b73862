"""A steady load of jobs that tell where, when and how often they have run."""

import fcntl
import json
import os
import socket
import time
from collections import defaultdict
from concurrent.futures import wait
from itertools import count
from pathlib import Path

import numpy as np

import hcrt
from hcrt.schedule.records import Ended, Requeued
from tests.helpers import work
from tests.helpers.faults import journal
from tests.helpers.program import TIMEOUT

SHELL = """
exec 9>locks/$HCRT_JOB; flock -n 9 || touch overlap
echo "[$HCRT_JOB, [\\"$(hostname)\\"]]" >> starts
i=0; until [ $i -ge $0 ] && [ -e $1 ]; do echo $i; i=$((i + 1)); sleep 0.01; done; echo $i $$
"""


def talk(least, gate, *_):
    """Print a line for each step of a loop with MPI in it, until the file `gate` is there."""
    from mpi4py import MPI

    world, job = MPI.COMM_WORLD, hcrt.here().job
    with open(f"locks/{job}-{world.rank}", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            Path("overlap").touch()
        machines = world.allgather(socket.gethostname())
        if world.rank == 0:
            with open("starts", "a") as starts:
                print(json.dumps([job, machines]), file=starts)
        for step in count():
            if meet(world, step >= least and os.path.exists(gate)):
                return step
            print(world.rank, step, flush=True)


def meet(world, is_done):
    """An allreduce that sleeps, so that many ranks can share a few cores."""
    from mpi4py import MPI

    answer = np.zeros(1, bool)
    request = world.Iallreduce(mine := np.array([is_done]), answer, MPI.LAND)  # noqa: F841
    time.sleep(0.01)
    while not request.Test():
        time.sleep(0.002)
    return answer[0]


class Load:
    """Each job has a check of its answer. Long ones go on until `finish`."""

    def __init__(self, cube, rng):
        Path("locks").mkdir()
        Path("starts").touch()
        self.checks = {}
        self._cube = cube
        self._rng = rng
        self._table = cube.share(np.arange(200_000))
        self._numbers = count()

    def function(self, ranks, steps=0, gate="go", *more):
        job = self._cube.options(ranks=ranks).submit(talk, steps, gate, *more)

        def check():
            lines = self.printed(job)
            for rank in range(ranks):
                own = [line for line in lines if line.startswith(f"{rank} ")]
                assert own == [f"{rank} {step}" for step in range(job.result())]

        self.checks[job] = check
        return job

    def command(self, steps=0, gate="go"):
        job = self._cube.options(stdout=f"copy-{(x := next(self._numbers))}").run(
            ["sh", "-c", SHELL, str(steps), gate]
        )

        def check():
            *lines, last = job.result().stdout.splitlines()
            assert lines == list(map(str, range(int(last.split()[0]))))
            assert Path(f"copy-{x}").read_text() == job.result().stdout

        self.checks[job] = check
        return job

    def add(self):
        """Submit a short job, or two."""
        cube, x, ranks = self._cube, next(self._numbers), self._rng.choice([2, 2, 3])
        weights = {
            "plain": 8,
            "talk": 4,
            "mpi": 2,
            "shell": 3,
            "heir": 2,
            "large": 1,
            "shared": 1,
            "raises": 1,
            "ring": 1,
        }
        match self._rng.choices(list(weights), weights.values())[0]:
            case "plain":
                return self._expect(cube.submit(pow, x, 2), x * x)
            case "talk":
                return self.function(1, self._rng.randrange(8), "starts")
            case "mpi":
                return self.function(ranks, self._rng.randrange(8), "starts")
            case "shell":
                return self.command(self._rng.randrange(8), "starts")
            case "heir":
                quick, slow = self._expect(cube.submit(abs, -x), x), self.function(1, 5, "starts")
                return self._expect(cube.submit(pow, quick, slow), x**5)
            case "large":
                return self._expect(cube.submit(bytes.upper, b"x" * (2**20 + x)), b"X" * (2**20 + x))
            case "shared":
                return self._expect(cube.submit(np.take, self._table, x), x)
            case "raises":
                job = cube.submit(int, f"not {x}")
                return self._expect(job, True, lambda job: isinstance(job.exception(), ValueError))
            case "ring":
                messages = [x + (rank - 1) % ranks for rank in range(ranks)]
                job = cube.options(ranks=ranks).submit(work.ring, x)
                return self._expect(job, messages, hcrt.Job.rank_results)

    def starts(self):
        """Return the machines of each start of each job that talks."""
        found = defaultdict(list)
        for job, machines in map(json.loads, Path("starts").read_text().splitlines()):
            found[job].append(machines)
        return found

    def printed(self, job):
        """Return the lines of the job's last attempt."""
        path = self._cube.dir / f"logs/{job.id}.log"
        log = path.read_text() if path.exists() else ""
        return [line[3:] for line in log.split("0h queued again")[-1].splitlines() if line[1:3] == "o "]

    def finish(self, lost=()):
        """Check every job. Only those that had a rank on a machine that was lost may have run again."""
        Path("go").touch()
        assert not wait(self.checks, TIMEOUT).not_done, [job for job in self._cube.jobs() if not job["ended"]]
        for check in self.checks.values():
            check()
        assert not os.path.exists("overlap")
        ended = [record.id for record in journal(Ended, self._cube.dir)]
        again = [each for each in journal(Requeued, self._cube.dir) if each.cause != "unstarted"]
        repeated = [
            each.id for each in again if each.cause == "reopened"
        ]  # Their results went with a machine.
        assert sorted(ended) == sorted([*range(1, len(self.checks) + 1), *repeated])
        assert [each for each in again if not lost or each.cause not in ("node", "reopened")] == []
        for job, starts in self.starts().items():
            assert all(set(machines) & set(lost) for machines in starts[:-1]), (job, starts)
        if not lost:
            assert {job["attempts"] for job in self._cube.jobs()} == {1}

    def _expect(self, job, answer, seen=hcrt.Job.result):
        def check():
            assert seen(job) == answer

        self.checks[job] = check
        return job
