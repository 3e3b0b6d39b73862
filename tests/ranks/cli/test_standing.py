"""A standing cube and its verbs, on real ranks."""

import signal

import psutil
import pytest

from tests.helpers.program import BIN, Shell, all_ended, family, finish, signal_all, until

SUM = "from mpi4py import MPI; total = MPI.COMM_WORLD.allreduce(1); MPI.COMM_WORLD.rank or print(total)"
STEPS = ("python", "-c", "import work; work.count()")


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("cube"))
    assert "4 nodes is ready" in shell.hcrt("start", "-n", "4", "--preload", "colorsys").stdout
    ranks = [psutil.Process(node["pid"]) for node in shell.json("nodes")]
    yield shell
    shell.hcrt("stop")
    assert all_ended(ranks)
    assert "nothing to stop" in shell.hcrt("stop").stdout


@pytest.fixture
def shell(cube):
    yield cube
    cube.hcrt("cancel", "--all")
    for name in ("go", "stepping"):
        (cube.path / name).unlink(missing_ok=True)


def submit(shell, *words):
    return shell.hcrt("submit", *words).stdout.strip()


def test_submit_wait_stands_in_for_the_job(shell):
    assert submit(shell, "--wait", "--ranks", "3", "--", "python", "-c", SUM) == "3"
    script = "printf 'out \\377'; echo err >&2; exit 5"
    ended = shell.hcrt("submit", "--wait", "sh", "-c", script, code=5)
    assert ended.stdout == "out \udcff"
    assert ended.stderr.startswith("err\n")
    shell.hcrt("submit", "--wait", "--timeout", "0.1", "sleep", "100", code=124)
    shell.hcrt("submit", "--wait", "sh", "-c", "kill -9 $$", code=137)


def test_a_job_gets_its_submitters_surroundings_and_the_preloaded_modules(shell):
    shell.write("input", "fed")
    code = "import os, sys; print(os.getcwd(), *map(os.getenv, 'AB'), input(), 'colorsys' in sys.modules)"
    words = ("submit", "--wait", "--env", "B=2", "--stdin", "input", "python", "-c", code)
    assert shell.hcrt(*words, env={"A": "1"}).stdout == f"{shell.path} 1 2 fed True\n"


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


def test_following_waiting_and_cancelling(shell):
    script = "echo begun; until [ -e go ]; do sleep 0.02; done; echo ended"
    job = submit(shell, "--name", "gated", "sh", "-c", script)
    doomed = submit(shell, "--name", "doomed", "--after", "gated", "true")
    heir = submit(shell, "--name", "heir", "--after", doomed, "true")
    with shell.begin("logs", "-f", job) as follower, shell.begin("wait", "gated") as waiter:
        assert follower.stdout.readline() == "begun\n"
        assert "cancelled" in shell.hcrt("cancel", "doomed").stdout
        shell.write("go", "")
        assert finish(follower, 0).stdout == "ended\n"
        assert finish(waiter, 0).stdout == "1 done\n"
    assert shell.hcrt("wait", doomed, heir, code=1).stdout == "1 cancelled, 1 skipped\n"


def test_ctrl_c_cancels_the_job_that_submit_stands_in_for(shell):
    with shell.begin("submit", "--wait", "--name", "dropped", "sh", "-c", "echo up; sleep 100") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    assert shell.hcrt("wait", "dropped", code=1).stdout == "1 cancelled\n"


def test_migrate_drain_and_compact(shell):
    job = submit(shell, "--name", "mover", *STEPS)
    assert shell.move(job, "--to", "10") == f"job {job} (mover) moved to 10\n"
    assert "drained" in shell.hcrt("drain", "10").stdout
    assert {"address": "10", "state": "drained", "job": None}.items() <= shell.json("nodes")[3].items()
    shell.hcrt("drain", "10", "--undo")
    shell.move("mover", "--to", "11")
    assert shell.hcrt("compact").stdout == f"job {job} (mover) moved to 00\n"
    shell.write("go", "")
    shell.hcrt("wait", job)
    shell.hcrt("migrate", job, code=2)


def test_a_cube_under_mpirun_stops_with_its_queue_kept_and_starts_again(tmp_path):
    shell = Shell(tmp_path)
    with shell.begin("start", "--foreground", "--dir", "d", before=(BIN / "mpirun", "-n", "3")) as process:
        assert "2 nodes is ready" in process.stdout.readline()
        assert "in use" in shell.hcrt("start", "--dir", "d", code=2).stderr
        submit(shell, "--dir", "d", "--name", "kept", *STEPS)
        shell.await_file("stepping")
        shell.hcrt("stop", "--dir", "d")
        finish(process, 3)
    shell.write("go", "")
    shell.hcrt("start", "--dir", "d")
    try:
        until(lambda: shell.states("--dir", "d") == {"kept": "done"})
    finally:
        shell.hcrt("stop", "--dir", "d")


def test_a_standing_cube_that_dies_comes_back_and_its_clients_carry_on(tmp_path):
    shell = Shell(tmp_path)
    with shell.begin("start", "-n", "1", "--foreground") as process:
        process.stdout.readline()
        script = "echo attempt $HCRT_ATTEMPT; until [ -e go ]; do sleep 0.02; done"
        with shell.begin("submit", "--wait", "sh", "-c", script) as submitter:
            first = submitter.stdout.readline()
            with shell.begin("wait") as waiter, shell.begin("logs", "-f", "1") as follower:
                assert follower.stdout.readline() == first
                signal_all(family(process), signal.SIGKILL)
                assert submit(shell, "true") == "2"
                shell.write("go", "")
                assert finish(waiter, 0).stdout == "2 done\n"
                assert "attempt 2" in finish(follower, 0).stdout
            assert "attempt 2" in finish(submitter, 0).stdout
        process.terminate()
        assert "starting it again" in finish(process, 0).stdout


def test_start_says_why_it_could_not(tmp_path):
    assert (
        "no_such_module"
        in Shell(tmp_path).hcrt("start", "-n", "1", "--preload", "no_such_module", code=2).stderr
    )


def test_doctor(tmp_path):
    report = Shell(tmp_path).hcrt("doctor").stdout
    assert "MPICH" in report
    assert "Everything works" in report


def test_doctor_finds_a_launcher_that_starts_singletons(tmp_path):
    shell = Shell(tmp_path)
    shell.write("mpiexec", '#!/bin/sh\n[ "$1" = -n ] && shift 2 && "$@" && "$@"\n')
    (tmp_path / "mpiexec").chmod(0o755)
    report = shell.hcrt("doctor", env={"HCRT_MPIEXEC": str(tmp_path / "mpiexec")}, code=1).stdout
    assert "separate processes" in report
