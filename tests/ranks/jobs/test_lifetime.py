"""However a client ends, nothing of its launch is left."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import hcrt
from tests.helpers.cubes import by_value, ranks_of, until
from tests.helpers.faults import nothing_left_in, shared_memory
from tests.helpers.jobs import total
from tests.helpers.program import TIMEOUT, all_ended, family

by_value(__name__)

CLIENT = """
import os, subprocess, time, hcrt

def work():
    from mpi4py import MPI
    MPI.COMM_WORLD.Barrier()
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    open("working", "w")
    while not os.path.exists("go"):
        time.sleep(0.01)
    open("finished", "w")

"""
BODIES = {
    "with": "with hcrt.Cube(2) as cube: cube.options(ranks=2).submit(work).result()",
    "bare": "hcrt.Cube(2).options(ranks=2).submit(work)",
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("number", [0, signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_client_ends(tmp_path, body, number):
    (temporary := tmp_path / "tmp").mkdir()
    command, env = [sys.executable, "-c", CLIENT + BODIES[body]], os.environ | {"TMPDIR": str(temporary)}
    with (
        nothing_left_in(tmp_path),
        subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as client,
    ):
        until((tmp_path / "working").exists)
        processes = family(client)
        files = shared_memory(processes)
        os.killpg(client.pid, number) if number else (tmp_path / "go").touch()
        client.wait(TIMEOUT)
    assert all_ended(processes)
    assert (tmp_path / "finished").exists() == (not number)
    assert files and not any(map(os.path.exists, files))
    assert not os.listdir(temporary)


def test_a_cube_that_is_dropped_ends_after_its_last_job():
    cube = hcrt.Cube(1)
    processes, job = ranks_of(cube), cube.submit(pow, 2, 3)
    del cube
    assert job.result() == 8
    del job
    assert all_ended(processes)


@pytest.mark.parametrize("cycles", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_start_stop_cycles_leak_nothing(cycles):
    me, held = psutil.Process(), []
    for cycle in range(cycles):
        with hcrt.Cube(2) as cube:
            if cycle % 3:
                assert cube.options(ranks=cycle % 3).submit(total).result() == cycle % 3
        held.append((me.num_fds(), me.num_threads(), len(me.children())))
    assert all(now <= first for now, first in zip(held[-1], held[0], strict=True))


def test_a_launcher_that_starts_singletons_is_named(tmp_path, monkeypatch):
    launcher = tmp_path / "mpiexec"
    launcher.write_text('#!/bin/sh\nshift 2\n"$@" &\n"$@" &\nwait\n')
    launcher.chmod(0o700)
    monkeypatch.setenv("HCRT_MPIEXEC", str(launcher))
    with pytest.raises(hcrt.Refused, match="separate processes, and told them nothing"):
        hcrt.Cube(1)


def test_a_missing_mpi_library_is_named(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", "import hcrt; hcrt.Cube(1)"],
        env=os.environ
        | {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so"), "PATH": os.path.dirname(sys.executable)},
        capture_output=True,
        text=True,
    )
    assert "no such library: mend or unset MPI4PY_LIBMPI" in done.stderr.splitlines()[-1]
