"""What /proc says about the processes of a job. Any of them may end while it is being looked at."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from hcrt.wire.system import process_status

_MPI = re.compile(r"/libmpi(ch)?(_abi)?\.so[^/]*$")


def with_descendants(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        yield pid
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                yield from with_descendants(map(int, read(pid, f"task/{thread}/children").split()))


def mapped_files(pid: int) -> list[str]:
    """Return the paths of the files that a process has in its memory, its libraries among them."""
    return list(
        dict.fromkeys(line[line.index("/") :] for line in read(pid, "maps").splitlines() if "/" in line)
    )


def mpi_library(pid: int) -> str:
    """Return the path of the MPI library that a process has loaded, if any."""
    return next(filter(_MPI.search, mapped_files(pid)), "")


def cpu_ticks(pid: int) -> int:
    """Return the CPU time of a process, and of the children that it has waited for."""
    return sum(map(int, process_status(pid)[1][11:15]))


def cpu_seconds(pid: int) -> float:
    return cpu_ticks(pid) / os.sysconf("SC_CLK_TCK")


def read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""
