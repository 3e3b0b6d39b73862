"""One rank's failure, a time limit or a kill ends that job and no other."""

import os
import signal
import sys
import time
from concurrent.futures import CancelledError

import pytest

import hcrt
from tests.helpers.cubes import by_value, record, running, until
from tests.helpers.jobs import await_file, fail, occupied, total, world
from tests.helpers.program import is_alive

by_value(__name__)

PROGRAM = """
import ctypes, os, sys
from mpi4py import MPI
comm = MPI.COMM_WORLD
comm.Barrier()
if comm.rank == 1:
    {}
else:
    comm.allreduce(1)
"""
DEATHS = {
    "raise KeyError('lost')": "rank 1 raised KeyError: 'lost'",
    "sys.exit(3)": "rank 1 called sys.exit(3)",
    "comm.Abort(5)": "rank 1 called MPI_Abort with code 5",
    "ctypes.string_at(0)": "rank 1 was killed by SIGSEGV",
    "os._exit(4)": "rank 1 exited with code 4",
}


def start(executor, kind, source):
    return executor.run(["python", "-c", source]) if kind == "script" else executor.submit(exec, source, {})


both_kinds = pytest.mark.parametrize("kind", ["function", "script"])


@both_kinds
@pytest.mark.parametrize("death", [*DEATHS, "os._exit(0)"])
def test_one_ranks_death_fails_its_job_alone(cube, tmp_path, kind, death):
    neighbour = cube.options(ranks=2, on="11*").submit(lambda: await_file(tmp_path / "go") or total())
    job = start(cube.options(ranks=3, on="0**"), kind, PROGRAM.format(death))

    assert job.exception()
    found = record(cube, job)
    assert found["state"] == "failed"
    assert found["reason"].startswith(DEATHS.get(death, "rank 1 exited with"))
    (tmp_path / "go").touch()
    assert neighbour.rank_results() == [2, 2]


def test_a_rank_that_raises_behind_a_shell_wrapper_fails_its_job(cube, tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM.format("raise KeyError('lost')"))
    job = cube.options(ranks=2, cwd=tmp_path, timeout=20).run(["sh", "-c", "python main.py; echo over"])
    error = job.exception()
    assert type(error) is hcrt.JobFailed
    assert "rank 1" in str(error) and "KeyError: 'lost'" in error.stderr


@both_kinds
def test_the_reason_tells_of_a_rank_that_has_returned_while_its_peers_wait(cube, kind):
    job = start(cube.options(ranks=3), kind, PROGRAM.format("pass"))
    until(lambda: record(cube, job)["reason"] == "rank 1 has returned, and ranks 0, 2 have not")
    assert job.kill()


def test_a_rank_may_finish_long_before_its_peers(cube, tmp_path):
    source = (
        "import os, time\nfrom mpi4py import MPI\nwhile MPI.COMM_WORLD.rank and not os.path.exists('go'):"
    )
    job = cube.options(ranks=2, cwd=tmp_path).run(["python", "-c", source + " time.sleep(0.01)"])
    until(lambda: "rank 0 has returned" in record(cube, job)["reason"])
    (tmp_path / "go").touch()
    assert job.result().returncode == 0
    assert not record(cube, job)["reason"]


def test_an_exception_comes_back_with_its_rank_and_traceback(cube):
    job = cube.options(ranks=2).submit(lambda: world().rank and fail("bad cell"))
    with pytest.raises(ValueError, match="bad cell") as caught:
        job.result()
    assert caught.value.rank == 1
    assert "raise ValueError(message)" in str(caught.value.__cause__)


STUCK = """
import ctypes, os, signal, subprocess
from mpi4py import MPI
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
open(f"{{os.getpid()}} {{child.pid}}", "w").close()
{}
"""


@pytest.mark.parametrize(
    ("kind", "stuck"),
    [
        ("function", "MPI.COMM_WORLD.recv()"),
        ("script", "while True: pass"),
        ("function", "ctypes.PyDLL(None).sleep(1000)"),
    ],
)
@pytest.mark.parametrize("end", ["timeout", "kill"])
def test_a_stuck_job_is_ended_with_its_children(cube, tmp_path, kind, stuck, end):
    two = cube.options(ranks=2, cwd=tmp_path, grace=0.3)
    if end == "kill":
        job = start(two, kind, STUCK.format(stuck))
        until(lambda: len(os.listdir(tmp_path)) == 2)
        assert job.kill()
        with pytest.raises(CancelledError):
            job.result()
    else:
        limit = 0.25
        while len(os.listdir(tmp_path)) < 2:  # On a busy machine the limit may pass before the job is stuck.
            limit *= 2
            with pytest.raises(hcrt.JobTimeout, match=f"time limit of {limit:g} s"):
                start(two.options(timeout=limit), kind, STUCK.format(stuck)).result()
    pids = [int(pid) for name in os.listdir(tmp_path) for pid in name.split()]
    until(lambda: not any(map(is_alive, pids)))


def test_a_killed_job_may_clean_up(cube, tmp_path):
    script = "trap 'touch cleaned; exit' TERM; touch begun; sleep 1000 & wait"
    job = cube.options(cwd=tmp_path).run(["sh", "-c", script])
    until((tmp_path / "begun").exists)
    job.kill()
    until((tmp_path / "cleaned").exists)


def test_time_in_the_queue_does_not_count_towards_the_limit(cube, tmp_path):
    with occupied(cube, tmp_path / "go"):
        job = cube.options(timeout=0.5).submit(int)
        time.sleep(0.6)
    assert job.result() == 0


@both_kinds
def test_retries(cube, kind):
    source = "import hcrt; assert hcrt.here().attempt == 3 or hcrt.here().rank == 0, hcrt.here().attempt"
    enough = start(cube.options(ranks=2, retries=5), kind, source)
    too_few = start(cube.options(ranks=2, retries=1), kind, source)

    enough.result()
    assert too_few.exception()
    assert record(cube, enough)["attempts"] == 3
    assert record(cube, too_few)["reason"] == "rank 1 raised AssertionError: 2"


def test_a_result_has_only_the_last_attempts_output(cube):
    script = "trap 'echo late; exit' TERM; [ $HCRT_ATTEMPT = 2 ] && echo last || { sleep 1000 & wait; }"
    assert cube.options(retries=1, timeout=2).run(["sh", "-c", script]).result().stdout == "last\n"


def test_a_timeout_is_retried_and_a_kill_is_not(cube):
    job = cube.options(retries=1, timeout=0.3).submit(lambda: hcrt.here().attempt > 1 or time.sleep(1000))
    assert job.result() is True
    job = cube.options(retries=1).submit(time.sleep, 1000)
    running(cube, job)
    assert job.kill()
    assert (record(cube, job)["state"], record(cube, job)["attempts"]) == ("cancelled", 1)


def test_a_warm_worker_that_dies_between_jobs_costs_no_job(cube):
    one = cube.options(on="000")
    for _ in range(5):
        job = one.submit(os.getpid)
        os.kill(job.result(), signal.SIGKILL)
        assert record(cube, job)["attempts"] == 1


@pytest.mark.parametrize("code", [0, "a message"])
def test_a_function_that_exits_has_failed(cube, code):
    with pytest.raises(hcrt.JobFailed, match=rf"rank 0 called sys.exit\({code!r}\)"):
        cube.submit(sys.exit, code).result()
