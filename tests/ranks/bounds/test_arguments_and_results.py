"""Queued arguments and unread results stay within a budget, and waiting for room never deadlocks."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import hcrt
from hcrt.client import backlog
from hcrt.client.spill import Spill
from tests.helpers.cubes import by_value, until
from tests.helpers.jobs import occupied

by_value(__name__)

MIB = 1 << 20
BUDGET = 128  # MiB, at most.


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    cube = hcrt.Cube(2, dir=tmp_path_factory.mktemp("run"))
    yield cube
    cube.close()


def filled(value, mib=4):
    return np.full(mib * MIB, value % 256, np.uint8)


def marked(folder, value):
    (folder / str(value)).touch()
    return filled(value)


def first(array):
    return int(array[0])


def settled(cube, folder):
    """Return how many jobs have left a mark, once the cube has nothing else that it would start."""
    cube.options(ranks=2, priority=-1).submit(int).result()
    return len(os.listdir(folder))


def test_submit_keeps_pace_with_the_jobs(cube, monkeypatch):
    monkeypatch.setattr(backlog, "_STANDSTILL", 60)
    jobs = []
    for value in range(100):
        jobs.append(cube.submit(lambda array: time.sleep(0.02) or first(array), filled(value)))
        assert sum(not (job.done() or job.running()) for job in jobs) <= BUDGET // 4 + 1
    assert [job.result() for job in jobs] == list(range(100))


@pytest.mark.parametrize(("count", "size"), [(50, 4 * MIB), (300, MIB // 2)])
def test_a_queue_that_waits_for_its_submitter_goes_to_disk(cube, tmp_path, count, size):
    with occupied(cube, tmp_path / "go", ranks=2):
        jobs = [cube.submit(first, np.full(size, value % 256, np.uint8)) for value in range(count)]
    assert [job.result() for job in jobs] == [value % 256 for value in range(count)]


def test_a_callback_may_submit_past_the_bound(cube, tmp_path):
    submitted, jobs = threading.Event(), []

    def submit_all(_):
        with occupied(cube, tmp_path / "go", ranks=2):
            jobs.extend(cube.submit(first, filled(value)) for value in range(40))
        submitted.set()

    cube.submit(time.sleep, 0.05).add_done_callback(submit_all)
    assert submitted.wait(60)
    assert [job.result() for job in jobs] == list(range(40))


def test_ctrl_c_ends_the_wait_and_loses_nothing(cube, tmp_path, monkeypatch):
    """There is no room on the disk either, so the wait would last."""
    monkeypatch.setattr(Spill, "write", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    jobs = []
    with occupied(cube, tmp_path / "go", ranks=2), pytest.raises(KeyboardInterrupt):
        for value in range(BUDGET):
            jobs.append(cube.submit(first, filled(value)))
    assert [job.result() for job in jobs] == list(range(len(jobs)))
    assert cube.submit(first, filled(7)).result() == 7


def test_a_map_runs_only_so_far_ahead_of_its_reader_and_holds_up_nothing_else(cube, tmp_path):
    results = cube.map(marked, [tmp_path] * 150, range(150))
    assert settled(cube, tmp_path) < 2 * BUDGET // 4
    assert [first(result) for result in results] == list(range(150))


def test_a_map_that_nobody_reads_runs_to_its_end(cube, tmp_path):
    cube.map(marked, [tmp_path] * 80, range(80))
    until(lambda: len(os.listdir(tmp_path)) == 80)


def test_a_map_that_is_left_half_read_is_cancelled(cube, tmp_path):
    for _ in cube.map(marked, [tmp_path] * 150, range(150)):
        break
    until(lambda: {job["state"] for job in cube.jobs()[-150:]} == {"done", "cancelled"})


def test_a_map_takes_its_items_before_it_returns(cube):
    array = filled(0)

    def items():
        for value in range(90):
            array[0] = value
            yield array

    results = cube.map(np.copy, items())
    assert array[0] == 89
    assert [first(result) for result in results] == list(range(90))


@pytest.mark.parametrize("shuts_down", [False, True])
def test_a_map_too_large_for_the_disk_takes_its_items_later(cube, monkeypatch, shuts_down):
    monkeypatch.setattr(backlog, "_MOST_SPILLED_BY_MAP", 16 * MIB)
    executor, items = cube.options(), map(filled, range(130))
    results = executor.map(np.copy, items)
    assert first(next(items)) < 129  # This one goes missing.
    if shuts_down:
        executor.shutdown()
    values = [first(result) for result in results]
    assert len(values) == 129 and values == sorted(set(values)) and values[-1] == 129


def test_a_timeout_ends_a_map_that_waits_for_room(cube, tmp_path):
    with occupied(cube, tmp_path / "go", ranks=2):
        results = cube.map(first, map(filled, range(10**9)), timeout=0.1)
        with pytest.raises(concurrent.futures.TimeoutError):
            next(results)


def test_few_descriptors_are_enough_for_many_large_arguments_results_and_inputs(tmp_path):
    script = """
        import os, resource, time, numpy as np, hcrt
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))

        def gate():
            while not os.path.exists("go"):
                time.sleep(0.01)

        with hcrt.Cube(1) as cube:
            cube.submit(gate)
            copies = [cube.submit(np.copy, np.full(1 << 17, value)) for value in range(200)]
            sums = [cube.submit(np.max, copy) for copy in copies]
            open("go", "w").close()
            assert [each.result() for each in sums] == list(range(200))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True)
