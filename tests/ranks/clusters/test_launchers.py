"""Which launcher and which library start the ranks, and what a wrong choice is told."""

import os
import shutil
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import hcrt
from tests.helpers.cubes import by_value, ranks_of, until, world
from tests.helpers.machines import can_make_machines
from tests.helpers.open_mpi import SETTINGS, as_hcrts_library, mpirun
from tests.helpers.program import BIN, Shell, finish
from tests.helpers.scripts import begin_script

by_value(__name__)

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
MPICH = str(BIN.parent / "lib/libmpi.so.12")
JOBS = """
[[job]]
name = "total"
function = "work:total"
ranks = 2
kwargs = { x = 21 }
"""
needs_mpich = pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="it needs Debian's mpich")


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, JOBS)


@pytest.mark.parametrize(
    ("launcher", "library"), [("4", ""), ("5", ""), ("5", "5"), ("4", "4"), ("", "4"), ("", "5")]
)
def test_any_launcher_starts_hcrt_on_any_library(shell, launcher, library):
    """A number is a version of Open MPI, and nothing is MPICH."""
    before = mpirun(launcher) if launcher else (BIN / "mpiexec", "-n")
    (temporary := shell.path / "tmp").mkdir()
    env = {"TMPDIR": str(temporary), **(as_hcrts_library(library) if library else {"MPI4PY_LIBMPI": MPICH})}
    assert "\x1b" not in shell.hcrt("run", "jobs.toml", before=(*before, "4"), env=env).stdout
    assert len(shell.json("nodes")) == 3
    assert shell.json("export")[0]["result"] == {"sum": 42}
    assert not list(temporary.glob(".hcrt*"))


def test_under_open_mpis_launcher_bad_input_is_refused_once(shell):
    stderr = shell.hcrt("run", "missing.toml", before=(*mpirun("4"), "3"), code=2).stderr
    assert stderr.count("cannot read missing.toml") == 1


@pytest.mark.parametrize("version", ["4", "5"])
def test_hcrt_on_open_mpi_spans_machines_through_its_mpirun(shell, machines, version):
    mpiexec = machines.open_mpirun(mpirun(version)[-5])
    env = SETTINGS | as_hcrts_library(version) | {"HCRT_MPIEXEC": str(mpiexec), "UCX_MEM_EVENTS": "no"}
    shell.write("jobs.toml", JOBS.replace("ranks = 2", "ranks = 4"))
    with begin_script(shell, "machines", "alpha:2,beta:2", "jobs.toml", env=env) as process:
        finish(process, 0)
    assert {node["machine"] for node in shell.json("nodes")} == {"alpha", "beta"}
    assert shell.json("export")[0]["result"] == {"sum": 84}
    until(lambda: not any(machine.processes() or machine.shared_memory() for machine in machines))
    assert not list(shell.path.glob(".hcrt*"))


@pytest.mark.parametrize(("ranks", "cure"), [("1", "one more than the nodes"), ("2", "ranks")])
def test_too_few_ranks(shell, ranks, cure):
    assert cure in shell.hcrt("run", "jobs.toml", before=(BIN / "mpiexec", "-n", ranks), code=2).stderr
    assert not (shell.path / "hcrt-runs").exists()


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"HCRT_MPIEXEC": "no-such-mpiexec"}, ["no-such-mpiexec", "HCRT_MPIEXEC"]),
        ({"MPI4PY_LIBMPI": "/no/libmpi.so"}, ["/no/libmpi.so", "MPI4PY_LIBMPI"]),
    ],
    ids=["no launcher", "no library"],
)
def test_a_set_up_that_cannot_work_names_the_cure(shell, environment, words):
    stderr = shell.hcrt("run", "jobs.toml", "-n", "2", env=environment, code=2).stderr
    assert [word for word in words if stderr.count(word) != 1] == []


@needs_mpich
def test_debians_mpich_in_place_of_the_wheel(shell, build):
    site = {"HCRT_MPIEXEC": "mpiexec.mpich", "MPI4PY_LIBMPI": str(LIBRARIES / "libmpich.so.12")}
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


def test_without_any_mpi_every_way_in_names_the_cure(shell):
    if not can_make_machines():
        pytest.skip("it needs the right to make namespaces")
    # In a mount namespace, an overlay's whiteouts hide the libraries.
    hide = ""
    for number, folder in enumerate((LIBRARIES, BIN.parent / "lib")):
        (upper := shell.path / f"upper{number}").mkdir()
        for library in folder.glob("libmpi*.so*"):
            os.mknod(upper / library.name, stat.S_IFCHR, 0)
        hide += f"mount -t overlay none -o lowerdir={upper}:{folder} {folder} && "
    ways = (
        "hcrt run jobs.toml -n 2",
        "hcrt start -n 2",
        "hcrt doctor",
        "python -c 'import hcrt; hcrt.Cube(1)'",
    )
    script = "; ".join(f"{BIN}/{way} 2>&1 | tail -n 1" for way in ways)
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", f"{hide}{{ {script}; }}"],
        cwd=shell.path,
        capture_output=True,
        text=True,
    )
    cure = f"no MPI library is installed: {BIN}/python"
    assert [cure in line and line.endswith("-m pip install mpich") for line in done.stdout.splitlines()] == [
        True
    ] * 4, done


def test_hcrts_own_mpi_commands_hide_none_of_the_users(shell):
    (users := shell.path / "bin").mkdir()
    for name in ("mpirun", "mpicc", "python"):
        (users / name).write_text(f"#!/bin/sh\necho my {name}\n")
        (users / name).chmod(0o755)
    script = "mpirun; mpicc; python -c 'import hcrt; print(hcrt.__name__)'"
    shell.write("jobs.toml", f'[[job]]\ncommand = ["sh", "-c", "{script}"]\n')
    env = {"PATH": f"{users}:/usr/bin:/bin", "XDG_CACHE_HOME": str(shell.path / "cache")}
    shell.hcrt("run", "jobs.toml", "-n", "1", before=("env", "-u", "VIRTUAL_ENV"), env=env)
    assert shell.hcrt("logs", "1").stdout == "my mpirun\nmy mpicc\nhcrt\n"


@pytest.mark.parametrize("wrapped", [False, True])
def test_doctor_says_which_mpi_a_program_uses_and_tries_it(shell, build, wrapped):
    program = build("mpicc.openmpi")
    report = shell.hcrt("doctor", *(("sh", "-c", program) if wrapped else (program,))).stdout
    assert ("is linked to Open MPI v4" in report) != wrapped
    assert "2 ranks joined one world through PMIx, with Open MPI v4" in report


def test_doctor_names_the_library_that_really_loads_and_why_one_does_not(shell):
    assert "Open MPI v4" in shell.hcrt("doctor", env=as_hcrts_library("4")).stdout
    shell.write("libfabric.so.1", "not a library, and long enough to be read as one " * 2)
    report = shell.hcrt(
        "doctor", env={"LD_LIBRARY_PATH": str(shell.path), "MPI4PY_LIBMPI": MPICH}, code=1
    ).stdout
    assert "libfabric.so.1: invalid ELF header" in report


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
