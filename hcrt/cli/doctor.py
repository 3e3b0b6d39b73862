"""`hcrt doctor`."""

import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from tempfile import TemporaryDirectory

import click

from hcrt.client.cube import Cube
from hcrt.client.launch import default_size, find_mpiexec
from hcrt.errors import CubeLost, JobFailed, Refused
from hcrt.ranks.launchers import launcher_environment
from hcrt.views.words import printable
from hcrt.wire.system import check_mpi_library, mpi_library

_TIMEOUT = 60
_PRINT_SIZE = "from mpi4py import MPI; MPI.COMM_WORLD.rank or print(MPI.COMM_WORLD.size)"


@click.command()
def doctor() -> None:
    """Show which MPI library and launcher are in use, check that they match, and make a trial launch.

    Exits with 1 if something is wrong.

    \b
    Example:
      hcrt doctor
    """
    _line("hcrt", f"{version('hcrt')}, with mpi4py {version('mpi4py')}; default size {default_size()}")
    _line("Python", f"{platform.python_version()} ({sys.executable})")
    checks: dict[str, Callable[[], str]] = {
        "MPI library": _library,
        "Launcher": lambda: _describe(find_mpiexec()),
        "Match": lambda: _match(find_mpiexec()),
        "On PATH": _on_path,
        "Trial launch": _trial,
    }
    for title, check in checks.items():
        try:
            _line(title, check())
        except (Refused, CubeLost, JobFailed, OSError, subprocess.TimeoutExpired) as error:
            _line(title, f"FAILED: {error}")
            sys.exit(1)
    print("Everything works.")


def _line(title: str, text: str) -> None:
    print(f"{title:<13}", printable(text, keep="\n"), flush=True)


def _library() -> str:
    check_mpi_library()
    return " ".join(mpi_library().partition("\n")[0].split())


def _output(*argv: str) -> str:
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, env=launcher_environment(), timeout=_TIMEOUT
    )
    return (done.stdout or done.stderr).decode(errors="replace").strip()


def _describe(launcher: str) -> str:
    text = _output(launcher, "--version")
    hydra = re.search(r"HYDRA build details:\s+Version:\s+(\S+)", text)
    kind = f"Hydra {hydra[1]}" if hydra else text.partition("\n")[0]
    return f"{launcher} ({kind})"


def _match(launcher: str) -> str:
    output = _output(launcher, "-n", "2", sys.executable, "-c", _PRINT_SIZE)
    if "2" in output.splitlines():
        return "two ranks form one world"
    singletons = output.split() == ["1", "1"]
    cause = (
        "it starts separate processes, not one world" if singletons else output[-800:] or "no rank answered"
    )
    raise Refused(f"{launcher} does not suit the library: {cause}\nName the library's own in HCRT_MPIEXEC.")


def _on_path() -> str:
    """What `mpirun -n 9 hcrt ...` would use, which need not be what hcrt starts by itself."""
    ours, theirs = find_mpiexec(), shutil.which("mpirun")
    if theirs is None:
        return f"no mpirun; to start hcrt under a launcher, use {ours}"
    try:
        _match(theirs)
    except (Refused, subprocess.TimeoutExpired):
        return f"{_describe(theirs)} does NOT suit the library; to start hcrt under a launcher, use {ours}"
    return f"{_describe(theirs)} suits the library"


def _trial() -> str:
    def count_ranks() -> object:
        from mpi4py import MPI

        return MPI.COMM_WORLD.allreduce(1)

    began = time.monotonic()
    with TemporaryDirectory() as folder, Cube(size=2, dir=folder) as cube:
        pair = cube.options(ranks=2, timeout=_TIMEOUT)
        counts = (
            pair.submit(count_ranks).result(),
            pair.run([sys.executable, "-c", _PRINT_SIZE]).result().stdout,
        )
    if counts != (2, "2\n"):
        raise JobFailed(f"jobs of two ranks counted {counts}: their ranks do not form one world")
    return f"2 nodes ran a function and a command, in {time.monotonic() - began:.1f} s"
