"""Spares a forked worker the slowest part of Python's exit, where nothing could tell.

Taking the modules apart copies every page that the worker shares with the process that forked it, which
costs more than all the rest of a short script. Only a destructor can tell whether it has happened. One in
Python shows as `__del__` or as a weak reference's callback. One in compiled code does not show, so any
compiled code that is not known to have none means the full exit. Exit handlers and flushes run either way.
"""

import atexit
import ctypes
import gc
import io
import re
import socket
import sys
import weakref
from importlib.machinery import BuiltinImporter, ExtensionFileLoader
from typing import Any

from hcrt.worker import sources

# The compiled modules whose objects only free memory when they are destroyed.
_HARMLESS = re.compile(
    r"(numpy|mpi4py)\..*|c?math|array|unicodedata|zlib|binascii|resource|select|fcntl|termios|pwd|grp|itertools"
    r"|_(bisect|blake2|bz2|contextvars|csv|datetime|decimal|hashlib|heapq|json|locale|lzma|opcode|pickle|queue"
    r"|posixsubprocess|random|sha\d*|statistics|string|struct|tokenize|typing|uuid|ast)"
)
_FILES = io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO
_OWN_CALLS = {"Py_IncRef", "Py_AtExit"}


class Teardown:
    """Make one in a new worker, before its job registers any exit handler."""

    def __init__(self, inherits_foreign_code: bool) -> None:
        self._foreign_code = inherits_foreign_code
        self._modules, self._calls = set(sys.modules), vars(ctypes.pythonapi).keys() | _OWN_CALLS
        self._watch_libraries()
        atexit.register(self._prepare)

    def _prepare(self) -> None:
        # The inherited objects are frozen, and so not listed.
        if self._has_foreign_code() or any(map(_has_destructor, gc.get_objects())):
            gc.unfreeze()  # Or whatever they refer to would never be destroyed.
        else:
            hidden = [sys.modules.pop(name) for name in sys.modules.keys() - {"sys", "builtins"}]
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(hidden))

    def _has_foreign_code(self) -> bool:
        new = (name for name in sys.modules.keys() - self._modules if not _HARMLESS.fullmatch(name))
        uses_python_api = not vars(ctypes.pythonapi).keys() <= self._calls
        return self._foreign_code or uses_python_api or any(_is_compiled(sys.modules[name]) for name in new)

    def _watch_libraries(self) -> None:
        load: Any = ctypes.CDLL.__init__

        def load_watched(*args: object, **kwargs: object) -> None:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            self._foreign_code |= not caller.startswith(("hcrt.", "mpi4py."))
            load(*args, **kwargs)

        ctypes.CDLL.__init__ = load_watched  # type: ignore[method-assign]


def _is_compiled(module: object) -> bool:
    loader = getattr(getattr(module, "__spec__", None), "loader", None)
    return loader is BuiltinImporter or isinstance(loader, ExtensionFileLoader)


def _has_destructor(item: Any) -> bool:
    kind = type(item)
    if kind is weakref.ref:
        code = getattr(item.__callback__, "__code__", None)
        return code is not None and not sources.is_installed(code.co_filename)
    return hasattr(kind, "__del__") and kind is not socket.socket and not (kind in _FILES and item.closed)
