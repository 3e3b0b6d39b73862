"""Each job's output is kept apart, in whole lines, with its rank."""

import ctypes
import os
import subprocess
import sys

import pytest

import hcrt
from hcrt.store import logs
from hcrt.store.rundir import RunDirectory
from tests.helpers.cubes import by_value, until
from tests.helpers.jobs import await_file, total, world

by_value(__name__)


def lines(cube, job):
    path = RunDirectory(cube.dir).log(job.id)
    return [tuple(line) for line in logs.parse(path.read_bytes())] if path.exists() else []


def test_jobs_of_one_batch_have_their_own_logs(cube):
    def chatter(number):
        print("python", number)
        ctypes.CDLL(None).printf(b"c %d\n", number)
        print("unfinished", number, end="", file=sys.stderr)

    jobs = [cube.options(ranks=2).submit(chatter, number) for number in range(100)]
    for number, job in enumerate(jobs):
        job.result()
        texts = [("o", f"python {number}\n"), ("o", f"c {number}\n"), ("e", f"unfinished {number}")]
        assert sorted(lines(cube, job)) == sorted(
            (rank, stream, text.encode()) for rank in (0, 1) for stream, text in texts
        )


def test_a_childs_output_is_the_jobs(cube):
    job = cube.submit(subprocess.call, ["echo", "child"])
    job.result()
    assert lines(cube, job) == [(0, "o", b"child\n")]


def test_lines_that_ranks_write_piecemeal_stay_whole(cube):
    def stutter():
        for _ in range(50):
            os.write(1, b"%d" % world().rank)
            total()
        print()

    job = cube.options(ranks=4).submit(stutter)
    job.result()
    assert sorted(lines(cube, job)) == [(rank, "o", b"%d" % rank * 50 + b"\n") for rank in range(4)]


def test_output_can_be_read_while_the_job_runs(cube, tmp_path):
    job = cube.submit(lambda: print("so far") or await_file(tmp_path / "go"))
    assert until(lambda: lines(cube, job)) == [(0, "o", b"so far\n")]
    (tmp_path / "go").touch()
    job.result()


@pytest.mark.parametrize("kind", ["function", "script"])
def test_last_words_outlive_a_crash(cube, kind):
    source = "import ctypes; print('last', end=''); ctypes.string_at(0)"
    job = cube.submit(exec, source) if kind == "function" else cube.run(["python", "-c", source])
    assert job.exception().stdout == "last"
    assert "Segmentation fault" in job.exception().stderr


def test_a_flood_arrives_whole(cube):
    done = cube.options(ranks=2).run(["seq", "200000"])
    assert [each.stdout for each in done.rank_results()] == [
        "".join(f"{n + 1}\n" for n in range(200_000))
    ] * 2


def test_a_silent_job_makes_no_file(cube):
    before = set(cube.dir.rglob("*"))
    cube.options(ranks=2).submit(total).result()
    cube.run(["true"]).result()
    assert set(cube.dir.rglob("*")) == before


def test_without_a_run_directory_output_is_the_clients_own(capsys):
    with hcrt.Cube(1) as temporary:
        temporary.submit(lambda: print("out") or print("error", file=sys.stderr)).result()
        assert capsys.readouterr() == ("out\n", "error\n")
    assert not temporary.dir.exists()
