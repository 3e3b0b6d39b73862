"""What a module takes along: its rank, its arguments, its messages and its files."""

import ctypes
import os
import time

import numpy as np
import pytest

import hcrt
from hcrt.schedule.records import Moved
from tests.helpers.cubes import by_value, until, world
from tests.helpers.moves import TIMEOUT

by_value(__name__)


def until_told(folder, state=None):
    def step(pair, i):
        time.sleep(0.005)
        return pair[0], world().bcast((folder / "end").exists())

    return hcrt.iterate(step, lambda: (state and state(), False), until=lambda pair: pair[1])[0]


def test_a_large_state_and_every_kind_of_argument_arrive(stage):
    def job(folder, large, shared, earlier):
        values = until_told(folder, lambda: np.arange(2 << 20) * (1 + world().rank))
        values += 1  # It is the job's own again.
        return values.sum(), large.sum(), shared.sum(), earlier, hcrt.here().resumed

    count = 2 << 20
    arguments = np.ones(1 << 18), stage.cube.share(np.ones(7)), stage.cube.submit(pow, 2, 5)
    moved = stage.submit("00*", job, stage.folder, *arguments)
    stage.await_movable(moved)
    stage.cube.migrate(moved, "11*")
    assert stage.end(moved) == [(k * sum(range(count)) + count, 1 << 18, 7, 32, True) for k in (1, 2)]
    assert stage.events(moved, Moved)[0].size > 2 * 8 * count


def test_messages_follow_a_job_that_moves_in_order_and_once(stage):
    def reader():
        greeting = hcrt.net.recv()  # Received again, from a copy, each time that the job is entered.

        def step(got, i):
            time.sleep(0.004)  # The writer is faster, so some messages are always unread.
            return [*got, hcrt.net.recv()]

        return greeting, hcrt.iterate(step, list, until=lambda got: got and got[-1] is None)

    def writer(folder):
        hcrt.net.send("hello", 0, "reader")

        def step(_, i):
            time.sleep(0.002 + i / 1e5)
            hcrt.net.send(i, 0, "reader")
            return (folder / "end").exists(), i

        last = hcrt.iterate(step, (False, 0), until=lambda pair: pair[0])[1]
        hcrt.net.send(None, 0, "reader")
        return last

    jobs = stage.submit("000", reader, name="reader"), stage.submit("111", writer, stage.folder)
    for job in jobs:
        stage.await_movable(job)
    for job, to in zip(jobs * 3, ["011", "000", "110", "101", "000", "011"], strict=True):
        stage.cube.migrate(job, to)
    [last] = stage.end(jobs[1])
    assert jobs[0].result(TIMEOUT) == ("hello", [*range(last + 1), None])


def test_what_c_code_has_buffered_is_not_lost(stage):
    def job(folder):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(libc.fopen(bytes(folder / "notes"), b"a"))
        libc.fputs(hcrt.here().node.encode(), file)
        until_told(folder)
        libc.fclose(file)

    moved = stage.submit("000", job, stage.folder)
    stage.await_movable(moved)
    stage.cube.migrate(moved, "001")
    stage.end(moved)
    assert (stage.folder / "notes").read_text() == "000"


def test_a_rank_with_threads_moves_with_all_its_nodes(stage):
    job = stage.loop(2, threads=2)
    assert sorted(stage.cube.migrate(job, "1**")) == ["100", "101", "110", "111"]
    assert stage.end(job) == ["100", "110"]


def test_a_warm_crew_with_outdated_code_at_the_destination_is_replaced(stage):
    def load(path):
        import runpy
        import sys

        sys.path.append(str(path))
        runpy.run_module("outdated")

    (stage.folder / "outdated.py").write_text("")
    stage.submit("11*", load, stage.folder).result(TIMEOUT)
    (stage.folder / "outdated.py").write_text("# Edited.")
    job = stage.loop("00*")
    assert stage.cube.migrate(job, "11*") == stage.end(job) == ["110", "111"]


def test_checkpoints_and_moves_take_turns(stage):
    job = stage.loop("00*", checkpoint_every=0.01)
    for to in ["01*", "0*0", "11*", "00*"]:
        nodes = stage.cube.migrate(job, to)
    assert stage.end(job) == nodes


def test_a_job_that_has_moved_can_still_fail_or_be_killed(stage):
    failing = stage.loop("00*", each=lambda i: hcrt.here().node == "111" and 1 / 0)
    stage.cube.migrate(failing, "11*")
    with pytest.raises(ZeroDivisionError):
        failing.result(TIMEOUT)

    pids = stage.folder / "pids"
    pids.mkdir()
    killed = stage.loop("00*", before=lambda: (pids / str(os.getpid())).touch(), fresh=True)
    stage.cube.migrate(killed, "01*")
    assert killed.kill()
    assert len(os.listdir(pids)) == 4
    until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in os.listdir(pids)))


def test_steps_may_be_any_number(stage):
    job = stage.submit(1, hcrt.iterate, lambda n, i: n + 1, 0, 10**30, lambda n: n == 3)
    assert job.result(TIMEOUT) == 3
