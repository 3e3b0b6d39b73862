"""Finds what a job has left unfinished inside MPI.

A pending receive, or a message that nobody has matched, holds one of MPICH's request objects. MPICH counts
those in its pool, but has no call that tells. So the count is found by experiment, among the library's own
variables, and is trusted only once it has proved to show both kinds of leftover.
"""

import ctypes
import functools
import gc
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

# Leaked communicators cannot reach the next job, but MPICH has only 2,048. Their handles count up.
_MOST_COMMUNICATORS = 128
_HANDLE_INDEX = (1 << 26) - 1
_SEARCHED_AT_ONCE, _MOST_SEARCHED = 1 << 16, 1 << 21  # Integers.
_SAMPLE, _TAG = 3, 32767
_WRITABLE_PART = re.compile(r"^(\w+)-(\w+) rw.*/libmpi(?:ch)?\.so.*\n(?:\2-(\w+) rw\S+ \S+ \S+ 0 *$)?", re.M)


class LeftoverCheck:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._probe = mpi.COMM_WORLD.Iprobe
        self._nothing = [None, 0, mpi.BYTE]
        self._take_in_messages()  # They would upset the experiments.
        self._pool = next(filter(self._shows_leftovers, self._candidates()), None)

    def is_clean(self) -> bool:
        """Call this once no peer can be sending."""
        return not (self._take_in_messages() or self._pool is None or _held(self._pool))

    def has_traffic(self) -> bool:
        """Like the opposite of `is_clean`, but persistent requests, which are made again, do not count."""
        if self._take_in_messages():
            return True
        if self._pool is None or not _held(self._pool):
            return False
        items, kind = gc.get_referents(*gc.get_objects()), self._mpi.Prequest
        return _held(self._pool) > len({item.handle for item in items if type(item) is kind and item})

    def is_crowded(self) -> bool:
        spare = self._mpi.COMM_SELF.Dup()
        index: int = spare.handle & _HANDLE_INDEX
        spare.Free()
        return index > _MOST_COMMUNICATORS

    def _take_in_messages(self) -> bool:
        return bool(self._probe() or self._probe())

    def _candidates(self) -> Iterator[memoryview]:
        """Yield the pairs of integers whose second goes down and up with the number of free requests."""
        variables = _variables_of_mpi()
        for start in range(1, len(variables), _SEARCHED_AT_ONCE):
            part = variables[start : start + _SEARCHED_AT_ONCE]
            requests = [self._mpi.COMM_SELF.Recv_init(self._nothing, 0) for _ in range(_SAMPLE)]
            lowered = part.copy()
            for request in requests:
                request.Free()
            for at in start + np.flatnonzero(part == lowered + _SAMPLE):
                yield variables[at - 1 : at + 1].data

    def _shows_leftovers(self, pool: memoryview) -> bool:
        alone, letter, before = self._mpi.COMM_SELF, (self._nothing, 0, _TAG), _held(pool)
        receive = alone.Irecv(*letter)
        sees_receives = _held(pool) > before
        alone.Send(*letter)
        receive.Wait()
        send = alone.Isend(*letter)
        send.Test()
        sees_messages = _held(pool) > before
        alone.Recv(*letter)
        send.Wait()
        return sees_receives and sees_messages and _held(pool) == before


@functools.cache
def of(mpi: Any) -> LeftoverCheck:
    return LeftoverCheck(mpi)


def _held(pool: memoryview) -> int:
    """A pool has the number of all its objects, and then that of the free ones."""
    return pool[0] - pool[1]


def _variables_of_mpi() -> "np.ndarray[Any, np.dtype[np.intc]]":
    """Return the library's writable memory: the end of its file, and the zeroed part that follows."""
    with open("/proc/self/maps") as maps:
        found = _WRITABLE_PART.search(maps.read())
    start, end = (int(found[1], 16), int(found[3] or found[2], 16)) if found else (0, 0)
    memory = memoryview((ctypes.c_char * (end - start)).from_address(start))
    return np.frombuffer(memory, np.intc)[:_MOST_SEARCHED]
