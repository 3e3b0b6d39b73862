"""A standing cube and its verbs, on real ranks."""

import signal

import psutil
import pytest

from tests.cli.program import BIN, Desk, all_ended, family, finish, signal_all, until

SUM = "from mpi4py import MPI; total = MPI.COMM_WORLD.allreduce(1); MPI.COMM_WORLD.rank or print(total)"
STEPS = ("python", "-c", "import work; work.count()")


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("cube"))
    assert "4 nodes is ready" in desk.hcrt("start", "-n", "4", "--preload", "colorsys").stdout
    ranks = [psutil.Process(node["pid"]) for node in desk.json("nodes")]
    yield desk
    desk.hcrt("stop")
    assert all_ended(ranks)
    assert "nothing to stop" in desk.hcrt("stop").stdout


@pytest.fixture
def desk(cube):
    yield cube
    cube.hcrt("cancel", "--all")
    for name in ("go", "stepping"):
        (cube.path / name).unlink(missing_ok=True)


def submit(desk, *words):
    return desk.hcrt("submit", *words).stdout.strip()


def test_submit_wait_stands_in_for_the_job(desk):
    assert submit(desk, "--wait", "--ranks", "3", "--", "python", "-c", SUM) == "3"
    script = "printf 'out \\377'; echo err >&2; exit 5"
    ended = desk.hcrt("submit", "--wait", "sh", "-c", script, code=5)
    assert ended.stdout == "out \udcff"
    assert ended.stderr.startswith("err\n")
    desk.hcrt("submit", "--wait", "--timeout", "0.1", "sleep", "100", code=124)
    desk.hcrt("submit", "--wait", "sh", "-c", "kill -9 $$", code=137)


def test_a_job_gets_its_submitters_surroundings_and_the_preloaded_modules(desk):
    desk.write("input", "fed")
    code = "import os, sys; print(os.getcwd(), *map(os.getenv, 'AB'), input(), 'colorsys' in sys.modules)"
    words = ("submit", "--wait", "--env", "B=2", "--stdin", "input", "python", "-c", code)
    assert desk.hcrt(*words, env={"A": "1"}).stdout == f"{desk.path} 1 2 fed True\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--ranks", "5", "true"), "5"),
        (("--ranks", "0", "true"), "at least 1"),
        (("--after", "9999", "true"), "9999"),
        (("echo hello",), "has no shell"),
        (("mpiexec", "-n", "2", "true"), "ranks"),
        (("echo", "\udcff"), "not UTF-8"),
    ],
)
def test_submit_refuses(cube, words, message):
    assert message in cube.hcrt("submit", *words, code=2).stderr


def test_following_waiting_and_cancelling(desk):
    script = "echo begun; until [ -e go ]; do sleep 0.02; done; echo ended"
    job = submit(desk, "--name", "gated", "sh", "-c", script)
    doomed = submit(desk, "--name", "doomed", "--after", "gated", "true")
    heir = submit(desk, "--name", "heir", "--after", doomed, "true")
    with desk.begin("logs", "-f", job) as follower, desk.begin("wait", "gated") as waiter:
        assert follower.stdout.readline() == "begun\n"
        assert "cancelled" in desk.hcrt("cancel", "doomed").stdout
        desk.write("go", "")
        assert finish(follower, 0).stdout == "ended\n"
        assert finish(waiter, 0).stdout == "1 done\n"
    assert desk.hcrt("wait", doomed, heir, code=1).stdout == "1 cancelled, 1 skipped\n"


def test_ctrl_c_cancels_the_job_that_submit_stands_in_for(desk):
    with desk.begin("submit", "--wait", "--name", "dropped", "sh", "-c", "echo up; sleep 100") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    assert desk.hcrt("wait", "dropped", code=1).stdout == "1 cancelled\n"


def test_migrate_drain_and_compact(desk):
    job = submit(desk, "--name", "mover", *STEPS)
    assert desk.move(job, "--to", "10") == f"job {job} (mover) moved to 10\n"
    assert "drained" in desk.hcrt("drain", "10").stdout
    assert {"address": "10", "state": "drained", "job": None}.items() <= desk.json("nodes")[3].items()
    desk.hcrt("drain", "10", "--undo")
    desk.move("mover", "--to", "11")
    assert desk.hcrt("compact").stdout == f"job {job} (mover) moved to 00\n"
    desk.write("go", "")
    desk.hcrt("wait", job)
    desk.hcrt("migrate", job, code=2)


def test_a_cube_under_mpirun_stops_with_its_queue_kept_and_starts_again(tmp_path):
    desk = Desk(tmp_path)
    with desk.begin("start", "--foreground", "--dir", "d", before=(BIN / "mpirun", "-n", "3")) as process:
        assert "2 nodes is ready" in process.stdout.readline()
        assert "in use" in desk.hcrt("start", "--dir", "d", code=2).stderr
        submit(desk, "--dir", "d", "--name", "kept", *STEPS)
        desk.await_file("stepping")
        desk.hcrt("stop", "--dir", "d")
        finish(process, 3)
    desk.write("go", "")
    desk.hcrt("start", "--dir", "d")
    try:
        until(lambda: desk.states("--dir", "d") == {"kept": "done"})
    finally:
        desk.hcrt("stop", "--dir", "d")


def test_a_standing_cube_that_dies_comes_back_and_its_clients_carry_on(tmp_path):
    desk = Desk(tmp_path)
    with desk.begin("start", "-n", "1", "--foreground") as process:
        process.stdout.readline()
        script = "echo attempt $HCRT_ATTEMPT; until [ -e go ]; do sleep 0.02; done"
        with desk.begin("submit", "--wait", "sh", "-c", script) as submitter:
            first = submitter.stdout.readline()
            with desk.begin("wait") as waiter, desk.begin("logs", "-f", "1") as follower:
                assert follower.stdout.readline() == first
                signal_all(family(process), signal.SIGKILL)
                assert submit(desk, "true") == "2"
                desk.write("go", "")
                assert finish(waiter, 0).stdout == "2 done\n"
                assert "attempt 2" in finish(follower, 0).stdout
            assert "attempt 2" in finish(submitter, 0).stdout
        process.terminate()
        assert "starting it again" in finish(process, 0).stdout


def test_start_says_why_it_could_not(tmp_path):
    assert (
        "no_such_module"
        in Desk(tmp_path).hcrt("start", "-n", "1", "--preload", "no_such_module", code=2).stderr
    )


def test_doctor(tmp_path):
    report = Desk(tmp_path).hcrt("doctor").stdout
    assert "MPICH" in report
    assert "Everything works" in report


def test_doctor_finds_a_launcher_that_starts_singletons(tmp_path):
    desk = Desk(tmp_path)
    desk.write("mpiexec", '#!/bin/sh\n[ "$1" = -n ] && shift 2 && "$@" && "$@"\n')
    (tmp_path / "mpiexec").chmod(0o755)
    report = desk.hcrt("doctor", env={"HCRT_MPIEXEC": str(tmp_path / "mpiexec")}, code=1).stdout
    assert "separate processes" in report
