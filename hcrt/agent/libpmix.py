"""The server side of libpmix, through ctypes, for one MPI world on one machine.

Only calls and layouts that PMIx 3, 4, 5 and 6 share are used. The library calls back on a thread of its own.
"""

import ctypes
import os
import socket
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, Protocol

from hcrt.wire.pmi import process_mapping

SERVER_NAME = "hcrt"
_SUCCESS, _NOT_SUPPORTED, _DONE_AT_ONCE = 0, -47, -157
_BOOL, _STRING, _UINT32, _RANK = 1, 3, 14, 40
_EVERY_RANK = 2**32 - 2
# Open MPI 4 renames the functions of the copy that it carries.
_PREFIXES = ("", "OPAL_MCA_PMIX3X_")


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Data(ctypes.Union):
    _fields_ = (("text", c_char_p), ("flag", ctypes.c_bool), ("number", ctypes.c_uint32), ("_", c_void_p * 3))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


_Processes = POINTER(_Process)
_Done = CFUNCTYPE(None, c_int, c_void_p)
_FenceDone = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, c_void_p, c_void_p)
_OnClient = CFUNCTYPE(c_int, _Processes, c_void_p, c_void_p, c_void_p)
_OnAbort = CFUNCTYPE(c_int, _Processes, c_void_p, c_int, c_char_p, c_void_p, c_size_t, _Done, c_void_p)
_OnFence = CFUNCTYPE(
    c_int, _Processes, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, _FenceDone, c_void_p
)
_OnSpawn = CFUNCTYPE(c_int, _Processes)


class PmixHost(Protocol):
    """What the library asks of its host. A rank waits until the call has returned."""

    def connected(self, rank: int) -> None: ...

    def finalised(self, rank: int) -> None: ...

    def aborted(self, rank: int, code: int) -> None: ...

    def spawned(self, rank: int) -> None: ...

    def fence(self, data: bytes, done: Callable[[bytes], None]) -> None:
        """For a fence that spans machines: call `done` with every machine's data, joined in any order."""


class PmixLibrary:
    def __init__(self, path: str) -> None:
        """Raises OSError if the file is no PMIx library."""
        self._library = library = ctypes.CDLL(path, os.RTLD_GLOBAL)
        prefixes = [prefix for prefix in _PREFIXES if hasattr(library, f"{prefix}PMIx_server_init")]
        if not prefixes:
            raise OSError(f"{path} has no PMIx server")
        self._prefix = prefixes[0]
        self._kept: list[object] = []  # All that the library may hold a pointer to.

    def serve(self, host: PmixHost, namespace: str, machines: Sequence[int], here: int, folder: str) -> int:
        """Start the server for a world with a rank on each of `machines`, and return its loopback port."""
        names = {machine: f"machine-{machine}" for machine in machines} | {here: socket.gethostname()}
        ranks = {machine: [rank for rank, at in enumerate(machines) if at == machine] for machine in names}
        server = {
            "pmix.srvr.tmpdir": folder,
            "pmix.sys.tmpdir": folder,
            "pmix.hname": names[here],
            "pmix.srv.nspace": SERVER_NAME,
            "pmix.srv.rank": 0,
            "pmix.srvr.share": True,  # One survey of the hardware then serves every rank.
        }
        self._call("server_init", self._callbacks(host, machines, here), *self._infos(server))
        job = {
            "pmix.job.size": len(machines),
            "pmix.univ.size": len(machines),
            "pmix.max.size": len(machines),
            "pmix.appnum": 0,
            "pmix.nmap": self._map("generate_regex", ",".join(names.values())),
            "pmix.pmap": self._map("generate_ppn", ";".join(",".join(map(str, r)) for r in ranks.values())),
            "pmix.anlmap": process_mapping(machines),  # For MPICH.
            "pmix.tmpdir": folder,
            "pmix.nsdir": folder,
        }
        name = namespace.encode()
        padded = name.ljust(256, b"\0")
        self._call("server_register_nspace", padded, len(ranks[here]), *self._infos(job), None, None)
        for rank in ranks[here]:
            client = byref(_Process(name, rank))
            self._call("server_register_client", client, os.geteuid(), os.getegid(), None, None, None)
        variables = POINTER(c_char_p)()
        self._call("server_setup_fork", client, byref(variables))
        address = next(text for text in variables if text.startswith(b"PMIX_SERVER_URI"))  # type: ignore[attr-defined]
        return int(address.rpartition(b":")[2])

    def _callbacks(self, host: PmixHost, machines: Sequence[int], here: int) -> Any:
        def connected(client: Any, *_: object) -> int:
            host.connected(client[0].rank)
            return _DONE_AT_ONCE

        def finalised(client: Any, *_: object) -> int:
            host.finalised(client[0].rank)
            return _DONE_AT_ONCE

        def abort(client: Any, _: object, code: int, *rest: Any) -> int:
            host.aborted(client[0].rank, code)
            done, token = rest[-2:]
            done(_SUCCESS, token)
            return _SUCCESS

        def fence(clients: Any, count: int, *rest: Any) -> int:
            ranks = (
                range(len(machines)) if clients[0].rank == _EVERY_RANK else [c.rank for c in clients[:count]]
            )
            is_local = all(machines[rank] == here for rank in ranks)
            if not is_local and len(ranks) < len(machines):
                return _NOT_SUPPORTED
            data, length, done, token = rest[-4:]

            def finish(everything: bytes) -> None:
                self._kept.append(everything)
                done(_SUCCESS, everything or None, len(everything), token, None, None)

            own = ctypes.string_at(data, length) if data else b""
            if is_local:
                finish(own)
            else:
                host.fence(own, finish)
            return _SUCCESS

        def spawn(client: Any) -> int:
            host.spawned(client[0].rank)
            return _NOT_SUPPORTED

        # By their places in pmix_server_module_t.
        callbacks = {
            0: _OnClient(connected),
            1: _OnClient(finalised),
            2: _OnAbort(abort),
            3: _OnFence(fence),
            8: _OnSpawn(spawn),
        }
        module = (c_void_p * 64)()
        for place, callback in callbacks.items():
            module[place] = ctypes.cast(callback, c_void_p)
        self._kept += callbacks, module
        return module

    def _infos(self, values: dict[str, Any]) -> tuple[Any, c_size_t]:
        infos = (_Info * len(values))()
        for info, (key, value) in zip(infos, values.items(), strict=True):
            info.key, data = key.encode(), info.value.data
            if isinstance(value, bool):
                info.value.type, data.flag = _BOOL, value
            elif isinstance(value, int):
                info.value.type, data.number = _RANK if key.endswith(".rank") else _UINT32, value
            else:
                info.value.type, data.text = _STRING, os.fsencode(value)
        self._kept.append(infos)
        return infos, c_size_t(len(values))

    def _map(self, function: str, text: str) -> bytes | None:
        result = c_char_p()
        self._call(function, text.encode(), byref(result))
        return result.value

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, f"{self._prefix}PMIx_{function}")(*arguments)
        if status not in (_SUCCESS, _DONE_AT_ONCE):
            raise OSError(f"PMIx_{function} of {self._library._name} returned {status}")
