"""Streams, outputs, orders, initializers and jobs that submit jobs."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import hcrt


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    with hcrt.Cube(2, dir=tmp_path_factory.mktemp("studies") / "run") as cube:
        yield cube


def test_streams_are_copied_byte_for_byte(cube, tmp_path):
    data = bytes(range(256)) * 9000 + b"\r\nno newline"

    def write():
        sys.stdout.buffer.write(data)

    copying = cube.options(cwd=tmp_path, stdout="logs/out", stderr="err", outputs=["logs/out"])
    copying.submit(write).result()
    assert ((tmp_path / "logs/out").read_bytes(), (tmp_path / "err").read_bytes()) == (data, b"")
    assert copying.run(["sh", "-c", "printf a; printf b >&2"]).result().stdout == "a"
    assert ((tmp_path / "logs/out").read_bytes(), (tmp_path / "err").read_bytes()) == (b"a", b"b")
    with pytest.raises(hcrt.JobFailed, match=r"could not be written to .*logs: Is a directory"):
        copying.options(stdout="logs").run("echo").result()


def test_a_job_that_leaves_no_output_has_failed(cube, tmp_path):
    careful = cube.options(cwd=tmp_path, outputs=["made"])
    for job in (careful.submit(int), careful.run("true")):
        with pytest.raises(hcrt.JobFailed, match="did not leave its output made"):
            job.result()
    careful.submit(Path("made").touch).result()


def test_after_any_waits_for_a_failure_and_a_skipped_job_names_the_first(cube, tmp_path):
    first = cube.options(name="mesh", cwd=tmp_path).run(["sh", "-c", "sleep 0.1; touch tried; false"])
    last = first
    for _ in range(3):
        last = cube.options(after=last).submit(int)
    assert cube.options(after_any=[first, last]).submit((tmp_path / "tried").exists).result()
    with pytest.raises(hcrt.JobFailed, match=rf"job {first.id} \(mesh\) failed"):
        last.result()


def test_parents_that_fill_the_cube_get_their_childrens_results(cube):
    def count(depth):
        if not depth:
            return 1
        with hcrt.connect() as own:
            wide = own.options(ranks=2).submit(int, 1) if depth == 2 else own.submit(int, 1)
            return sum(own.map(count, [depth - 1] * 2)) + wide.result()

    assert list(cube.map(count, [2] * 3, timeout=50)) == [7] * 3
    with pytest.raises(hcrt.Refused, match="no job"):
        hcrt.connect()


def test_commands_that_fill_the_cube_can_wait_for_their_children(cube):
    script = 'hcrt wait --dir "$HCRT_CUBE" $(hcrt submit --dir "$HCRT_CUBE" true)'
    assert "1 done" in cube.options(ranks=2).run(["sh", "-c", script]).result(50).stdout


def test_named_results_are_kept_and_any_job_has_a_future(cube, tmp_path):
    big = np.arange(300_000)
    cube.options(name="big").submit(np.copy, big).result()
    cube.options(name="ranks", ranks=2).submit(lambda: hcrt.here().rank).result()
    cube.options(name="best").submit(dict, loss=0.5).result()
    kept = hcrt.results(cube.dir)
    assert (kept["best"], kept["ranks"], (kept["big"] == big).all()) == ({"loss": 0.5}, 0, True)
    assert cube.job("ranks").rank_results() == [0, 1]
    gate = cube.options(cwd=tmp_path).run(["sh", "-c", "until test -e go; do sleep 0.02; done; echo through"])
    late = cube.options(name="late", after=gate).submit(int, 7)
    assert cube.job(late.id) is late
    with hcrt.connect(cube.dir) as other:
        future = other.job("late")
        doubled = other.submit(lambda x: 2 * x, future)
        (tmp_path / "go").touch()
        assert (future.result(), doubled.result()) == (7, 14)
        assert other.job(gate.id).result().stdout == "through\n"
        with pytest.raises(hcrt.JobFailed, match="not kept"):
            other.job(doubled.id).result()
        with pytest.raises(hcrt.Refused, match="no job"):
            other.job("nothing")


def test_a_job_finds_the_kept_result_of_one_that_has_only_just_ended(tmp_path):
    with hcrt.Cube(1, dir=tmp_path / "run") as cube:
        for name in "abc":
            gate = cube.options(cwd=tmp_path).run(["sh", "-c", f"until test -e {name}; do sleep 0.01; done"])
            slow_to_write = cube.options(name=name, after=gate).submit(bytes, 30 << 20)
            reader = cube.options(after=slow_to_write).submit(lambda dir: list(hcrt.results(dir)), cube.dir)
            cube.jobs()  # The host has all three.
            (tmp_path / name).touch()
            assert reader.result()[-1:] == [name]


SCRIPT = """
import os
STATE = {}

def load(values):
    global TABLE
    values += 1
    TABLE, STATE["calls"] = values, STATE.get("calls", 0) + 1
    os.environ["LOADED"] = "yes"

def look(index):
    return TABLE[index]

def work(index):
    return int(look(index)), STATE["calls"], os.environ["LOADED"], os.getpid()
"""


def test_an_initializer_runs_once_in_each_process_and_jobs_see_its_globals():
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    with hcrt.Cube(1, initializer=script["load"], initargs=(np.arange(9),)) as cube:
        seen = list(cube.map(script["work"], range(9)))
        assert [each[:3] for each in seen] == [(n + 1, 1, "yes") for n in range(9)]
        assert len({each[3] for each in seen} - {os.getpid()}) == 1
        assert cube.options(fresh=True).submit(script["work"], 0).result()[:3] == (1, 1, "yes")
