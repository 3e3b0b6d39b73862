"""Moves that the host plans: evictions, compactions and drains, from Python and from the command line."""

import json
import threading
import time

import pytest

import hcrt
from hcrt.schedule.records import Moving
from tests.helpers.cubes import by_value, until
from tests.helpers.moves import TIMEOUT, Stage, await_file
from tests.helpers.paths import DATA
from tests.helpers.program import Shell

by_value(__name__)

FIGURE_7 = json.loads((DATA / "vectors/chen_shin_1990.json").read_text())["fig7_migration"]


def test_figure_7_takes_the_papers_paths_while_other_jobs_run(tmp_path):
    cube = hcrt.Cube(16, dir=tmp_path / "run", allocator="gray")
    stage, tasks = Stage(cube, tmp_path), FIGURE_7["tasks"]
    try:
        jobs = [stage.loop(task["source"]) for task in tasks]
        on_the_way = [stage.pin(relay) for relay in ("1110", "1111")]
        assert cube.compact() == [job.id for job in jobs]
        assert cube.compact() == []
        assert all(job.running() for job in on_the_way)
        for job, task in zip(jobs, tasks, strict=True):
            assert stage.paths(job, 4) == task["paths"]
            assert stage.end(job) == [path[-1] for path in task["paths"]]
        assert stage.submit(8, hcrt.here).result(TIMEOUT).size == 8
    finally:
        cube.close()


def test_a_blocked_job_gets_its_subcube_by_an_eviction_around_pinned_jobs(stage):
    pinned, larger, smaller = stage.pin("000"), stage.loop("11*"), stage.loop("011")
    stage.pin("100")
    # Every face holds a pinned job but *1* and **1, and four nodes are not free: nothing can help yet.
    wide = stage.submit(4, hcrt.here, split=False)
    assert stage.record(wide)["state"] == "queued"
    pinned.kill()

    assert sorted(wide.result(TIMEOUT).nodes) == ["000", "001", "010", "011"]
    assert [event.reason for event in stage.events(smaller, Moving)] == [f"making room for job {wide.id}"]
    assert (stage.end(smaller), stage.end(larger)) == (["101"], ["110", "111"])


def test_a_job_is_split_when_the_one_in_its_way_turns_out_unable_to_move(stage):
    stage.pin("000")
    stuck = stage.loop("111", extra=threading.Lock)
    assert len(stage.submit(4, hcrt.here).result(TIMEOUT).nodes) == 4
    assert "cannot be pickled" in until(lambda: stage.why_stayed(stuck))[0]
    assert stage.end(stuck) == ["111"]


def test_time_in_an_earlier_loop_does_not_count_as_a_cost_of_moving(stage):
    def two_loops(end):
        hcrt.iterate(lambda _, i: time.sleep(1.1), None, 1)  # Twice this is more than a job would wait.
        (end.parent / "second").touch()
        hcrt.iterate(lambda _, i: time.sleep(0.005) or end.exists(), False, until=bool)

    stage.pin("000")
    job = stage.submit("111", two_loops, stage.folder / "end")
    await_file(stage.folder / "second")
    until(lambda: stage.submit(4, int).result(TIMEOUT) or stage.events(job, Moving))


def test_a_drained_node_is_left_once_there_is_room(stage):
    cube, job, others = stage.cube, stage.loop("00*"), [stage.pin("01*"), stage.pin("1**")]
    try:
        assert cube.drain("000") == job.id
        others[0].kill()
        until(lambda: stage.record(job)["migrations"])
        assert cube.drain("100") == others[1].id
        assert "000" not in stage.end(job)
    finally:
        cube.drain("000", undo=True)
        cube.drain("100", undo=True)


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
