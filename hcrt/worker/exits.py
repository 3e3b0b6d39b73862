"""Spares a forked worker the slowest part of Python's exit.

Taking the modules apart copies every page that the worker shares with its fork server, which costs more than
MPI_Init. Only finalisers can tell whether that has happened, so it is left out when the job has made none.
Exit handlers, in Python and in C, run as always.
"""

import atexit
import ctypes
import gc
import io
import socket
import sys


def shorten() -> None:
    """Call this before any other exit handler is registered, so that it runs after them all."""
    atexit.register(_hide_modules)


def _hide_modules() -> None:
    # The server's own objects are frozen, and so not listed.
    if any(map(_has_work_left, gc.get_objects())):
        gc.unfreeze()  # Or whatever they refer to would never be finalised.
    else:
        hidden = [sys.modules.pop(name) for name in sys.modules.keys() - {"sys", "builtins"}]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(hidden))


def _has_work_left(item: object) -> bool:
    kind = type(item)
    if not hasattr(kind, "__del__") or kind is socket.socket:
        return False
    return not (kind in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO) and item.closed)  # type: ignore[attr-defined]
