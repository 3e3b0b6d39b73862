"""How much memory processes hold, and how much can still be taken before the kernel kills one for it."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# For each version of cgroups: the files of the limit and the use, and the counts of droppable cache.
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
_VERSION_2 = "memory.max", "memory.current", ("inactive_file", "active_file")
_SPARE = 32 << 20
_STATUS = re.compile(rb"^(PPid|VmHWM|RssAnon|RssFile|RssShmem|VmSwap):\s*(\d+)", re.M)
_MAPPING = re.compile(
    rb"^[\da-f]+-[\da-f]+(?: \S+){4} *([^\n]*).*?\nPss: *(\d+).*?\nAnonymous: *(\d+).*?\nSwapPss: *(\d+)",
    re.M | re.S,
)
_SHARED = re.compile(rb"/dev/shm/|/dev/zero|/SYSV|\[anon_shmem|/memfd:(?!hcrt)")

# Written to `oom_score_adj`, which takes no privilege, this puts a process before all that lack it.
FIRST_TO_BE_KILLED = b"1000"
OOM_SCORE = "/proc/self/oom_score_adj"


class ProcessMemory(NamedTuple):
    """In bytes. Pages that several processes share count in full for each."""

    private: int = 0  # Apart from files and shared memory.
    held: int = 0  # With shared memory and swap: all that the kernel could not simply drop.
    files: int = 0
    peak: int = 0  # Of all that has been resident, files included.
    parent: int = 0  # Its pid.

    def is_same_as(self, parent: "ProcessMemory | None") -> bool:
        """Between `vfork` and `exec` a child has its parent's very memory, and so the same figures."""
        return parent is not None and self[:-1] == parent[:-1]


def available(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes that are free both on this machine and in each cgroup that holds this process."""
    return min(1024 * _counts(proc / "meminfo")["MemAvailable:"], *_left_in_cgroups(proc, cgroups), 1 << 62)


def shortage(needed: int, free: int | None = None) -> str:
    """Return why a job may not take so much more memory, to follow "rank 3 " in a sentence, if it may not."""
    free = max((available() if free is None else free) - _SPARE, 0)
    return f"needs {needed >> 20} MiB more memory for that, and {free >> 20} MiB are free" * (needed > free)


def private_bytes() -> int:
    """Return the memory that this process holds, apart from files and shared memory."""
    return of_process().private


def of_process(pid: int | str = "self") -> ProcessMemory:
    """Return what a process holds, which is nothing if it has ended."""
    found = {name: int(kib) << 10 for name, kib in _STATUS.findall(_read(f"/proc/{pid}/status"))}
    if b"RssAnon" not in found:
        return ProcessMemory()
    held = found[b"RssAnon"] + found[b"RssShmem"] + found[b"VmSwap"]
    return ProcessMemory(found[b"RssAnon"], held, found[b"RssFile"], found[b"VmHWM"], found[b"PPid"] >> 10)


def share_of_process(pid: int) -> int:
    """Return what a process holds, with each page divided among its users. That takes some 10 ms a GiB.

    hcrt's own copies of arguments, results and checkpoints are left out, as a job without hcrt has none.
    """
    return 1024 * sum(
        int(swapped) + (int(share) if _SHARED.match(name) else min(int(share), int(anonymous)))
        for name, share, anonymous, swapped in _MAPPING.findall(_read(f"/proc/{pid}/smaps"))
    )


def oom_kills() -> int:
    """Count the processes that the kernel has killed for memory: in this cgroup, or else on this machine."""
    return _counts(_kill_counter()).get("oom_kill", 0)


@functools.cache
def _kill_counter() -> Path:
    folders = _memory_cgroups(Path("/proc"), Path("/sys/fs/cgroup"))
    files = (folder / ("memory.oom_control" if is_old else "memory.events") for folder, is_old in folders)
    return next(filter(Path.exists, files), Path("/proc/vmstat"))


def _memory_cgroups(proc: Path, cgroups: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of this process's cgroup and of each above it, and whether it is of version 1."""
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            for level in (Path(name), *Path(name).parents):
                yield cgroups / controllers / level.relative_to("/"), bool(controllers)


def _left_in_cgroups(proc: Path, cgroups: Path) -> Iterator[int]:
    for folder, is_old in _memory_cgroups(proc, cgroups):
        limit, use, caches = _VERSION_1 if is_old else _VERSION_2
        with contextlib.suppress(OSError, ValueError):  # It is hidden, or its limit is "max".
            left = int((folder / limit).read_text())
            if left < 1 << 60:
                counts = _counts(folder / "memory.stat")
                yield left - int((folder / use).read_text()) + sum(counts.get(name, 0) for name in caches)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _counts(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}
