"""Jobs that loop until they are told to end, and ways to see what became of them."""

import time
from pathlib import Path

import pytest

import hcrt
from hcrt.cli import live
from hcrt.schedule.records import Moved, Stayed
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from tests.helpers.cubes import until, world

TIMEOUT = 60


def counting(folder, before=None, each=None, extra=None):
    """Step until the file `end` appears, and return this rank's last node.

    `before()` runs ahead of the loop and `each(i)` in every step. The state carries `extra()` along.
    """
    first = hcrt.here()
    comm = world() if first.size > 1 else None
    if before:
        before()

    def step(state, i):
        assert (state["rank"], state["steps"]) == (hcrt.here().rank, i)
        if each:
            each(i)
        time.sleep(0.005)
        ended = Path(folder, "end").exists()
        return state | {"steps": i + 1, "ended": comm.bcast(ended) if comm else ended}

    start = {"rank": first.rank, "steps": 0, "ended": False}
    hcrt.iterate(step, lambda: start | {"extra": extra and extra()}, until=lambda state: state["ended"])
    return hcrt.here().node


def await_file(path):
    until(Path(path).exists)


def ask(cube, request):
    return live.ask(RunDirectory(cube.dir), request)


class Stage:
    """A cube and a folder, and the jobs that one test has started there."""

    def __init__(self, cube, folder):
        self.cube, self.folder, self.jobs = cube, folder, []

    def submit(self, on, function, *args, **options):
        """Start a job on the subcube `on`, or anywhere if that is a number of ranks."""
        where = {"ranks": on} if isinstance(on, int) else {"ranks": 1 << on.count("*"), "on": on}
        self.jobs.append(self.cube.options(**where, **options).submit(function, *args))
        return self.jobs[-1]

    def run(self, argv, **options):
        self.jobs.append(self.cube.options(**{"cwd": self.folder} | options).run(argv))
        return self.jobs[-1]

    def loop(self, on, before=None, each=None, extra=None, **options):
        job = self.submit(on, counting, self.folder, before, each, extra, **options)
        self.await_movable(job)
        return job

    def occupy(self, on):
        job = self.submit(on, await_file, self.folder / "end")
        until(job.running)
        return job

    def await_movable(self, job):
        """The host looks at a destination once a new job has reached its loop, or has had its time to."""

        def looks():
            with pytest.raises(hcrt.Refused) as refusal:
                self.cube.migrate(job, "nowhere")
            assert not job.done(), job.result()
            return "nowhere" in str(refusal.value)

        until(looks)

    def touch(self, name):
        (self.folder / name).touch()

    def end(self, job):
        """Let every job end, and return the nodes on which this one did, in its only attempt."""
        self.touch("end")
        nodes = job.rank_results(TIMEOUT)
        assert self.record(job)["attempts"] == 1
        return nodes

    def record(self, job):
        return self.cube.jobs()[job.id - 1]

    def events(self, job, kind):
        self.cube.jobs()  # The journal is now up to date.
        records = JournalReader(RunDirectory(self.cube.dir)).read()
        return [record for record in records if type(record) is kind and record.id == job.id]

    def paths(self, job, width=3):
        """Return the hops of each rank in the job's last move."""
        return [[f"{node:0{width}b}" for node in path] for path in self.events(job, Moved)[-1].paths]

    def why_stayed(self, job):
        return [record.reason for record in self.events(job, Stayed)]

    def clear(self):
        for job in self.jobs:
            job.kill()
        # A job that takes every node shows that none is still held, or promised to a move.
        free = sum(node["state"] in ("free", "busy") for node in self.cube.nodes())
        assert self.cube.options(ranks=free).run(["true"]).result(TIMEOUT).returncode == 0
