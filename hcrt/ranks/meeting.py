"""How the agents of a launch find each other, and swap the few bytes that their MPI world needs."""

import binascii
import marshal
import os
import socket
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from hcrt.wire import pmi

_ABORT_CODE = 3
_CHUNK = 700  # Bytes. In base64 they fit the 1,024 characters that launchers allow a value.


class Seat(NamedTuple):
    """Where a launcher has put one of its processes, and so where one rank of the cube is to run."""

    machine: str
    cpus: list[int]


def own_seat() -> Seat:
    return Seat(socket.gethostname(), sorted(os.sched_getaffinity(0)))


class Meeting:
    """A launch that has no launcher, and so only one agent. Subclasses know ways to reach others."""

    has_launcher = False
    rank = 0  # Among the launcher's processes. The first is the agent of the host's machine.

    def seats(self, size: int) -> list[Seat]:
        """For the first process: return a seat for each rank of a launch that is to have this many."""
        return [own_seat()] * size

    def appoint(self, agents: Sequence[int]) -> None:
        """For the first process: say which ones are agents."""

    def await_role(self) -> bool:
        """For the others: return True if this one is an agent, and else False once the launch is over."""
        return False

    def allgather(self, data: bytes) -> list[bytes]:
        """Give this to all agents, and return what each has given."""
        return [data]

    def is_over(self) -> bool:
        """Whether another agent has ended the launch, in a way that the launcher does not pass on."""
        return False

    def close(self, in_order: bool) -> None:
        """Leave together with the others or, if things are not in order, have the launcher end them."""

    def disown(self) -> None:
        """Called in a forked child."""


class PmiMeeting(Meeting):
    """Through the launcher's PMI-1 store.

    Its barriers count every process, so those that are no agents wait in one after another until the last.
    """

    has_launcher = True

    def __init__(self, fd: int) -> None:
        self.rank, self._size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115
        self._agents: Sequence[int] = ()
        self._round = 0
        self._ask("init pmi_version=1 pmi_subversion=1")
        self._store = self._ask("get_my_kvsname")["kvsname"]
        self._put(f"seat-{self.rank}", marshal.dumps(tuple(own_seat())))
        self._barrier()

    def seats(self, size: int) -> list[Seat]:
        return [Seat(*marshal.loads(self._get(f"seat-{rank}"))) for rank in range(self._size)]

    def appoint(self, agents: Sequence[int]) -> None:
        self._agents = agents
        self._put("agents", marshal.dumps(list(agents)))
        for agent in agents:
            self._put(f"agent-{agent}", b"1")
        self._barrier()

    def await_role(self) -> bool:
        self._barrier()
        if self._get(f"agent-{self.rank}"):
            self._agents = marshal.loads(self._get("agents"))
            return True
        while not self._get(f"last-{self._round}"):
            self._barrier()
        self._ask("finalize")
        return False

    def allgather(self, data: bytes) -> list[bytes]:
        self._put(f"{self._round + 1}-{self.rank}", zlib.compress(data))  # A machine's seats are much alike.
        self._barrier()
        return [zlib.decompress(self._get(f"{self._round}-{agent}")) for agent in self._agents]

    def close(self, in_order: bool) -> None:
        if not in_order:
            self._file.write(f"cmd=abort exitcode={_ABORT_CODE}\n".encode())
            return
        if self.rank == 0:
            self._put(f"last-{self._round + 1}", b"1")
        self._barrier()
        self._ask("finalize")

    def disown(self) -> None:
        self._file.close()

    def _put(self, key: str, data: bytes) -> None:
        for number, start in enumerate(range(0, len(data) + 1, _CHUNK)):  # A short chunk is the last.
            text = binascii.b2a_base64(data[start : start + _CHUNK], newline=False).decode().rstrip("=")
            self._ask(f"put kvsname={self._store} key={key}.{number} value=.{text}")

    def _get(self, key: str) -> bytes:
        """Return nothing for a key that nobody has put."""
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == _CHUNK:
            answer = self._ask(f"get kvsname={self._store} key={key}.{len(chunks)}")
            chunks.append(binascii.a2b_base64(answer["value"][1:] + "==") if answer["rc"] == "0" else b"")
        return b"".join(chunks)

    def _barrier(self) -> None:
        self._round += 1
        self._ask("barrier_in")

    def _ask(self, command: str) -> dict[str, str]:
        self._file.write(f"cmd={command}\n".encode())
        answer = b""
        while not answer.endswith(b"\n"):
            if not (more := self._file.read(4096)):
                raise SystemExit("hcrt: the launcher has gone")
            answer += more
        return pmi.fields(answer)
