"""Seeded mixtures of every fault on 16 real nodes. A seed fixes the jobs and the blows, not the timing."""

import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import hcrt
from hcrt.client.connection import Connection
from hcrt.schedule.records import Ended, Moving, NodeChanged, Requeued
from hcrt.store.rundir import RunDirectory
from hcrt.wire.requests import Fault, Heal
from tests.helpers import work
from tests.helpers.faults import (
    doomed_cube,
    journal,
    node_processes,
    shared_memory,
    spring,
    states,
    workers_of,
)
from tests.helpers.program import TIMEOUT, signal_all, until

JOBS, WAVES = 200, 8
SCRIPT = "from mpi4py import MPI; w = MPI.COMM_WORLD; x = w.allreduce({}); w.rank or print(x)"
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 100))]


class Mixture:
    """Submits jobs, and keeps for each a check of its answer."""

    def __init__(self, cube, rng):
        self.checks = {}
        self._cube = cube
        self._rng = rng
        self._table = cube.share(np.arange(200_000))
        self._numbers = count()

    def on(self, ranks, **options):
        return self._cube.options(ranks=ranks, retries=WAVES, **options)  # Only a killed worker needs them.

    def expect(self, job, answer, seen=lambda job: job.result()):
        self.checks[job] = lambda: seen(job) == answer
        return job

    def loop(self, ranks, steps, cells, **options):
        job = self.on(ranks, **options).submit(work.mix, steps, cells)

        def check():
            taken, checksum, _ = job.result()
            return taken == (steps or taken) and checksum == work.mixed(ranks, taken, cells)

        self.checks[job] = check
        return job

    def add(self):
        x, ranks = next(self._numbers), self._rng.choice([2, 2, 3, 4])
        weights = {"plain": 50, "mpi": 8, "heir": 10, "shell": 10, "large": 4, "shared": 4, "raises": 2}
        weights |= {"script": 1, "loop": 2, "ring": 2}
        match self._rng.choices(list(weights), weights.values())[0]:
            case "plain":
                return self.expect(self.on(1).submit(pow, x, 2), x * x)
            case "mpi":
                sums = [ranks * x + sum(range(ranks))] * ranks
                return self.expect(self.on(ranks).submit(work.total, x), sums, hcrt.Job.rank_results)
            case "heir":
                parent = self.expect(self.on(1).submit(abs, -x), x)
                return self.expect(self.on(1).submit(pow, parent, 3), x**3)
            case "shell":
                return self.expect(self.on(1).run(["sh", "-c", f"sleep 0.02; echo {x}"]), f"{x}\n", printed)
            case "script":
                job = self.on(2).run([sys.executable, "-c", SCRIPT.format(x)])
                return self.expect(job, f"{2 * x}\n", printed)
            case "large":
                return self.expect(self.on(1).submit(bytes.upper, b"x" * (2**20 + x)), b"X" * (2**20 + x))
            case "shared":
                return self.expect(self.on(1).submit(np.take, self._table, x), x)
            case "raises":
                job = self._cube.submit(int, f"not {x}")
                return self.expect(job, True, lambda job: f"not {x}" in str(job.exception()) or killed(job))
            case "loop":
                return self.loop(ranks - 1, 5, 1000, checkpoint_every=0.01)
            case "ring":
                messages = [x + (rank - 1) % ranks for rank in range(ranks)]
                return self.expect(self.on(ranks).submit(work.ring, x), messages, hcrt.Job.rank_results)


def printed(job):
    return job.result().stdout


def killed(job):
    return "SIGKILL" in str(job.exception())


class Saboteur:
    """Every blow leaves the living nodes joined: the 4-cube bears any three faults."""

    def __init__(self, cube, rng):
        self.memory = set()
        self.nodes = node_processes(cube.nodes())
        self.dead, self.frozen, self.workers_killed = set(), set(), 0
        self._cube = cube
        self._rng = rng
        self._ever_frozen = set()
        self._broken_link = False

    def strike(self, blow, among=None):
        sound = self.nodes.keys() - self.dead - self.frozen
        busy = {name for name, state in states(self._cube).items() if state == "busy"}
        name = self._rng.choice(sorted(sound.intersection(among or busy) or sound))
        workers = workers_of(self.nodes[name])
        self.memory |= shared_memory([self.nodes[name], *workers])
        print(f"{time.time():.3f}", blow, name)
        if blow == "worker":
            self.workers_killed += len(workers)
            signal_all(workers, signal.SIGKILL)
            return
        if len(self.dead) + len(self.frozen) + self._broken_link == 3:
            self.mend()
        if blow == "kill":
            self.dead.add(name)
            self.nodes[name].kill()
        elif blow == "stop":
            self.frozen.add(name)
            self._ever_frozen.add(name)
            self.nodes[name].suspend()
        else:
            self._broken_link = True
            neighbour = f"{int(name, 2) ^ 1 << self._rng.randrange(4):04b}"
            self._ask(Fault([name, neighbour], corrupt=self._rng.random() < 0.5))

    def mend(self):
        while self.frozen:
            name = self.frozen.pop()
            until(lambda name=name: states(self._cube)[name] == "down")
            self.nodes[name].resume()
            until(lambda name=name: states(self._cube)[name] != "down")
        self._broken_link = False
        self._ask(Heal())

    def check_verdicts(self):
        down = {f"{record.node:04b}" for record in journal(NodeChanged) if record.state == "down"}
        assert down == self.dead | self._ever_frozen

    def _ask(self, request):
        with closing(Connection(RunDirectory("run"))) as host, suppress(hcrt.Refused):  # An end is down.
            host.ask(request)


def strike_a_checkpoint(cube, job, saboteur, blow):
    spring(f"trap-saving-{job.id}")
    saboteur.strike(blow, cube.jobs()[job.id - 1]["nodes"])
    os.unlink("sprung")


def strike_a_move(cube, job, saboteur, blow, side):
    with ThreadPoolExecutor(1) as thread:
        moves = [thread.submit(cube.migrate, job)]

        def keep_asking():
            if moves[-1].done():
                assert isinstance(moves[-1].exception(), hcrt.Refused | None)
                moves.append(thread.submit(cube.migrate, job))

        spring(f"trap-{side}-{job.id}", keep_asking)
        targets = [move.to for move in journal(Moving) if move.id == job.id] or [()]
        saboteur.strike(blow, [*cube.jobs()[job.id - 1]["nodes"], *(f"{node:04b}" for node in targets[-1])])
        os.unlink("sprung")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_job_ends_once_with_the_right_answer(seed):
    rng = random.Random(seed)
    blows = ["stop", "worker", "link", *["kill"] * rng.randint(1, 3)]
    blows += rng.choices(["worker", "link"], k=WAVES - len(blows))
    rng.shuffle(blows)
    while blows[::-1].index("kill") > 0 and blows.count("kill") == 3:  # No fault may come on top of three.
        rng.shuffle(blows)
    moments = ["checkpoint", "checkpoint", "saving", "restoring", *["any"] * (WAVES - 4)]
    rng.shuffle(moments)
    with doomed_cube(16) as cube:
        jobs, saboteur = Mixture(cube, rng), Saboteur(cube, random.Random(seed))
        saver = jobs.loop(2, None, rng.choice([1000, 200_000]), checkpoint_every=0.01)
        mover = jobs.loop(2, None, rng.choice([1000, 200_000]), checkpoint_every=0)
        for wave, (blow, moment) in enumerate(zip(blows, moments, strict=True), start=1):
            while len(jobs.checks) < wave * JOBS // WAVES:
                last = jobs.add()
            if moment == "checkpoint":
                strike_a_checkpoint(cube, saver, saboteur, blow)
            elif moment == "any":
                wait([last], timeout=rng.uniform(0, 0.1))
                saboteur.strike(blow)
            else:
                strike_a_move(cube, mover, saboteur, blow, moment)
        saboteur.mend()
        Path("go").touch()
        assert not wait(jobs.checks, TIMEOUT).not_done, [job for job in cube.jobs() if not job["ended"]]
        assert [job.id for job, check in jobs.checks.items() if not check()] == []
        until(lambda: Counter(states(cube).values())["free"] == 16 - len(saboteur.dead))
        saboteur.memory |= shared_memory(w for node in saboteur.nodes.values() for w in workers_of(node))
    assert sorted(record.id for record in journal(Ended)) == list(range(1, len(jobs.checks) + 1))
    failures = [record.reason for record in journal(Requeued) if record.cause == "failure"]
    assert len(failures) <= saboteur.workers_killed
    assert [reason for reason in failures if "SIGKILL" not in reason] == []
    saboteur.check_verdicts()
    assert [file for file in saboteur.memory if os.path.exists(file)] == []
    assert list(Path("run").glob("checkpoints/*")) == []
    lines = Path("run/launch.log").read_text().splitlines()
    assert [line for line in lines if " INFO " not in line and "was killed by SIGKILL" not in line] == []
