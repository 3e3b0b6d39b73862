"""An MPI world's ranks on this machine. Each is offered both PMI-1 and PMIx, and its library takes one."""

import errno
import logging
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import partial

from hcrt.agent import openmpi, processes
from hcrt.agent.pmi import PmiServer
from hcrt.agent.pmix import PmixService
from hcrt.agent.pmix_server import PmixWorld
from hcrt.wire.control import Joined, ModuleMessage
from hcrt.wire.loop import Loop

log = logging.getLogger(__name__)


def choose_protocol(env: MutableMapping[str, str]) -> None:
    """Have MPICH's family speak PMI-1, unless it is told to speak PMIx. Sites choose PMI-2 for srun."""
    for name in ("I_MPI_PMI_LIBRARY", "I_MPI_PMI"):
        if "pmix" not in env.get(name, "pmix"):
            del env[name]
    # Left to itself, MPICH 5 aborts when it is offered both. A version 4 that has only PMIx ignores this.
    if env.get("MPIR_CVAR_PMI_VERSION") != "x":
        env["MPIR_CVAR_PMI_VERSION"] = "1"


class World:
    """`tell(rank, event)` gets a `Joined`, a `BarrierIn` for each barrier, and a `Failed` for an abort.

    `pids(rank)` gives a rank's process and all that it has started.
    """

    def __init__(
        self,
        loop: Loop,
        name: str,
        crew: int,
        machines: Sequence[int],
        tell: Callable[[int, ModuleMessage], object],
        pids: Callable[[int], Iterable[int]],
    ) -> None:
        self.joined: set[int] = set()
        self._loop = loop
        self._name = name
        self._crew = crew
        self._machines = machines
        self._tell = tell
        self._pids = pids
        self._pmi = PmiServer(loop, name, crew, machines, partial(self._on_event, "PMI-1"))
        # By machine. There are several here only where MPI is told to take each rank for a machine.
        self._pmix: dict[int, PmixService] = {}

    def connect(self, rank: int) -> int:
        """Return the descriptor that a rank is to find under PMI_FD."""
        return self._pmi.connect(rank)

    def variables(self, rank: int, env: Mapping[str, str]) -> dict[str, str]:
        """Return what leads a rank with this environment to PMIx."""
        here = self._machines[rank]
        folder = openmpi.folder_of(self._name, here)
        if here not in self._pmix:
            try:
                world = PmixWorld(self._name, self._machines, here, folder)
                tell = partial(self._on_event, "PMIx")
                self._pmix[here] = PmixService(self._loop, world, self._crew, tell, self._pids)
            except OSError as error:
                if error.errno != errno.EADDRNOTAVAIL:
                    raise
                return {}  # Without a loopback interface there is still PMI-1.
        return self._pmix[here].connect(rank, env) | openmpi.world_variables(self._machines, rank, folder)

    def release(self, ranks: Iterable[int], values: dict[str, str]) -> None:
        """Let ranks out of a barrier that the whole world has reached, having put these values."""
        ranks = list(ranks)
        services = (self._pmix.get(machine) for machine in {self._machines[rank] for rank in ranks})
        if fenced := [service for service in services if service and service.in_fence]:
            for service in fenced:
                service.release(values)
        else:
            self._pmi.release(ranks, values)

    def disconnect(self, rank: int) -> bool:
        """Hear a rank's last words, and return whether it has finalised."""
        service = self._pmix.get(self._machines[rank])
        return self._pmi.disconnect(rank) | bool(service and service.disconnect(rank))

    def close(self) -> None:
        while self._pmix:
            self._pmix.popitem()[1].close()

    def _on_event(self, protocol: str, rank: int, event: ModuleMessage) -> None:
        if isinstance(event, Joined):
            self.joined.add(rank)
            if self._crew and log.isEnabledFor(logging.DEBUG):  # `hcrt doctor` reads this line.
                library = max((processes.mpi_library(pid) for pid in self._pids(rank)), default="")
                log.debug(
                    "crew %d: rank %d has joined through %s, with %s", self._crew, rank, protocol, library
                )
        self._tell(rank, event)
