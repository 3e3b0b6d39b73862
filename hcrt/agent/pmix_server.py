"""The process that serves PMIx to one MPI world on one machine.

libpmix has threads, and a server that several jobs share can be hung by one that is killed as it starts. So
the agent forks one for each world, once a rank has called at the world's port. By then that rank has loaded
its own libpmix, whatever wrapper started it, and the server loads the same.

libpmix chooses a port for itself, too late for the ranks' environment, so the server relays their bytes. That
also keeps a rank's death from the library, which would make the other ranks abort: the agent decides that.
"""

import contextlib
import ctypes
import itertools
import os
import re
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from hcrt.agent import processes
from hcrt.agent.libpmix import PmixLibrary
from hcrt.wire.channel import Channel
from hcrt.wire.requests import Message

_PMIX = re.compile(r"/(libpmix[-.]|mca_pmix_pmix3x)[^/]*$")
# What libpmix needs, in order. Only the job's LD_LIBRARY_PATH may lead to them.
_NEEDED = [re.compile(rf"/lib{name}[-.][^/]*$") for name in ("event_core", "event_pthreads", "hwloc")]
_SETTINGS = {
    "PMIX_MCA_gds": "hash",  # The others keep files in shared memory, and take longer to start.
    "PMIX_MCA_preg": "native",  # The others' maps of ranks may be no strings.
    "PMIX_MCA_psec": "native",  # `munge` would need its daemon.
}
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # A sweep would otherwise use up the ports, in TIME_WAIT.


class PmixWorld(NamedTuple):
    namespace: str  # Known only to the ranks. PMIx has no other secret.
    machines: Sequence[int]  # Each rank's.
    here: int
    folder: str


class RankEvent(Message):
    what: Literal["connected", "finalised", "aborted", "spawned"]
    rank: int
    code: int = 0


class FenceData(Message):
    """To the agent, what this machine's ranks bring to a fence. From it, what all ranks have brought."""

    data: bytes


class ServerFailed(Message):
    cause: str


class PmixServer:
    def __init__(
        self, world: PmixWorld, pids: Iterable[int], listener: socket.socket, agent: Channel
    ) -> None:
        self._world = world
        self._pids = pids  # The ranks' processes.
        self._listener = listener
        self._agent = agent
        self._sending = threading.Lock()
        self._fences: deque[Callable[[bytes], None]] = deque()
        self._library: PmixLibrary | None = None
        self._port = 0
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._ends: list[socket.socket] = []

    def run(self) -> None:
        """Return when the agent has gone."""
        self._watch(self._listener, self._accept)
        self._watch(self._agent.socket, self._finish_fences)
        try:
            while True:
                for fd, _ in self._poll.poll():
                    self._readers[fd]()
        except EOFError:
            pass
        except OSError as error:
            self._tell(ServerFailed(str(error)))

    def connected(self, rank: int) -> None:
        self._tell(RankEvent("connected", rank))

    def finalised(self, rank: int) -> None:
        self._tell(RankEvent("finalised", rank))

    def aborted(self, rank: int, code: int) -> None:
        self._tell(RankEvent("aborted", rank, code))

    def spawned(self, rank: int) -> None:
        self._tell(RankEvent("spawned", rank))

    def fence(self, data: bytes, done: Callable[[bytes], None]) -> None:
        self._fences.append(done)
        self._tell(FenceData(data))

    def _tell(self, message: Message) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._agent.send(message)

    def _finish_fences(self) -> None:
        while True:
            data = self._agent.receive()[0].data
            self._fences.popleft()(data)
            if not self._agent.buffered:
                return

    def _watch(self, sock: socket.socket, reader: Callable[[], None]) -> None:
        self._readers[sock.fileno()] = reader
        self._poll.register(sock, select.POLLIN)

    def _accept(self) -> None:
        rank = self._listener.accept()[0]
        self._watch(rank, lambda: self._admit(rank))

    def _admit(self, rank: socket.socket) -> None:
        """A rank's first message names its namespace. Nobody else gets as far as the library."""
        greeting = _receive(rank)
        if self._world.namespace.encode() not in greeting:
            self._poll.unregister(rank)
            rank.close()
            return
        if not self._library:
            self._start_library()
        library = socket.socket()
        library.connect(("127.0.0.1", self._port))
        self._ends += rank, library
        for end in (rank, library):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._watch(rank, lambda: self._relay(rank, library))
        self._watch(library, lambda: self._relay(library, rank))
        library.sendall(greeting)

    def _relay(self, source: socket.socket, target: socket.socket) -> None:
        if data := _receive(source):
            # Both ends write a message in parts, and Nagle's rule would hold the second back for 40 ms.
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            with contextlib.suppress(ConnectionError):
                target.sendall(data)
            return
        self._poll.unregister(source)
        if source.getsockname() != self._listener.getsockname():  # The library has turned the rank away.
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_WR)

    def _start_library(self) -> None:
        os.environ.update(_SETTINGS)
        os.environ.setdefault("HWLOC_COMPONENTS", "-gl")  # That one would look for X displays.
        self._library = self._load_library()
        self._port = self._library.serve(self, *self._world)

    def _load_library(self) -> PmixLibrary:
        """One that is loaded already comes first, because a second would bind to the first one's symbols."""
        for pid in itertools.chain([os.getpid()], self._pids):
            files = processes.mapped_files(pid)
            for path in filter(_PMIX.search, files):
                with contextlib.suppress(OSError):  # It may lie in a container.
                    for needed in _NEEDED:
                        for dependency in filter(needed.search, files):
                            ctypes.CDLL(dependency)
                    return PmixLibrary(path)
        return PmixLibrary("libpmix.so.2")


def _receive(sock: socket.socket) -> bytes:
    try:
        return sock.recv(1 << 16)
    except ConnectionError:
        return b""
