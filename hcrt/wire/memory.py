"""How much memory can still be taken, without the kernel killing something to get it back."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: the files of the limit and the use, and the counts of droppable cache.
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
_VERSION_2 = "memory.max", "memory.current", ("inactive_file", "active_file")
_SPARE = 32 << 20


def available(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes that are free both on this machine and in each cgroup that holds this process."""
    return min(1024 * _counts(proc / "meminfo")["MemAvailable:"], *_left_in_cgroups(proc, cgroups), 1 << 62)


def shortage(needed: int, free: int | None = None) -> str:
    """Return why a job may not take so much more memory, to follow "rank 3 " in a sentence, if it may not."""
    free = max((available() if free is None else free) - _SPARE, 0)
    return f"needs {needed >> 20} MiB more memory for that, and {free >> 20} MiB are free" * (needed > free)


def private_bytes() -> int:
    """Return the memory that this process holds, apart from files and shared memory."""
    return 1024 * _counts(Path("/proc/self/status"))["RssAnon:"]


def _left_in_cgroups(proc: Path, cgroups: Path) -> Iterator[int]:
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, use, caches = _VERSION_1 if controllers else _VERSION_2
        for level in (Path(name), *Path(name).parents):
            folder = cgroups / controllers / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # It is hidden, or its limit is "max".
                left = int((folder / limit).read_text())
                if left < 1 << 60:
                    counts = _counts(folder / "memory.stat")
                    yield left - int((folder / use).read_text()) + sum(counts.get(name, 0) for name in caches)


def _counts(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}
