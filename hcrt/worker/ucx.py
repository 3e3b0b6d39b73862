"""Looks into UCX's own queue of unmatched messages, of which MPICH knows nothing."""

import ctypes
import re
from typing import Any

_ON_NAME = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
_ADDRESS = re.compile(r"0x[0-9a-f]+")


class UcxQueue:
    def __init__(self, library: ctypes.CDLL, worker: int) -> None:
        self._probe = library.ucp_tag_probe_nb
        self._probe.argtypes = ctypes.c_void_p, *[ctypes.c_uint64] * 2, ctypes.c_int, ctypes.c_void_p
        self._probe.restype = ctypes.c_void_p
        self._worker = worker
        self._details = ctypes.create_string_buffer(64)

    def has_message(self, tag: int = 0, mask: int = 0) -> bool:
        """Return whether a message waits. With no mask that is any, of any communicator or collective."""
        return bool(self._probe(self._worker, tag, mask, False, self._details))


def find_queue(mpi: Any) -> UcxQueue | None:
    """Return the queue of the process's UCX worker, if it has just one. Several keep no common order."""
    library = ctypes.CDLL(mpi.__file__)
    if not hasattr(library, "ucs_vfs_path_list_dir"):
        return None

    def names_in(path: str) -> list[str]:
        names: list[str] = []
        library.ucs_vfs_path_list_dir(
            path.encode(), _ON_NAME(lambda name, _: names.append(name.decode())), None
        )
        return names

    # UCX lists its objects in a tree for monitoring, where a worker with no name goes by its address.
    contexts = names_in("/ucp/context")
    workers = [worker for context in contexts for worker in names_in(f"/ucp/context/{context}/worker")]
    if len(workers) != 1 or not _ADDRESS.fullmatch(workers[0]):
        return None
    return UcxQueue(library, int(workers[0], 16))
