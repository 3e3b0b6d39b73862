"""Finds work that a function has left for the end of its process, which only a real exit will do."""

import _thread
import atexit
import contextlib
import fcntl
import gc
import os
import stat
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, cast

from hcrt.worker import sources

_MOST_LEFT_OPEN = 200
_SHARE_OF_TIME = 0.1  # Of a job's own, that a full collection of its garbage may take.

_finalisers: dict[Any, Any] = weakref.finalize._registry  # type: ignore[attr-defined]


class UnfinishedWork:
    """Make one before the first job."""

    def __init__(self) -> None:
        self._fd_folder = os.open("/proc/self/fd", os.O_RDONLY)
        self._inherited = set(self._list_open())
        self._output = {os.fstat(fd).st_ino for fd in (1, 2)}
        self._open = 0
        self._exit_handlers = atexit._ncallbacks()
        self._inherited_finalisers = set(_finalisers)
        self._collection_seconds = 0.0
        self._watch_exit_handlers()

    def begin(self) -> None:
        """Call this as each job begins."""
        self._open = self._count_open()

    def protect_files(self) -> None:
        """Call this while the job's globals are still held.

        The collector may close a file before the buffer on top of it, unless it has once seen them alive,
        which sorts them. Python's own exit relies on the same.
        """
        if self._count_open() != self._open and self._has_open_files():
            gc.collect()

    def exists(self, seconds: float) -> bool:
        """Return whether a job that took this long has left anything to finish."""
        self._collect_garbage(seconds)
        return (
            _thread._count() > 0
            or _has_children()
            or atexit._ncallbacks() != self._exit_handlers
            or (bool(_finalisers) and self._has_finalisers())
            or (self._count_open() != self._open and self._has_open_files())
        )

    def _collect_garbage(self, seconds: float) -> None:
        """Run the finalisers of the job's objects that refer to each other. A short job's are still young."""
        if seconds * _SHARE_OF_TIME < self._collection_seconds:
            gc.collect(1)
        else:
            began = time.thread_time()
            gc.collect()
            self._collection_seconds = time.thread_time() - began

    def _has_finalisers(self) -> bool:
        return any(each.atexit for each in _finalisers.keys() - self._inherited_finalisers)

    def _count_open(self) -> int:
        return os.fstat(self._fd_folder).st_size or len(os.listdir(self._fd_folder))  # 0 before Linux 6.2.

    def _has_open_files(self) -> bool:
        """Whoever holds a file open for writing may hold a buffer too, in Python, C or Fortran."""
        for fd, status in self._list_open().items():
            is_file = stat.S_ISREG(status.st_mode) and status.st_nlink
            if fd not in self._inherited and (is_file or status.st_ino in self._output):
                with contextlib.suppress(OSError):
                    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                        return True
        return self._count_open() > len(self._inherited) + _MOST_LEFT_OPEN

    def _list_open(self) -> dict[int, os.stat_result]:
        found = {}
        for fd in map(int, os.listdir(self._fd_folder)):
            with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
                found[fd] = os.fstat(fd)
        return found

    def _watch_exit_handlers(self) -> None:
        """Allow for the handlers that installed libraries register as they are imported, to tidy up."""
        register, finalize = atexit.register, cast(Any, weakref.finalize.__init__)

        def register_watched(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            # `weakref.finalize` registers one handler for all its finalisers, which are counted themselves.
            if getattr(function, "__self__", None) is weakref.finalize or _is_librarys_import():
                self._exit_handlers += 1
            return register(function, *args, **kwargs)

        def finalize_watched(each: Any, /, *args: object, **kwargs: object) -> None:
            finalize(each, *args, **kwargs)
            if _is_librarys_import():
                self._inherited_finalisers.add(each)

        atexit.register = register_watched  # type: ignore[assignment]
        weakref.finalize.__init__ = finalize_watched  # type: ignore[method-assign]


def _has_children() -> bool:
    """Return whether this process has a child, running or not."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_librarys_import() -> bool:
    return sources.is_installed(sources.importing(sys._getframe()))
