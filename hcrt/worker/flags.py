"""A barrier for a crew on one machine that sends no MPI message, since it guards the search for those."""

import mmap
import os
import time
from typing import Any

from hcrt.wire import system
from hcrt.worker.link import poke_mpi

_YIELDING_SECONDS, _LONGEST_NAP = 0.002, 0.005


class FlagBarrier:
    """Every rank of the communicator must make one at the same time."""

    def __init__(self, comm: Any) -> None:
        self._rank, self._size = comm.rank, comm.size
        fd = system.memory_file("hcrt-flags")
        os.ftruncate(fd, 2 * self._size)
        with open(comm.bcast(f"/proc/{os.getpid()}/fd/{fd}"), "r+b") as file:
            self._flags = mmap.mmap(file.fileno(), 0)
        comm.Barrier()
        os.close(fd)
        self._round = 0

    def wait(self, objection: bool = False) -> bool:
        """Wait for every rank, and return whether any has an objection."""
        self._round = (self._round + 1) % 128
        agreed, objected = 2 * self._round, 2 * self._round + 1
        # Rounds take turns with two rows, because a fast rank can be one round ahead but not two.
        flags, size = self._flags, self._size
        start = size * (self._round & 1)
        flags[start + self._rank] = objected if objection else agreed
        began = 0.0
        while True:
            row = flags[start : start + size]
            arrived = row.count(agreed)
            if arrived + row.count(objected) == size:
                return bool(arrived < size)
            began = began or time.monotonic()
            waited = time.monotonic() - began
            if waited < _YIELDING_SECONDS:
                os.sched_yield()
                continue
            poke_mpi()  # A peer may be waiting for the rest of a message that this rank has sent.
            time.sleep(min(waited / 16, _LONGEST_NAP))
