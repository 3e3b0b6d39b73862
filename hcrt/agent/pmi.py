"""A PMI-1 server for one MPI world's ranks on this machine: how MPI_Init finds the others."""

import contextlib
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from hcrt.wire.control import BarrierIn, Failed, Joined, ModuleMessage
from hcrt.wire.loop import Loop
from hcrt.wire.pmi import fields, process_mapping


@dataclass
class _Client:
    socket: socket.socket
    unread: bytes = b""
    unshared: dict[str, str] = field(default_factory=dict)  # What it has put since the last barrier.
    finalised: bool = False


def aborted(crew: int, code: int) -> Failed:
    return Failed(crew, 0, f"called MPI_Abort with code {code}", code)


def unsupported(crew: int, command: str) -> Failed:
    cause = f'asked its launcher for "{command}", which hcrt lacks: give the job a `launcher`'
    return Failed(crew, 0, cause, None)


class PmiServer:
    """`tell(rank, event)` gets a `Joined`, a `BarrierIn` for each barrier, and a `Failed` for an abort."""

    def __init__(
        self,
        loop: Loop,
        world: str,
        crew: int,
        machines: Sequence[int],
        tell: Callable[[int, ModuleMessage], object],
    ) -> None:
        self._loop = loop
        self._world = world
        self._crew = crew
        self._size = len(machines)
        self._tell = tell
        self._values = {"PMI_process_mapping": process_mapping(machines)}
        self._clients: dict[int, _Client] = {}

    def connect(self, rank: int) -> int:
        """Return the descriptor that a rank is to find under PMI_FD."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._clients[rank] = _Client(ours)
        self._loop.watch(ours.fileno(), partial(self._read, rank))
        return theirs.detach()

    def release(self, ranks: Iterable[int], values: dict[str, str]) -> None:
        """Let ranks out of a barrier that the whole world has reached, having put these values."""
        self._values |= values
        for rank in ranks:
            self._answer(rank, "barrier_out")

    def disconnect(self, rank: int) -> bool:
        """Hear a rank's last words, and return whether it has finalised."""
        if rank not in self._clients:
            return False
        while self._read(rank):
            pass
        client = self._clients.pop(rank)
        self._loop.unwatch(client.socket.fileno())
        client.socket.close()
        return client.finalised

    def _read(self, rank: int) -> bool:
        client = self._clients[rank]
        try:
            data = client.socket.recv(65536)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.unwatch(client.socket.fileno())
        *lines, client.unread = (client.unread + data).split(b"\n")
        for line in lines:
            if answer := self._serve(rank, client, fields(line)):
                self._answer(rank, answer)
        return bool(data)

    def _serve(self, rank: int, client: _Client, request: dict[str, str]) -> str | None:
        match request:
            case {"cmd": "init", "pmi_version": "1"}:
                self._tell(rank, Joined(self._crew))
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case {"cmd": "get_maxes"}:
                return "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0"
            case {"cmd": "get_appnum"}:
                return "appnum appnum=0 rc=0"
            case {"cmd": "get_universe_size"}:
                return f"universe_size size={self._size} rc=0"
            case {"cmd": "get_my_kvsname"}:
                return f"my_kvsname kvsname={self._world} rc=0"
            case {"cmd": "put", "key": key, "value": value}:
                self._values[key] = client.unshared[key] = value
                return "put_result rc=0"
            case {"cmd": "get", "key": key} if key in self._values:
                return f"get_result rc=0 value={self._values[key]}"
            case {"cmd": "get"}:
                return "get_result rc=-1 msg=not_found"
            case {"cmd": "barrier_in"}:
                values, client.unshared = client.unshared, {}
                self._tell(rank, BarrierIn(self._crew, values))
            case {"cmd": "finalize"}:
                client.finalised = True
                return "finalize_ack rc=0"
            case {"cmd": "abort"}:
                text = request.get("exitcode", "1")
                code = int(text) if text.removeprefix("-").isdecimal() else 1
                self._tell(rank, aborted(self._crew, code))
            case {"mcmd": command} | {"cmd": command}:
                self._tell(rank, unsupported(self._crew, command))
        return None

    def _answer(self, rank: int, text: str) -> None:
        with contextlib.suppress(KeyError, OSError):  # It has died, which its exit will tell.
            self._clients[rank].socket.send(f"cmd={text}\n".encode("latin-1"))
