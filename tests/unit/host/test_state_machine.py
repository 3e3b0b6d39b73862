"""Seeded runs of the host's state machine, with cancels, moves, stalls and deaths at any point."""

import contextlib
import re
from collections import Counter

import pytest

from hcrt.errors import Refused
from hcrt.host.lifecycle import core
from hcrt.host.lifecycle.phases import PHASES, drawing
from hcrt.schedule.records import Checkpointed, Ended, Moved, Requeued, Stayed
from tests.helpers.life_cycle import Work, World
from tests.helpers.paths import ROOT
from tests.helpers.schedule import CALL, COMMAND

SEEDS = range(150)
# None of these is a reason to run a job again.
SETBACKS = {"endless step": 0.02, "unpicklable": 0.05, "cut link": 0.03, "stalled fabric": 0.02}
FAULTS = SETBACKS | {
    "hung crew": 0.02,
    "unkillable": 0.03,
    "endless pickling": 0.01,
    "changed input": 0.2,
}


def test_an_idle_crew_is_retired_after_a_minute():
    world = World(0)
    world.in_host(world.submit, Work(0.001, "returns", False), CALL)
    world.run(until=lambda: world.run_state.jobs and not world.run_state.unfinished and not world.life.runs)
    idle_since = world.now
    assert world.life.crews.all
    world.run(until=lambda: not world.life.crews.all)
    assert 59 < world.now - idle_since < 65


def fill(world, failing):
    """Submit bursts of jobs over ten seconds, and have users and the host's stalls get in their way."""
    random = world.random

    def burst():
        task, ranks = random.choice((CALL, CALL, COMMAND)), random.choice((1, 1, 2, 3, 4))
        for _ in range(random.choice((1, 3, 30)) if task is CALL else 1):
            seconds = random.choice((0.0001, 0.003, 0.003, 0.003, 0.003, 0.05, 3))
            ends = random.choice(["returns"] * 12 + ["raises", "dies", "is killed"] * failing)
            work = Work(seconds, ends, loops=seconds > 1 and random.random() < 0.8)
            limit = 1 if seconds > 1 and random.random() < 0.2 else 1000 if work.loops else 4
            retries = random.choice((0, 1)) if failing else 0
            world.submit(work, task, ranks=ranks, timeout=limit, retries=retries, checkpoint_every=0.4)

    def cancel():
        granted = [job for job in world.work if world.scheduler.grant_of(job)]
        if jobs := granted or list(world.work):
            world.scheduler.cancel(world.now, random.choice(jobs), running=True)

    def migrate():
        with contextlib.suppress(Refused):
            job = random.choice(list(world.run_state.running) or [0])
            world.step(world.scheduler.migrate(world.now, job, None))

    def compact():
        for move in world.scheduler.compact(world.now):
            world.step(move)

    def stall():
        world.stalled_until = world.now + random.choice((0.1, 5, 70))

    for _ in range(8):
        at = 10 * random.random()
        world.after(at, world.in_host, burst)
        for action in (cancel, migrate, migrate, compact):
            world.after(at + random.choice((0.01, 0.1, 2)) * random.random(), world.in_host, action)
        if random.random() < 0.25:
            world.after(at + random.choice((0.1, 3)) * random.random(), stall)


def finish(world):
    """Run until every job has ended, and check that each did so once and that no node is stranded."""
    life, scheduler = world.life, world.scheduler
    world.run(until=lambda: world.now > 13 and not (world.run_state.unfinished or life.runs))
    endings = Counter(record.id for record in world.records if type(record) is Ended)
    assert endings == dict.fromkeys(world.work, 1)
    assert not scheduler.mover.moves and set(world.moves_ended.values()) <= {1}
    assert not any(world.going.values()) and not world.detached

    world.mishaps = {}
    everywhere = world.submit(Work(0.1), COMMAND, ranks=8 - len(world.dead))
    world.run(until=lambda: not world.run_state.unfinished, seconds=5)
    assert world.run_state.jobs[everywhere].state == "done"


def test_without_a_fault_no_job_runs_twice_or_is_wrongly_timed_out():
    seen = Counter()
    for seed in SEEDS:
        world = World(seed, SETBACKS if seed % 3 else {}, machines=1 + seed % 2)
        fill(world, failing=False)
        finish(world)
        for job in world.run_state.jobs.values():
            assert world.entered[job.id] <= 1 and job.attempts <= 1, (seed, job)
            if job.state != "cancelled" and world.work[job.id].seconds < (job.options.timeout or 1):
                assert job.state == "done", (seed, job)
            if job.state == "done" and job.task is CALL:
                assert world.results[job.id] == [b"%d" % rank for rank in range(job.options.ranks)]
            seen[job.state] += 1
        seen.update(map(type, world.records))
        assert Requeued not in seen, seed
        reasons = [record.reason for record in world.records if type(record) is Stayed]
        assert seed % 3 or not [why for why in reasons if re.search(r" in (time|\d+ s)", why)], seed
    assert all(seen[kind] > 10 for kind in ("cancelled", "timeout", Moved, Stayed, Checkpointed)), seen


def test_whatever_fails_each_job_ends_once_and_no_node_is_stranded():
    phases = set()
    for seed in SEEDS:
        world = World(seed, FAULTS | {"endless prelude": 0.05}, machines=1 + seed % 2)
        fill(world, failing=True)
        for node in world.random.sample(range(8), seed % 3):
            world.after(12 * world.random.random(), world.kill_node, node)
        finish(world)
        for job in world.run_state.jobs.values():
            assert job.state != "done" or world.work[job.id].ends == "returns", (seed, job)
        phases |= world.phases
    assert phases == PHASES.keys() - {"granted", "released"}


@pytest.mark.parametrize("mishaps", [{}, FAULTS])
def test_a_stop_at_any_point_leaves_no_worker_and_fails_no_job(mishaps):
    for seed in SEEDS:
        world = World(seed, mishaps)
        fill(world, failing=False)
        life, moment = world.life, 12 * world.random.random()
        world.run(until=lambda: world.now > moment)  # noqa: B023
        saving = [run.job for run in life.runs.values() if run.can_pause and run.job.task is COMMAND]
        world.step(core.Shutdown("a test", checkpoint=True))
        world.run(until=lambda: not (life.is_saving or life.runs))  # noqa: B023
        assert not world.run_state.running
        if not mishaps:
            world.run(until=lambda: not life.crews.all)  # noqa: B023
            assert not world.workers and not world.run_state.counts["failed"]
            assert all(job.ended or job.checkpoint is not None for job in saving)


def test_the_manual_draws_the_phases_from_their_table():
    assert drawing() in (ROOT / "docs/architecture.md").read_text()
