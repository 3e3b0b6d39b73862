"""The few things that hcrt needs of Linux and of the MPI library that Python has no sure names for."""

import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Iterable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


# Python has this only if it was built on a recent Linux, which conda's is not.
def memory_file(name: str) -> int:
    if (fd := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def sync_file_system(path: os.PathLike[str]) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        if _libc.syncfs(fd):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(fd)


def describe_exit(code: int) -> str:
    """Say how a process ended, given its exit code or minus the number of a signal."""
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name} ({signal.strsignal(-code)})"


def usage_of(usage: resource.struct_rusage) -> tuple[float, int]:
    """Return the CPU time and the peak memory of what has been waited for."""
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10


def process_status(pid: int) -> tuple[str, list[bytes]]:
    """Return a process's name, and the fields that follow it in its `stat` file."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
        return name.decode(errors="replace"), rest.split()
    return "a process", []


def has_exited(pid: int) -> bool:
    return process_status(pid)[1][:1] in ([], [b"Z"])


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}  # One was the listing's own.


def close_all_but(kept: set[int]) -> None:
    for fd in open_descriptors() - kept - {0, 1, 2}:
        os.close(fd)


def die_with_parent(wanted: bool = True) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if wanted else 0, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none can slip away."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def go_to_cpu(cpu: int) -> None:
    """Move this thread to a CPU, and leave it as free to move on as it was."""
    if _libc.sched_getcpu() != cpu and cpu in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, [cpu])
        os.sched_setaffinity(0, allowed)


def unlink_mpi_memory(world: str, pids: Iterable[int] = ()) -> None:
    """Remove the shared-memory files that MPICH leaves behind unless it is finalised.

    It names them after a hash of the world's name or, for a process that is a world by itself, after its pid.
    """
    if not (names := [name for name in os.listdir("/dev/shm") if name.startswith("mpich_shm_")]):
        return
    digest = 2166136261  # FNV-1a
    for byte in world.encode():
        digest = (digest ^ byte) * 16777619 & 0xFFFFFFFF
    prefixes = tuple(f"mpich_shm_{number:x}_" for number in (digest, *pids))
    for name in names:
        if name.startswith(prefixes):
            with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
                os.unlink(f"/dev/shm/{name}")
