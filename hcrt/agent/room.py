"""Notices when this machine is short of memory or of /dev/shm, so that idle crews can be let go."""

import shutil
import time
from math import inf

from hcrt.wire import memory

_SHM_PER_RANK = 5 << 20  # More than a rank of MPICH takes on its default settings.
# What counts as short, as parts of what was free at the launch. Nobody knows what a new crew will need.
_LEAST_SHM, _LEAST_MEMORY, _LEAST_MEMORY_FOR_NEW = 1 / 4, 1 / 5, 1 / 2
_FRESH_SECONDS = 0.02  # Reading the free memory costs as much as starting a program, so a reading is kept.


class Room:
    def __init__(self) -> None:
        self._shm = shutil.disk_usage("/dev/shm").free
        self._memory = self._free = memory.available()
        self._read_at = -inf

    def is_short(self, new_ranks: int = 0) -> bool:
        """Return whether it is short now, or for so many ranks that are about to start."""
        if shutil.disk_usage("/dev/shm").free < self._shm * _LEAST_SHM + new_ranks * _SHM_PER_RANK:
            return True
        if (now := time.monotonic()) > self._read_at + _FRESH_SECONDS:
            self._free, self._read_at = memory.available(), now
        return self._free < self._memory * (_LEAST_MEMORY_FOR_NEW if new_ranks else _LEAST_MEMORY)
