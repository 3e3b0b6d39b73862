"""Finds ranks that run as singletons: MPI processes that see no launcher, and each make a world of one.

K of those do the whole work K times over, write to the same files, and exit with 0. They contact nobody, so
hcrt has to look for them.
"""

import functools
import mmap
import os
import time
from collections.abc import Callable, Iterable

from hcrt.agent import processes
from hcrt.wire.loop import Loop

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_INIT_SYMBOLS = (b"\0MPI_Init\0", b"\0MPI_Init_thread\0", b"\0mpi_init_\0", b"\0mpi_init_thread_\0")
_SEARCHED_BYTES = 16 << 20  # The names of imported functions lie near a program's start.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0


class SingletonWatch:
    """Looks at a job's processes, less often as it ages, until it is cancelled or has found a singleton."""

    def __init__(
        self, loop: Loop, pids: Callable[[], Iterable[int]], has_launcher: bool, fail: Callable[[str], object]
    ) -> None:
        self._loop = loop
        self._pids = pids
        self._has_launcher = has_launcher
        self._fail = fail
        self._since = time.monotonic()
        self._sound: set[int] = set()
        self._timer = loop.after(_SHORTEST_PAUSE, self._look)

    def cancel(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        for pid in processes.with_descendants(self._pids()):
            if pid not in self._sound and (cause := self._why_singleton(pid)):
                self._fail(cause)
                return
        # A launcher may take seconds to start ranks that then live only for a moment.
        pause = (time.monotonic() - self._since) / (100 if self._has_launcher else 4)
        self._timer = self._loop.after(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE), self._look)

    def _why_singleton(self, pid: int) -> str:
        text = processes.read(pid, "environ")
        env = dict(entry.partition("=")[::2] for entry in text.split("\0"))
        has_pmi, has_pmix = "PMI_FD" in env or "PMI_PORT" in env, "PMIX_RANK" in env
        # Outside its `mpirun`, a launcher's script may well run a serial step of an MPI program.
        is_one_of_many = not self._has_launcher or any(env.get(name, "1") != "1" for name in _SIZES)
        if not is_one_of_many or (has_pmi and has_pmix):
            return ""
        library = processes.mpi_library(pid)
        if not library or not _shows_own_environment(pid, text):
            return ""
        is_open_mpi = ".so.40" in library or "/libopen-pal" in processes.read(pid, "maps")
        if is_open_mpi:  # Version 4 can also use Slurm's own PMI-2.
            is_served = has_pmix or (has_pmi and "SLURM_PMI2_STEP_NODES" in env)
        else:
            is_served = has_pmi or "PALS_RANKID" in env or (has_pmix and _may_use_pmix(library, env))
        if is_served:
            self._sound.add(pid)
            return ""
        name = processes.read(pid, "comm").strip()
        if not self._has_launcher:
            return f"started {name} without the PMI_* and PMIX_* variables, so each rank would run alone"
        return (
            f"has a launcher that does not suit {'Open MPI' if is_open_mpi else 'MPICH'}, which {name} uses, "
            f"so each rank would run alone: leave `launcher` out, or name the one that belongs to {library}"
        )


def calls_mpi_init(program: str) -> bool:
    try:
        return _mentions(program, os.stat(program).st_mtime_ns, _INIT_SYMBOLS)
    except (OSError, ValueError):
        return False


def why_unjoined(program: str) -> str:
    """Explain the failure of a program that calls MPI_Init, and has exited without contacting hcrt."""
    return (
        f"ran {os.path.basename(program)}, an MPI program, which never joined the other ranks: "
        "give a serial build one rank, and an MPI that needs its own start command a `launcher`"
    )


def _shows_own_environment(pid: int, text: str) -> bool:
    """/proc has the variables of the last `exec`, unless the process has ended or has written over them."""
    command = processes.read(pid, "cmdline")
    is_unchanged = processes.read(pid, "environ") == text and "\0\0" not in text
    return bool(command) and is_unchanged and "hcrt.worker.template" not in command


def _may_use_pmix(library: str, env: dict[str, str]) -> bool:
    try:
        return "I_MPI_PMI_LIBRARY" in env or _mentions(library, 0, (b"\0PMIx_Init\0",))
    except OSError:  # It lies in a container.
        return True


@functools.lru_cache(256)
def _mentions(path: str, version: int, symbols: tuple[bytes, ...]) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[:4] == b"\x7fELF" and any(
            content.find(name, 0, _SEARCHED_BYTES) > 0 for name in symbols
        )
