"""The agent's end of PMIx, for one MPI world's ranks on this machine: how Open MPI finds the others.

Until a rank calls, that is only a listening socket, which costs other programs next to nothing.
"""

import gc
import os
import shutil
import signal
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

from hcrt.agent.libpmix import SERVER_NAME
from hcrt.agent.pmi import aborted, unsupported
from hcrt.agent.pmix_server import FenceData, PmixServer, PmixWorld, RankEvent, ServerFailed
from hcrt.wire import system
from hcrt.wire.channel import Channel, LoopChannel
from hcrt.wire.control import BarrierIn, Failed, Joined, ModuleMessage
from hcrt.wire.loop import Loop

_URI_VERSIONS = (
    "2",
    "21",
    "3",
    "4",
    "41",
)  # Each release of the client looks under the newest that it knows.


class PmixService:
    """`tell` is as for `PmiServer`. `pids` gives a rank's processes, and is called in the server's."""

    def __init__(
        self,
        loop: Loop,
        world: PmixWorld,
        crew: int,
        tell: Callable[[int, ModuleMessage], object],
        pids: Callable[[int], Iterable[int]],
    ) -> None:
        self.in_fence = False
        self._loop = loop
        self._world = world
        self._crew = crew
        self._tell = tell
        self._pids = pids
        self._ranks: set[int] = set()  # Those that have been started, and have not ended.
        self._finalised: set[int] = set()
        self._env: Mapping[str, str] = {}
        self._server = 0
        self._channel: LoopChannel | None = None
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._address = f"{SERVER_NAME}.0;tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        loop.watch(self._listener.fileno(), self._start_server)

    def connect(self, rank: int, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that lead a rank with this environment here."""
        self._ranks.add(rank)
        self._env = env
        return {
            "PMIX_NAMESPACE": self._world.namespace,
            "PMIX_RANK": str(rank),
            "PMIX_HOSTNAME": socket.gethostname(),
            "PMIX_SECURITY_MODE": "native",
            "PMIX_GDS_MODULE": "hash",
            "PMIX_MCA_gds": "hash",
            "PMIX_MCA_psec": "native",
            **{f"PMIX_SERVER_URI{version}": self._address for version in _URI_VERSIONS},
        }

    def release(self, values: dict[str, str]) -> None:
        assert self._channel
        self.in_fence = False
        self._channel.send(FenceData("".join(values.values()).encode("latin-1")))

    def disconnect(self, rank: int) -> bool:
        """Hear a rank's last words, and return whether it has finalised."""
        self._catch_up()
        self._ranks.discard(rank)
        return rank in self._finalised

    def close(self) -> None:
        self._ranks.clear()
        self._catch_up()
        if not self._channel:
            self._loop.unwatch(self._listener.fileno())
        elif not self._channel.closed:  # So it has not been reaped, and the id is still its own.
            os.kill(self._server, signal.SIGKILL)
            os.waitpid(self._server, 0)
            self._channel.close()
        self._listener.close()
        shutil.rmtree(self._world.folder, ignore_errors=True)

    def _catch_up(self) -> None:
        while self._channel and not self._channel.closed and self._channel.serve():
            pass

    def _start_server(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        try:
            os.mkdir(self._world.folder, 0o700)
            ours, theirs = socket.socketpair()
            self._server = os.fork()
        except OSError as error:
            self._fail(str(error))
            return
        if not self._server:
            self._be_server(theirs)
        theirs.close()
        kinds = RankEvent | FenceData | ServerFailed
        self._channel = LoopChannel(self._loop, ours, kinds, self._handle, lambda: self._fail("it has died"))

    def _be_server(self, agent: socket.socket) -> NoReturn:
        try:
            gc.disable()  # The agent's objects would close descriptors whose numbers are in use again.
            signal.set_wakeup_fd(-1)
            os.setpgid(0, 0)  # A launcher that kills the agent's group leaves it to clean up.
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            system.close_all_but({agent.fileno(), self._listener.fileno()})
            # The server surveys the hardware for the ranks, and finds its plugins where they do.
            os.environ.update(item for item in self._env.items() if item[0].startswith(("HWLOC_", "PMIX_")))
            pids = (pid for rank in self._ranks for pid in self._pids(rank))
            PmixServer(self._world, pids, self._listener, Channel(agent, FenceData)).run()
            shutil.rmtree(self._world.folder, ignore_errors=True)
        finally:
            os._exit(0)

    def _handle(self, message: RankEvent | FenceData | ServerFailed, _: object) -> None:
        match message:
            case ServerFailed(cause):
                self._fail(cause)
            case FenceData(data):
                self.in_fence = True
                values = {f"pmix-{self._world.here}": data.decode("latin-1")}
                for rank in sorted(self._ranks):
                    self._tell(rank, BarrierIn(self._crew, values))
                    values = {}
            case RankEvent(rank=rank) if rank not in self._ranks:
                pass
            case RankEvent("connected", rank):
                self._finalised.discard(rank)  # A script may run one MPI program after another.
                self._tell(rank, Joined(self._crew))
            case RankEvent("finalised", rank):
                self._finalised.add(rank)
            case RankEvent("aborted", rank, code):
                self._tell(rank, aborted(self._crew, code))
            case RankEvent("spawned", rank):
                self._tell(rank, unsupported(self._crew, "spawn"))

    def _fail(self, cause: str) -> None:
        for rank in sorted(self._ranks)[:1]:
            self._tell(rank, Failed(self._crew, 0, f"could not be served PMIx: {cause}", None))
