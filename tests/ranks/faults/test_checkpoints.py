"""Checkpoints of `iterate` jobs, on real ranks."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import hcrt
from hcrt.host.lifecycle.checkpoints import DEFAULT_PERIOD
from hcrt.schedule.records import Checkpointed, Requeued
from tests.helpers import work
from tests.helpers.cubes import by_value, record
from tests.helpers.faults import doomed_cube, journal, node_processes, small_disk, spring, workers_of
from tests.helpers.paths import DATA
from tests.helpers.program import TIMEOUT, Shell, signal_all, until

by_value(__name__)


def saved_steps(job, folder="run"):
    return [saved.step for saved in journal(Checkpointed, folder) if saved.id == job.id]


def held_after_two_checkpoints(cube, **options):
    """Start a job, and hold it while it saves, so that its files stay as they are."""
    job = cube.options(ranks=2, checkpoint_every=0.01, **options).submit(work.mix)
    until(lambda: len(set(saved_steps(job))) >= 2)
    spring(f"trap-saving-{job.id}")
    return job


def node_of(cube, job):
    return node_processes(cube.nodes())[record(cube, job)["nodes"][1]]


def went_on_from(job):
    until(lambda: len(work.entries(job.id)) == 2)
    Path("go").touch()
    steps, checksum, first = job.result(TIMEOUT)
    assert checksum == work.mixed(2, steps)
    for name in ("go", "sprung"):
        os.unlink(name)
    return first


def test_a_retry_goes_on_from_the_newest_whole_checkpoint():
    with doomed_cube(3) as cube:
        for damaged in range(3):
            job = held_after_two_checkpoints(cube, retries=1)
            expected = [*saved_steps(job)[:-3:-1], 0][damaged]
            files = sorted(Path(f"run/checkpoints/{job.id}").iterdir(), key=lambda file: -int(file.stem))
            for file in files[:damaged]:
                content = bytearray(file.read_bytes())
                content[-100] ^= 1  # In the last rank's state: the first rank's must not be used alone.
                file.write_bytes(content)
            signal_all(workers_of(node_of(cube, job)), signal.SIGKILL)
            assert went_on_from(job) == expected
        job = held_after_two_checkpoints(cube)
        newest = saved_steps(job)[-1]
        node_of(cube, job).kill()
        assert went_on_from(job) == newest
    assert [requeued.cause for requeued in journal(Requeued)] == ["failure"] * 3 + ["node"]
    assert os.listdir("run/checkpoints") == []


def hold_a_lock_at_first():
    def step(state, i):
        time.sleep(0.01)
        return None if os.path.exists("mended") else threading.Lock()

    return hcrt.iterate(step, threading.Lock, until=lambda _: os.path.exists("go"))


def test_a_state_that_cannot_be_saved_is_reported_for_as_long_as_it_lasts():
    with doomed_cube(1) as cube:
        job = cube.options(checkpoint_every=0.01).submit(hold_a_lock_at_first)
        reason = until(lambda: record(cube, job)["state"] == "running" and record(cube, job)["reason"])
        assert "could not be checkpointed" in reason and "lock" in reason
        Path("mended").touch()
        until(lambda: saved_steps(job))
        assert record(cube, job)["reason"] == ""
        Path("go").touch()
        assert job.result(TIMEOUT) is None


def test_a_checkpoint_that_does_not_fit_on_the_disk_costs_the_job_nothing(folder):
    with small_disk(folder / "run"), doomed_cube(1) as cube:
        job = cube.options(checkpoint_every=0.2).submit(work.mix, cells=100_000)
        until(lambda: "No space left" in record(cube, job)["reason"])
        Path("go").touch()
        steps, checksum, _ = job.result(TIMEOUT)
        assert checksum == work.mixed(1, steps, 100_000)


def test_a_checkpoint_and_undelivered_messages_of_format_1_are_resumed(folder):
    shutil.copytree(DATA / "format-1-net", "d")
    shell = Shell(folder)
    shell.hcrt("resume", "--dir", "d")
    total = sum(range(4)) + sum(range(97))
    for rank in range(2):
        printed = shell.hcrt("logs", "talker", "--rank", str(rank), "--dir", "d").stdout
        assert printed == f"checkpoint hello from {1 - rank} {total} 97 98 99\n"
    assert shell.hcrt("logs", "late", "--dir", "d").stdout == "left behind\n"


@pytest.mark.slow
@pytest.mark.timeout(DEFAULT_PERIOD + 100)
def test_checkpoints_are_periodic_by_default():
    with doomed_cube(1) as cube:
        job = cube.submit(work.mix, nap=0.5)
        with pytest.raises(TimeoutError):
            job.result(DEFAULT_PERIOD + 10)
        assert len(saved_steps(job)) == 1
