"""Moves that the host plans: evictions, compactions and drains, from Python and from the command line."""

import json
import threading
import time

import pytest

import hcrt
from hcrt.schedule.mover import FIRST_REST
from hcrt.schedule.records import Moving
from tests.helpers.cubes import by_value, until
from tests.helpers.moves import TIMEOUT, Stage
from tests.helpers.paths import DATA
from tests.helpers.program import Shell

by_value(__name__)

FIGURE_7 = json.loads((DATA / "vectors/chen_shin_1990.json").read_text())["fig7_migration"]


def test_figure_7_takes_the_papers_paths(tmp_path):
    cube = hcrt.Cube(16, dir=tmp_path / "run", allocator="gray")
    stage, tasks = Stage(cube, tmp_path), FIGURE_7["tasks"]
    try:
        jobs = [stage.loop(task["source"]) for task in tasks]
        assert cube.compact() == [job.id for job in jobs]
        assert cube.compact() == []
        for job, task in zip(jobs, tasks, strict=True):
            assert stage.paths(job, 4) == task["paths"]
            assert stage.end(job) == [path[-1] for path in task["paths"]]
        assert stage.submit(8, hcrt.here).result(TIMEOUT).size == 8
    finally:
        cube.close()


def test_a_blocked_job_gets_its_subcube_by_moving_the_fewest_modules(stage):
    larger, smaller = stage.loop("11*"), stage.occupy("000")
    until(lambda: time.time() > stage.record(smaller)["started"] + FIRST_REST)
    wide = stage.submit(4, hcrt.here, split=False)
    assert wide.result(TIMEOUT).size == 4
    assert [event.reason for event in stage.events(smaller, Moving)] == [f"making room for job {wide.id}"]
    assert stage.end(larger) == ["110", "111"]


def test_a_drained_node_is_left_once_there_is_room(stage):
    cube, job, others = stage.cube, stage.loop("00*"), [stage.occupy("01*"), stage.occupy("1**")]
    try:
        assert cube.drain("000") == job.id
        others[0].kill()
        until(lambda: stage.record(job)["migrations"])
        assert cube.drain("100") is None  # It has gone to node 001, the last that was free.
        assert cube.drain("101") == others[1].id
        assert "000" not in stage.end(job)
    finally:
        for node in ("000", "100", "101"):
            cube.drain(node, undo=True)


def test_the_command_line_moves_jobs(stage):
    shell, job = Shell(stage.folder), stage.loop("11*", name="heat")

    def hcrt(*words, code=0):
        done = shell.hcrt(*words, "--dir", stage.cube.dir, code=code)
        return (done.stdout + done.stderr).strip()

    heat = f"job {job.id} (heat)"
    assert hcrt("migrate", "heat", "--to", "1x0") == f"{heat} moved to 1*0"
    assert "is already on 1x0" in hcrt("migrate", "heat", "--to", "1x0", code=2)
    assert hcrt("compact") == f"{heat} moved to 00*"
    try:
        assert hcrt("drain", "000") == "node 000 is drained"
        assert "000" not in stage.end(job)
    finally:
        assert hcrt("drain", "000", "--undo") == "node 000 is back in service"


@pytest.mark.parametrize("timeout", [None, "1h"])
def test_a_full_cube_job_starts_among_an_endless_stream_of_small_ones(stage, timeout):
    small, stream, stop = stage.cube.options(timeout=timeout), [], threading.Event()

    def another(_=None):
        if not stop.is_set():
            stream.append(small.submit(time.sleep, 0.02 + len(stream) % 7 / 100))
            stream[-1].add_done_callback(another)

    try:
        for _ in range(24):
            another()
        stream[8].result(TIMEOUT)
        full = stage.submit(8, hcrt.here, timeout=timeout)
        assert full.result(TIMEOUT).size == 8
    finally:
        stop.set()
