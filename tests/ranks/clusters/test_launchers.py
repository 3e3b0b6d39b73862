"""Which launcher and which library start the ranks, and what a wrong choice is told."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import hcrt
from hcrt.client.launch import default_size
from tests.helpers.cubes import by_value, ranks_of, until, world
from tests.helpers.program import BIN, Shell
from tests.helpers.scripts import begin_script

by_value(__name__)

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
JOBS = """
[[job]]
name = "total"
function = "work:total"
ranks = 2
kwargs = { x = 21 }
"""
OPEN_MPIRUN = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe")

needs_open_mpi = pytest.mark.skipif(
    not shutil.which("mpirun.openmpi"), reason="it needs Debian's openmpi-bin"
)
needs_mpich = pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="it needs Debian's mpich")


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.write("jobs.toml", JOBS)
    return shell


@needs_open_mpi
def test_under_open_mpis_launcher_hcrt_says_once_which_to_use(shell):
    stderr = shell.hcrt("run", "jobs.toml", before=(*OPEN_MPIRUN, "-n", "3"), code=2).stderr
    assert stderr.count(f"use {BIN}/mpiexec") == 1
    assert not (shell.path / "hcrt-runs").exists()


@needs_open_mpi
def test_a_launcher_that_hcrt_was_told_to_use_starts_singletons(shell):
    words = "run", "jobs.toml", "-n", "2", "--mpiexec-args", " ".join(OPEN_MPIRUN[1:])
    stderr = shell.hcrt(*words, env={"HCRT_MPIEXEC": "mpirun.openmpi"}, code=2).stderr
    assert stderr.count("separate processes") == 1
    assert "HCRT_MPIEXEC" in stderr


@pytest.mark.parametrize(("ranks", "cure"), [("1", "one more than the nodes"), ("2", "ranks")])
def test_too_few_ranks(shell, ranks, cure):
    assert cure in shell.hcrt("run", "jobs.toml", before=(BIN / "mpiexec", "-n", ranks), code=2).stderr
    assert not (shell.path / "hcrt-runs").exists()


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"HCRT_MPIEXEC": "no-such-mpiexec"}, ["no-such-mpiexec", "HCRT_MPIEXEC"]),
        ({"MPI4PY_LIBMPI": "/no/libmpi.so"}, ["/no/libmpi.so", "MPI4PY_LIBMPI"]),
        pytest.param(
            {"MPI4PY_LIBMPI": "libmpi.so.40"},
            ["Open MPI", "cannot drive", "MPI4PY_LIBMPI"],
            marks=needs_open_mpi,
        ),
    ],
    ids=["no launcher", "no library", "Open MPI"],
)
def test_a_set_up_that_cannot_work_names_the_cure(shell, environment, words):
    stderr = shell.hcrt("run", "jobs.toml", "-n", "2", env=environment, code=2).stderr
    assert [word for word in words if stderr.count(word) != 1] == []


@needs_mpich
def test_debians_mpich_in_place_of_the_wheel(shell, build):
    site = {"HCRT_MPIEXEC": "mpiexec.mpich", "MPI4PY_LIBMPI": str(LIBRARIES / "libmpich.so.12")}
    if not (LIBRARIES / "libmpi.so.12").exists():
        assert "make a link" in shell.hcrt("run", "jobs.toml", "-n", "2", env=site, code=2).stderr
        (shell.path / "libmpi.so.12").symlink_to(site["MPI4PY_LIBMPI"])
        site["LD_LIBRARY_PATH"] = str(shell.path)
    shell.write("version.py", "from mpi4py import MPI\nprint(MPI.COMM_WORLD.size, MPI.get_vendor())")
    commands = {"script": "python version.py", "program": build("mpicc.mpich")}
    more = (f'[[job]]\nname = "{name}"\nranks = 2\ncommand = "{words}"\n' for name, words in commands.items())
    shell.write(
        "jobs.toml", JOBS.replace('"total"', '"total-{i}"\nsweep = { i = [1, 2, 3] }') + "".join(more)
    )
    shell.hcrt("run", "jobs.toml", "-n", "2", "--dir", "run", env=site)
    assert [row["result"]["sum"] for row in shell.json("export", "--dir", "run")[:3]] == [42, 42, 42]
    assert "2 ranks, sum 3" in shell.hcrt("logs", "program", "--dir", "run").stdout
    output = shell.hcrt("logs", "script", "--dir", "run").stdout
    assert output.count("2 ('MPICH', (4, ") == 2


def test_the_script_for_a_bare_mpirun_survives_a_nodes_death(shell):
    shell.write("jobs.toml", '[[job]]\nname = "count"\nfunction = "work:count"\n')
    with begin_script(shell, "mpirun", "2", "jobs.toml") as process:
        shell.await_file("stepping")
        os.kill(next(node["pid"] for node in shell.json("nodes") if node["job"]), 9)
        until(lambda: shell.json("jobs")[0]["attempts"] == 2)
        shell.write("go", "")
        assert process.wait(60) == 0
    assert shell.states() == {"count": "done"}


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({"SLURM_TASKS_PER_NODE": "4(x2),3"}, 11),
        ({"SLURM_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "24"}, 24),
    ],
)
def test_the_size_defaults_to_the_allocations(monkeypatch, variables, size):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert default_size() == size


@pytest.mark.skipif(not shutil.which("ss"), reason="it needs iproute2")
@pytest.mark.parametrize("mpiexec_args", [[], ["-bind-to", "none"]])
def test_on_one_machine_hcrt_listens_only_on_loopback(tmp_path, mpiexec_args):
    script = "from mpi4py import MPI; import time; open(f'up{MPI.COMM_WORLD.rank}', 'w'); time.sleep(100)"
    cube = hcrt.Cube(4, dir=tmp_path / "run", mpiexec_args=mpiexec_args)
    try:
        pair = cube.options(ranks=2, cwd=tmp_path)
        assert pair.submit(lambda: world().allreduce(1)).result() == 2
        pair.run([sys.executable, "-c", script])
        assert cube.submit(lambda: world().size).result() == 1
        until(lambda: all((tmp_path / name).exists() for name in ("up0", "up1")))
        assert listeners(ranks_of(cube)) <= {"127.0.0.1", "[::1]", "0.0.0.0%lo"}
    finally:
        cube.close()


def listeners(processes):
    """Return the addresses on which these processes listen, each with the device that it is tied to."""
    table = subprocess.run(["ss", "-Hltunp"], capture_output=True, text=True, check=True).stdout
    rows = [row for row in table.splitlines() if any(f"pid={p.pid}," in row for p in processes)]
    assert rows
    return {row.split()[4].rpartition(":")[0] for row in rows}
