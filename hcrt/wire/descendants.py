"""Finds and ends all that a worker has started, wherever it has got to.

Each worker has a tag, which is its soft limit on file locks. Linux ignores that limit, every descendant
inherits it, and the owner can read it from outside. A process group or a variable would be lost by a daemon.
"""

import contextlib
import fcntl
import os
import resource
import signal
from collections.abc import Iterable, Iterator, Sequence

_RLIMIT_LOCKS, _F_SETSIG = 10, 10  # On every architecture.


def tags() -> Iterator[int]:
    """Yield tags that no other launch on this machine uses."""
    most = resource.getrlimit(_RLIMIT_LOCKS)[1] % (1 << 63)
    return iter(range(most - 1 - int.from_bytes(os.urandom(8)) % (most // 2), 0, -1))


def set_tag(tag: int) -> int:
    """Tag this process, and return the tag that it had."""
    old, most = resource.getrlimit(_RLIMIT_LOCKS)
    resource.setrlimit(_RLIMIT_LOCKS, (tag, most))
    return old


def tagged(tag: int, among: Iterable[int] | None = None) -> list[int]:
    """Return the processes that have this tag."""
    pids = map(int, filter(str.isdecimal, os.listdir("/proc"))) if among is None else among
    return [pid for pid in pids if tag_of(pid) == tag]


def tag_of(pid: int) -> int:
    """Return a process's tag, which it keeps until it has been waited for."""
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:  # It has ended, or is another user's.
        return 0


def outside(group: int, pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) != group:
                yield pid


def children() -> list[int]:
    with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
        return list(map(int, file.readall().split()))


def kill(pids: Iterable[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def rebind(pids: Iterable[int], old: Sequence[int], new: Sequence[int]) -> None:
    """Take every thread of these processes from one set of CPUs to another.

    A thread that has bound itself to a part of the old set gets the like part of the new one.
    """
    places = {cpu: at for at, cpu in enumerate(old)}
    for pid in pids:
        with contextlib.suppress(OSError):  # It has ended.
            for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                with contextlib.suppress(OSError):
                    if (cpus := os.sched_getaffinity(thread)) == places.keys():
                        os.sched_setaffinity(thread, new)
                    elif cpus < places.keys():
                        os.sched_setaffinity(thread, {new[places[cpu] % len(new)] for cpu in cpus})


def tie(lifeline: int, group: int) -> None:
    """Have the kernel kill a process group once this pipe has no writer left.

    Unlike a parent's death signal, this reaches the whole group, and needs no code between fork and exec.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
