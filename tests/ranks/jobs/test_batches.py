"""Short jobs share a trip to their crew, and none pays for another."""

import ctypes
import os
import time

import pytest

import hcrt
from tests.helpers.cubes import by_value, record, running
from tests.helpers.jobs import await_file, occupied, total, world

by_value(__name__)


def note(path, number):
    if not world().rank:
        with open(path, "a") as file:
            print(number, file=file)
    return total(number)


@pytest.mark.parametrize("ranks", [1, 4])
def test_no_job_waits_behind_a_long_one_while_nodes_are_free(cube, tmp_path, ranks):
    pool = cube.options(ranks=ranks)
    with occupied(cube, tmp_path / "start"):
        long = pool.submit(await_file, tmp_path / "go")
        short = [pool.submit(total, number) for number in range(200)]
    assert [job.result() for job in short] == [ranks * number for number in range(200)]
    (tmp_path / "go").touch()
    long.result()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("end", ["raise", "die", "timeout", "kill"])
def test_the_end_of_a_crew_costs_its_batch_nothing(cube, tmp_path, ranks, end):
    pool, marks = cube.options(ranks=ranks, on="00*"), tmp_path / "marks"
    call = {"raise": (int, "x"), "die": (os._exit, 1)}.get(end, (time.sleep, 1000))
    with occupied(cube, tmp_path / "start"):
        jobs = [pool.submit(note, marks, number) for number in range(20)]
        culprit = pool.options(timeout=0.2 if end == "timeout" else None).submit(*call)
        jobs += [pool.submit(note, marks, number) for number in range(20, 200)]
    if end == "kill":
        running(cube, culprit)
        assert culprit.kill()
    else:
        assert culprit.exception()

    assert [job.result() for job in jobs] == [ranks * number for number in range(200)]
    assert sorted(map(int, marks.read_text().split())) == list(range(200))
    assert {found["attempts"] for found in cube.jobs()[-201:]} == {1}


def test_each_job_of_a_batch_knows_its_own_id(cube):
    def ids():
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        found = {hcrt.here().job, int(getenv(b"HCRT_JOB"))}
        if min(found) % 7 == 0:
            os.environ["HCRT_JOB"] = "0"
        return found

    jobs = [cube.submit(ids) for _ in range(500)]
    assert [job.result() for job in jobs] == [{job.id} for job in jobs]
    assert record(cube, jobs[-1])["state"] == "done"


def test_killing_a_job_that_has_not_started_spares_the_others_of_its_batch(cube, tmp_path):
    marks, pool = tmp_path / "marks", cube.options(on="000")

    def mark(number):
        with open(marks, "a") as file:
            print(number, file=file)
        time.sleep(0.003)

    killed = set()
    for first in range(0, 300, 100):
        jobs = [pool.submit(mark, number) for number in range(first, first + 100)]
        jobs[40].result()
        waiting = [number for number, job in enumerate(jobs) if not job.done()]
        killed |= {first + number for number in waiting[5::9] if jobs[number].kill()}
        assert all(job.cancelled() or job.exception() is None for job in jobs)
    spared = [number for number in map(int, marks.read_text().split()) if number not in killed]
    assert sorted(spared) == sorted(set(range(300)) - killed)
