"""`hcrt doctor`."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from tempfile import TemporaryDirectory

import click

from hcrt.client.cube import Cube
from hcrt.errors import CubeLost, JobFailed, JobTimeout, Refused
from hcrt.ranks.batch import allocation, default_size
from hcrt.ranks.launchers import find_mpiexec, launcher_environment
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import printable
from hcrt.wire.mpi import MpiLibrary, mpi_library

_TIMEOUT, _PROGRAM_TIMEOUT = 60, 10
_PRINT_SIZE = "from mpi4py import MPI; MPI.COMM_WORLD.rank or print(MPI.COMM_WORLD.size)"
_PRINT_VERSION = """
import ctypes, sys
text = ctypes.create_string_buffer(1 << 15)
ctypes.CDLL(sys.argv[1], 1).MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
sys.stdout.buffer.write(text.value)
"""
_JOINED = re.compile(r"crew \d+: rank (\d+) has joined through (\S+), with (.*)")  # In the agent's log.


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("program", metavar="[PROGRAM [ARGUMENT]...]", nargs=-1, type=click.UNPROCESSED)
def doctor(program: tuple[str, ...]) -> None:
    """Show the MPI library, the launcher and the allocation in use, and make a trial launch.

    Given a program, say which MPI it uses, and run it on two ranks for up to 10 s: in an empty folder if it
    has no arguments, and otherwise here. Exits with 1 if something is wrong.

    \b
    Examples:
      hcrt doctor
      hcrt doctor lmp -in in.melt
    """
    _line("hcrt", f"{version('hcrt')}, with mpi4py {version('mpi4py')}")
    _line("Python", f"{platform.python_version()} ({sys.executable})")
    checks: dict[str, Callable[[], str]] = {"MPI library": lambda: _describe(mpi_library())}
    if program:
        checks |= {"Program": partial(_program, program[0]), "Trial": partial(_try_program, program)}
    else:
        checks |= {"Default size": _size, "Launcher": _launcher, "Trial launch": _trial}
    for title, check in checks.items():
        try:
            _line(title, check())
        except (Refused, CubeLost, JobFailed, OSError, subprocess.TimeoutExpired) as error:
            _line(title, f"FAILED: {error}")
            sys.exit(1)
    print("Everything works.")


def _line(title: str, text: str) -> None:
    print(f"{title:<13}", printable(text, keep="\n"), flush=True)


def _describe(library: MpiLibrary) -> str:
    return f"{library.name or 'an MPI'} ({library.path})"


def _describe_file(path: str) -> str:
    """In a process of its own, since two MPI libraries do not live well in one."""
    done = subprocess.run([sys.executable, "-I", "-c", _PRINT_VERSION, path], capture_output=True)
    return _describe(MpiLibrary(os.path.realpath(path), done.stdout.decode(errors="replace")))


def _output(*argv: str) -> str:
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, env=launcher_environment(argv), timeout=_TIMEOUT
    )
    return (done.stdout or done.stderr).decode(errors="replace").strip()


def _size() -> str:
    if not (granted := allocation()):
        return str(default_size())
    machines = ", ".join(f"{cores} on {name}" for name, cores in granted.cores.items())
    return f"{default_size()}, from {granted.system}, which grants {machines}"


def _launcher() -> str:
    try:
        launcher = find_mpiexec()
    except Refused:
        if "HCRT_MPIEXEC" in os.environ:
            raise
        return "no mpiexec, which is needed only for several machines without Slurm"
    text = _output(launcher, "--version")
    hydra = re.search(r"HYDRA build details:\s+Version:\s+(\S+)", text)
    kind = f"Hydra {hydra[1]}" if hydra else text.partition("\n")[0]
    return f"{launcher} ({kind})"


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


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise Refused(f"{name} is no program: it is not on the PATH, or may not be executed")
    libraries = dict(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", _output("ldd", path), re.M))
    if missing := [library for library, place in libraries.items() if place == "not found"]:
        raise Refused(f"{path} needs {', '.join(missing)}: load its module, or set LD_LIBRARY_PATH")
    for library, place in libraries.items():
        if re.match(r"libmpi(ch)?(_abi)?\.so", library):
            return f"{path} is linked to {_describe_file(place)}"
    return f"{path} is not linked to an MPI itself, but may start or load something that is"


def _try_program(argv: tuple[str, ...]) -> str:
    os.environ["HCRT_LOG"] = "debug"
    error = None
    with TemporaryDirectory() as folder:
        with Cube(size=2, dir=f"{folder}/run") as cube:
            pair = cube.options(ranks=2, timeout=_PROGRAM_TIMEOUT, cwd=os.getcwd() if argv[1:] else folder)
            try:
                pair.run([os.path.abspath(shutil.which(argv[0]) or argv[0]), *argv[1:]]).result()
            except JobFailed as failure:
                error = failure
        joined = _JOINED.findall(RunDirectory(f"{folder}/run").launch_log.read_text(errors="replace"))
    if len({rank for rank, _, _ in joined}) < 2:
        if error:
            raise JobFailed(f"its ranks did not both start MPI: {error}")
        return f"{shlex.join(argv)} ran on 2 ranks, and started no MPI"
    library = max(path for _, _, path in joined)
    found = f"2 ranks joined one world through {joined[0][1]}"
    found += f", with {_describe_file(library)}" if library else ""
    if isinstance(error, JobTimeout):
        return f"{found}, and still ran after {_PROGRAM_TIMEOUT} s"
    if error and (argv[1:] or "MPI_Init" in error.stderr or "MPI_INIT" in error.stderr):
        raise JobFailed(f"{found}, but then: {error}")
    return f"{found}, and then failed, as it may without its input: {error}" if error else found
