"""Keeps a warm worker from growing without end."""

import gc
import mmap
import os
import re
import shutil
import time

_LOOK_PERIOD = 0.002  # Seconds. A job that is any shorter cannot fill much memory.
_STEP = 16 << 20
# A cache grows once or twice, whereas a leak goes on. So much in so many steps is taken for a leak.
_MOST_GROWTH, _MOST_STEPS = 256 << 20, 4
_MOST_SHARED, _SHARE_OF_SHM = 128 << 20, 8  # Of /dev/shm, where MPI puts its windows.
_SHARED = re.compile(rb"^(\w+)-(\w+) ...s .* /dev/shm/", re.MULTILINE)


class Growth:
    """Make one before the first job."""

    def __init__(self) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._looked = 0.0
        self._mapped, private = self._sizes()
        self._steps = [private]  # What it has held after each job that left it larger.
        self._most_shared = _shared() + min(
            _MOST_SHARED, shutil.disk_usage("/dev/shm").total // _SHARE_OF_SHM
        )

    def is_too_much(self, has_imported: bool) -> bool:
        """Free what ended jobs have left in cycles, and return whether the worker is still too large."""
        if (now := time.monotonic()) < self._looked + _LOOK_PERIOD and not has_imported:
            return False
        self._looked, steps = now, self._steps
        mapped, private = self._sizes()
        if private > steps[-1] + _STEP:
            gc.collect()
            mapped, private = self._sizes()
            if has_imported and len(steps) == 1:
                steps[0] = private
            elif private > steps[-1] + _STEP:
                steps.append(private)
        while private < steps[-1] - _STEP and len(steps) > 1:
            steps.pop()
        if mapped > self._mapped and _shared() > self._most_shared:
            return True
        self._mapped = mapped
        return len(steps) > _MOST_STEPS and steps[-1] - steps[1] > _MOST_GROWTH

    def _sizes(self) -> tuple[int, int]:
        """Return the bytes that are mapped, and those in memory that belong to no file."""
        mapped, resident, shared, _ = os.pread(self._statm, 128, 0).split(maxsplit=3)
        return int(mapped) * mmap.PAGESIZE, (int(resident) - int(shared)) * mmap.PAGESIZE


def _shared() -> int:
    with open("/proc/self/maps", "rb") as maps:
        return sum(int(end, 16) - int(start, 16) for start, end in _SHARED.findall(maps.read()))
