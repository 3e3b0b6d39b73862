"""The PMI-1 wire protocol (Flux RFC 13), served to one worker: how MPI_Init finds the rest of the crew."""

import contextlib
import itertools
import socket
from collections.abc import Callable, Sequence

from hcrt.wire.control import BarrierIn, Failed, Joined, ModuleMessage, Spawn
from hcrt.wire.loop import Loop

HARDWARE_KEY = "PMI_hwloc_xmlfile"


def fields(line: bytes) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in line.decode("latin-1").split())


def process_mapping(machines: Sequence[int]) -> str:
    """Say which ranks share a machine, as blocks of (first machine, machines, ranks on each).

    >>> process_mapping([0, 0, 1, 1, 2])
    '(vector,(0,2,2),(2,1,1))'
    """
    blocks: list[list[int]] = []
    for machine, ranks in itertools.groupby(machines):
        count = len(list(ranks))
        if blocks and blocks[-1][0] + blocks[-1][1] == machine and blocks[-1][2] == count:
            blocks[-1][1] += 1
        else:
            blocks.append([machine, 1, count])
    return f"(vector,{','.join(f'({first},{many},{each})' for first, many, each in blocks)})"


class PmiService:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        hire: Spawn,
        hardware: str,
        tell: Callable[[ModuleMessage], None],
    ) -> None:
        self.finalised = False
        self._loop = loop
        self._socket = sock
        self._hire = hire
        self._tell = tell
        self._unread = b""
        self._values = {"PMI_process_mapping": process_mapping(hire.machines)}
        if hardware:
            self._values[HARDWARE_KEY] = hardware
        self._unshared: dict[str, str] = {}
        sock.setblocking(False)
        loop.watch(sock.fileno(), self._read)

    def fenced(self, values: dict[str, str]) -> None:
        self._values |= values
        self._answer("barrier_out")

    def close(self) -> None:
        while self._read():
            pass
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()

    def _read(self) -> bool:
        try:
            data = self._socket.recv(65536)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.unwatch(self._socket.fileno())
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._serve(fields(line))
        return bool(data)

    def _serve(self, request: dict[str, str]) -> None:
        hire = self._hire
        match request:
            case {"cmd": "init", "pmi_version": "1"}:
                self._tell(Joined(hire.crew))
                self._answer("response_to_init pmi_version=1 pmi_subversion=1 rc=0")
            case {"cmd": "get_maxes"}:
                self._answer("maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0")
            case {"cmd": "get_appnum"}:
                self._answer("appnum appnum=0 rc=0")
            case {"cmd": "get_universe_size"}:
                self._answer(f"universe_size size={len(hire.machines)} rc=0")
            case {"cmd": "get_my_kvsname"}:
                self._answer(f"my_kvsname kvsname={hire.world} rc=0")
            case {"cmd": "put", "key": key, "value": value}:
                self._values[key] = self._unshared[key] = value
                self._answer("put_result rc=0")
            case {"cmd": "get", "key": key} if key in self._values:
                self._answer(f"get_result rc=0 value={self._values[key]}")
            case {"cmd": "get"}:
                self._answer("get_result rc=-1 msg=not_found")
            case {"cmd": "barrier_in"}:
                self._tell(BarrierIn(hire.crew, self._unshared))
                self._unshared = {}
            case {"cmd": "finalize"}:
                self.finalised = True
                self._answer("finalize_ack rc=0")
            case {"cmd": "abort"}:
                text = request.get("exitcode", "1")
                code = int(text) if text.removeprefix("-").isdecimal() else 1
                self._tell(Failed(hire.crew, 0, f"called MPI_Abort with code {code}", code))
            case {"mcmd": command} | {"cmd": command}:
                cause = f'asked its launcher for "{command}", which hcrt lacks: give the job a `launcher`'
                self._tell(Failed(hire.crew, 0, cause, None))

    def _answer(self, text: str) -> None:
        with contextlib.suppress(OSError):  # It has died; its parent will say how.
            self._socket.send(f"cmd={text}\n".encode("latin-1"))
