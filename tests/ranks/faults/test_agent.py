"""The agent on an old kernel, at its user's limits, and when its helpers fail."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import hcrt
from tests.helpers import work
from tests.helpers.cubes import ranks_of, running
from tests.helpers.faults import agent_of, doomed_cube, host_of, template_of
from tests.helpers.program import TIMEOUT, all_ended, signal_all, until

# A seccomp filter under which every system call that is newer than Linux 4.18 fails with ENOSYS.
OLD_KERNEL = """
import ctypes, errno, struct
steps = [(0x20, 0, 0, 0), (0x35, 0, 1, 424), (0x06, 0, 0, 0x50000 | errno.ENOSYS), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None, use_errno=True)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
assert (libc.syscall(434, 1, 0), ctypes.get_errno()) == (-1, errno.ENOSYS)  # pidfd_open

import os, time, hcrt
def total():
    from mpi4py import MPI
    return MPI.COMM_WORLD.allreduce(1)
def first_attempt_kills(pids):
    if hcrt.here().attempt == 1:
        os.kill(pids[hcrt.here().node], 9)
        time.sleep(1000)
    return hcrt.here().attempt
with hcrt.Cube(3) as cube:
    pids = {node["address"]: node["pid"] for node in cube.nodes()}
    print(cube.submit(first_attempt_kills, pids).result(), cube.options(ranks=2).submit(total).result())
    cube.run("echo ran").result()
"""

AT_THE_LIMIT = """
import resource, hcrt
resource.setrlimit(resource.RLIMIT_NPROC, (20, 20))
with hcrt.Cube(2, dir="run") as cube:
    for kind in range(16):  # Each leaves a warm crew, until there is no room for another.
        assert cube.options(env={"KIND": kind}).submit(int).result() == 0
        assert cube.run("true").result().returncode == 0
    print([node["state"] for node in cube.nodes()], {job["attempts"] for job in cube.jobs()})
"""


def python(source, before=()):
    done = subprocess.run(
        [*before, sys.executable, "-c", source], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_needs_nothing_that_linux_4_18_lacks():
    assert python(OLD_KERNEL) == "2 2\nran\n"


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="it needs a user of its own")
def test_at_the_limit_of_processes_idle_crews_make_room():
    user = 100_000 + os.getpid()  # The limit counts all of a user's processes, and spares root.
    rights = "--inh-caps=+dac_override", "--ambient-caps=+dac_override", "--securebits=+no_setuid_fixup"
    before = "setpriv", f"--reuid={user}", "--bounding-set=-sys_admin,-sys_resource", *rights, "env"
    assert python(AT_THE_LIMIT, before) == "['free', 'free'] {1}\n"
    assert "cannot start rank 0 yet" in Path("run/launch.log").read_text()


def test_running_jobs_outlive_the_template_and_another_takes_its_place():
    with doomed_cube(2) as cube:
        job = cube.submit(work.mix)
        running(cube, job)
        template = template_of(agent_of(cube))
        template.kill()
        assert cube.run(["python", "-c", "print(1)"]).result(TIMEOUT).stdout == "1\n"
        Path("go").touch()
        job.result(TIMEOUT)
        with pytest.raises(hcrt.JobFailed, match="exited with code 3"):
            cube.options(on=cube.jobs()[0]["nodes"][0]).submit(os._exit, 3).result(TIMEOUT)
        assert {found["attempts"] for found in cube.jobs()} == {1}


def test_a_program_dies_with_a_launch_that_is_killed_whole():
    with doomed_cube(1) as cube:
        cube.run(["sh", "-c", "sleep 1000 & touch began; wait"])
        until(Path("began").exists)
        processes = ranks_of(cube)
        own = [process for process in processes if "python" in process.name()]
        assert len(processes) == len(own) + 2
        signal_all(own, signal.SIGSTOP)  # So that none can clean up after another.
        signal_all(own, signal.SIGKILL)
        assert all_ended(processes)


def test_a_fork_of_the_client_does_not_keep_the_launch():
    source = """if True:
        import os, time, hcrt
        cube = hcrt.Cube(1)
        node = cube.nodes()[0]["pid"]
        if not (child := os.fork()):
            os.closerange(0, 3)
            time.sleep(1000)
        print(node, child, flush=True)
        os._exit(0)
    """
    node, child = map(int, python(source).split())
    until(lambda: not psutil.pid_exists(node))
    os.kill(child, signal.SIGKILL)


def test_an_error_quotes_the_log_of_a_run_that_is_deleted():
    cube = hcrt.Cube(2)
    job = cube.submit(work.mix)
    running(cube, job)
    host_of(cube).kill()
    until(lambda: "was killed" in (cube.dir / "launch.log").read_text())
    agent_of(cube).kill()
    message = str(job.exception(TIMEOUT))
    cube.close()
    assert "the host (pid" in message and "was killed" in message and "launch.log" not in message


@pytest.mark.parametrize(("level", "logged"), [("info", False), ("debug", True)])
def test_more_is_logged_on_request(monkeypatch, level, logged):
    monkeypatch.setenv("HCRT_LOG", level)
    with doomed_cube(1) as cube:
        cube.run("true").result()
    assert ("has started rank 0 as pid" in Path("run/launch.log").read_text()) == logged
