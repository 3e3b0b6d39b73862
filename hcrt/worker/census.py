"""Finds what a job has left unfinished inside MPI.

A pending receive, or a message that nobody has matched, holds one of MPICH's request objects. Free ones are
handed out last in, first out. So a few new requests get the very handles that they got when MPI was clean,
unless one is still held. Communicators' handles likewise count up with the number that exist.
"""

import gc
from collections.abc import Iterable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from hcrt.wire import system
from hcrt.worker import link

_GLANCE, _DEPTH = 16, 512
# Leaked communicators cannot reach the next job, but MPICH has only 2,048.
_MOST_COMMUNICATORS = 128
_HANDLE_INDEX = (1 << 26) - 1

current: "Census | None" = None


class Census:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._new_request = mpi.COMM_SELF.Recv_init
        self._nothing = [None, 0, mpi.BYTE]
        self._order: dict[int, int] = {}
        self._baseline = self._sample(_DEPTH)
        self._order = {handle: place for place, handle in enumerate(self._baseline)}
        self._glance = self._baseline[:_GLANCE]

    def works(self) -> bool:
        """Prove on this library that both kinds of leftover are seen, and that nothing else is."""
        alone = self._mpi.COMM_SELF
        receive = alone.Irecv(self._nothing, 0)
        sees_receives = not self.is_clean()
        alone.Send(self._nothing, 0)
        receive.Wait()
        send = alone.Isend(self._nothing, 0)
        send.Test()
        sees_messages = not self.is_clean()
        alone.Recv(self._nothing, 0)
        send.Wait()
        return sees_receives and sees_messages and self.is_clean()

    def is_clean(self) -> bool:
        """Call this once no peer can be sending."""
        if self._take_in_messages():
            return False
        return any(
            self._agrees(self._sample(len(handles)), handles) for handles in (self._glance, self._baseline)
        )

    def has_traffic(self) -> bool:
        """Like the opposite of `is_clean`, but persistent requests that are not in use do not count."""
        if self._take_in_messages():
            return True
        held = set(self._baseline).difference(self._sample(2 * _DEPTH))
        if held:
            kind = self._mpi.Prequest
            held -= {item.handle for item in gc.get_referents(*gc.get_objects()) if type(item) is kind}
        return bool(held)

    def is_crowded(self) -> bool:
        spare = self._mpi.COMM_SELF.Dup()
        index: int = spare.handle & _HANDLE_INDEX
        spare.Free()
        return index > _MOST_COMMUNICATORS

    def _take_in_messages(self) -> bool:
        probe = self._mpi.COMM_WORLD.Iprobe
        return bool(probe() or probe())

    @staticmethod
    def _agrees(sample: list[int], baseline: list[int]) -> bool:
        # If the last one has moved, the job has used more than were sampled, and may hold one further down.
        return sample == baseline or (sample[-1] == baseline[-1] and set(sample) == set(baseline))

    def _sample(self, count: int) -> list[int]:
        new, nothing = self._new_request, self._nothing
        requests = [new(nothing, 0) for _ in range(count)]
        handles = [request.handle for request in requests]
        to_free: Iterable[Any] = reversed(requests)
        if self._order and handles != self._baseline[:count]:  # Put them back as they first were.
            to_free = sorted(requests, key=lambda request: -self._order.get(request.handle, _DEPTH))
        for request in to_free:
            request.Free()
        return handles


def take() -> Census | None:
    """Return the census, which starts now if MPI is in use and it has not started yet."""
    global current
    if current is None and (mpi := link.live_mpi()):
        current = Census(mpi)
        # Every local rank has attached by now, and a launch that is killed whole could not remove the files.
        if link.current and len(link.current.hire.machines) > 1:
            system.unlink_world_memory(link.current.hire.world)
    return current


def take_on_import() -> None:
    """Start the census as soon as the job imports MPI. A job that never does pays for neither."""
    exec_module = ExtensionFileLoader.exec_module

    def exec_and_take(loader: ExtensionFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        if module.__name__ == "mpi4py.MPI":
            take()

    ExtensionFileLoader.exec_module = exec_and_take  # type: ignore[method-assign,assignment]
