"""Counts what Open MPI has in use: requests, matched probes, and messages that nobody has received.

Its `ob1` layer takes each of those from a free list. The lists are private, so they are found among the
library's variables by their class, and `leftovers.py` trusts the count only once it has proved itself.
"""

import ctypes
import os
import re
import sys
from typing import Any

import numpy as np

from hcrt.wire.environment import OPEN_MPI_TRANSPORTS

# Places in an opal_free_list_t, and in an item, counted in pointers. The chain of items ends at the ghost.
_HEAD, _GHOST, _ALLOCATED, _NEXT = 3, 4, 11, 2
_WRITABLE_PARTS = re.compile(
    r"^(\w+)-(\w+) rw.*/(?:libmpi|mca_pml_ob1)\.so.*\n(?:\2-(\w+) rw\S+ \S+ \S+ 0 *$)?", re.M
)
_OFFLOADED_COLLECTIVES = re.compile(r"/lib(hcoll|ucc)\.so")


class FreeLists:
    def __init__(self, mpi: Any) -> None:
        """It finds none where a message could be under way outside them, as on a network."""
        self._memory = memoryview((ctypes.c_size_t * (sys.maxsize // 16)).from_address(0)).cast("B").cast("P")
        self._lists: list[int] = []
        with open("/proc/self/maps", errors="replace") as file:
            maps = file.read()
        is_local = OPEN_MPI_TRANSPORTS.items() <= os.environ.items() and not _OFFLOADED_COLLECTIVES.search(
            maps
        )
        if not is_local or ctypes.sizeof(ctypes.c_void_p) != 8:
            return
        library = ctypes.CDLL(mpi.__file__)
        list_class, item_class = (
            ctypes.addressof(ctypes.c_char.in_dll(library, f"opal_{name}_t_class"))
            for name in ("free_list", "list_item")
        )
        for part in _WRITABLE_PARTS.finditer(maps):
            start, end = int(part[1], 16) // 8, int(part[3] or part[2], 16) // 8
            words = np.frombuffer(self._memory[start:end], np.uintp)
            is_list = (words[:-_ALLOCATED] == list_class) & (
                words[_GHOST : _GHOST - _ALLOCATED] == item_class
            )
            self._lists += (start + np.flatnonzero(is_list)).tolist()

    def allocated(self) -> int:
        return sum(self._memory[at + _ALLOCATED] for at in self._lists)

    def in_use(self) -> int:
        memory, count = self._memory, 0
        for at in self._lists:
            left, item, ghost = memory[at + _ALLOCATED], memory[at + _HEAD] >> 3, at + _GHOST
            while left and item and item != ghost:
                left, item = left - 1, memory[item + _NEXT] >> 3
            count += left + (item != ghost)  # A chain that does not end as it should is never taken for free.
        return count
