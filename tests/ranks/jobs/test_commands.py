"""What a command inherits, when it is over, and what it is told when it cannot start."""

import os
import resource
import subprocess
import sys

import pytest

import hcrt
from tests.helpers.cubes import by_value, until, world
from tests.helpers.program import is_alive

by_value(__name__)

LOOK = """
import os, resource
os.umask(mask := os.umask(0))
limits = resource.RLIMIT_STACK, resource.RLIMIT_NOFILE, resource.RLIMIT_CORE, resource.RLIMIT_AS
seen = mask, [resource.getrlimit(limit) for limit in limits], os.environb.get(b"DATA\\xff")
"""
WAYS = {
    "function": lambda pool, code: pool.submit(
        lambda: exec(code, found := {}) or repr(found["seen"])
    ).result(),
    "script": lambda pool, code: pool.run(["python", "-c", code + "print(seen)"]).rank_results()[0].stdout,
    "program": lambda pool, code: (
        pool.run(["env", "python", "-c", code + "print(seen)"]).rank_results()[0].stdout
    ),
}


def log_of(cube, job):
    return (cube.dir / f"logs/{job.id}.log").read_text()


@pytest.mark.parametrize("stack", [None, 32 << 20])
@pytest.mark.parametrize("way", WAYS)
def test_a_job_has_its_submitters_umask_limits_and_raw_variables(cube, tmp_path, monkeypatch, way, stack):
    wanted = {resource.RLIMIT_NOFILE: 200, resource.RLIMIT_CORE: 4096, resource.RLIMIT_AS: 1 << 40}
    wanted |= {resource.RLIMIT_STACK: stack} if stack else {}
    before = {limit: resource.getrlimit(limit) for limit in wanted}
    WAYS[way](cube, LOOK)
    monkeypatch.setitem(os.environb, b"DATA\xff", b"caf\xe9=1")
    mask = os.umask(0o027)
    try:
        for limit, soft in wanted.items():
            resource.setrlimit(limit, (soft, before[limit][1]))
        seen = WAYS[way](cube.options(cwd=tmp_path / "new"), LOOK)
        expected = subprocess.check_output([sys.executable, "-c", LOOK + "print(seen)"], cwd=tmp_path / "new")
    finally:
        os.umask(mask)
        for limit, both in before.items():
            resource.setrlimit(limit, both)
    assert seen.strip() == expected.decode().strip()
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("way", WAYS)
def test_hcrts_choice_of_network_is_not_handed_on(cube, way, ranks):
    code = """
import os
from mpi4py import MPI
seen = [name for name in os.environ if name.startswith(("FI_", "UCX_T", "MPIR_CVAR_CH4"))]
"""
    assert WAYS[way](cube.options(ranks=ranks), code).strip() == "[]"


@pytest.mark.parametrize(("way", "ranks"), [("function", 1), ("function", 2), ("script", 2), ("program", 1)])
def test_a_child_that_imports_mpi4py_is_a_world_of_its_own(cube, way, ranks):
    code = """
import subprocess, sys
from mpi4py import MPI
child = subprocess.check_output([sys.executable, "-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"])
seen = MPI.COMM_WORLD.allgather(int(child))
"""
    assert WAYS[way](cube.options(ranks=ranks), code).strip() == str([1] * ranks)


def test_a_program_starts_with_no_signal_blocked_or_ignored(cube):
    lines = cube.run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).result().stdout.splitlines()
    assert [int(line.split()[1], 16) % (1 << 31) for line in lines] == [0, 0]  # Those above are libc's own.


@pytest.mark.parametrize("ending", ["", "2>&-"], ids=["holds the output", "has let go of it"])
def test_a_filter_finishes_before_the_job_is_done(cube, tmp_path, ending):
    cube.options(cwd=tmp_path).run(
        ["bash", "-c", f"exec {ending}; seq 200000 > >(sort -rn | cat > out)"]
    ).result()
    assert (tmp_path / "out").read_text().split() == [str(number) for number in range(200000, 0, -1)]


def test_the_log_tells_what_a_job_waits_for_and_what_was_killed(cube, tmp_path):
    pool = cube.options(cwd=tmp_path)
    writer = pool.run(["sh", "-c", "(until [ -e go ]; do sleep 0.05; done; echo late) & echo early"])
    daemon = pool.run(["sh", "-c", "setsid env -i sleep 1000 >&- 2>&- & echo $!"])
    pid = int(daemon.result().stdout)
    assert not is_alive(pid)
    assert log_of(cube, daemon) == f"0o {pid}\n0h killed what the job left running: sleep (pid {pid})\n"
    until(lambda: "the job waits for sh (pid" in log_of(cube, writer))
    (tmp_path / "go").touch()
    assert writer.result().stdout == "early\nlate\n"


def test_a_failed_command_does_not_wait_for_what_it_has_left(cube):
    job = cube.run(["sh", "-c", "sleep 1000 & echo $!; exit 4"])
    assert job.exception().returncode == 4
    assert not is_alive(int(job.exception().stdout))
    assert "killed what the job left running: sleep" in log_of(cube, job)


def test_one_jobs_end_spares_anothers_daemon(cube, tmp_path):
    script = "(setsid env -i sleep 1000 >&- 2>&- & echo $! > new); mv new pid; exec sleep 1000"
    job = cube.options(cwd=tmp_path).run(["sh", "-c", script])
    until((tmp_path / "pid").exists)
    cube.run(["sh", "-c", "sleep 1000 & exit 1"]).exception()
    pid = int((tmp_path / "pid").read_text())
    assert is_alive(pid)
    job.kill()
    until(lambda: not is_alive(pid))


def test_what_a_function_leaves_running_ends_with_it(cube):
    pid = cube.submit(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "1000").result()
    until(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#!/bin/sh\r\necho hi\r\n", "Windows line ends"),
        ("#!/usr/bin/env bash\r\necho hi\r\n", "Windows line ends"),
        ("#!/opt/gone/tool -x\n", "the interpreter /opt/gone/tool, which does not exist"),
        ("\x7fELF\0\0\0\0", "Exec format error"),
    ],
)
def test_a_script_that_cannot_start_is_told_why(cube, tmp_path, text, cause):
    (tmp_path / "run").write_bytes(text.encode())
    (tmp_path / "run").chmod(0o700)
    with pytest.raises(hcrt.JobFailed, match=f"could not start: .*run.*{cause}"):
        cube.options(cwd=tmp_path).run("./run").result()


def test_a_script_without_a_first_line_runs_in_the_shell(cube, tmp_path):
    (tmp_path / "run").write_text("echo $0 $1\n")
    (tmp_path / "run").chmod(0o700)
    assert cube.options(cwd=tmp_path).run("./run x").result().stdout == "./run x\n"


def test_a_named_pipe_as_input_is_waited_for(cube, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    job = cube.options(cwd=tmp_path, stdin="pipe").run("cat")
    assert cube.run("echo beside").result().stdout == "beside\n"
    (tmp_path / "pipe").write_text("fed")
    assert job.result().stdout == "fed"


def test_a_worker_that_dies_before_its_job_begins_shows_why(cube, tmp_path):
    (tmp_path / "msgspec.py").write_text("raise ImportError('built for another Python')")
    broken = cube.options(env={"PYTHONPATH": str(tmp_path)})
    for job in (broken.submit(world), broken.run("python -c pass")):
        assert "before the job began: ImportError: built for another Python" in str(job.exception())


def test_a_folder_whose_name_is_not_utf8_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    with pytest.raises(hcrt.Refused, match="is not UTF-8"):
        hcrt.Cube(1, dir=folder / "run")
    monkeypatch.chdir(folder)
    with pytest.raises(hcrt.Refused, match="is not UTF-8"):
        hcrt.Cube(1)
