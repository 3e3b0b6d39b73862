"""What a job can change about its process, and how to read each thing quickly and to put it back."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each answer, which is slow.
import ctypes
import gc
import locale
import operator
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hcrt.worker import libraries

_libc, _libm = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_SIGNALS, _LIMITS = range(1, _signal.NSIG), range(16)
# Of /proc/PID/stat, from the state on: group, session, nice, signals blocked, ignored and caught, policy.
_KERNEL_FIELDS = operator.itemgetter(2, 3, 16, 29, 30, 31, 38)
_SMALLEST_FLOAT = 5e-324

python_variables: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # 50 times as fast.


class Setting(NamedTuple):
    """Without `write`, a change cannot be undone."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


def of_process() -> dict[str, Setting]:
    """Return the settings that every process has, in the order in which they are to be put back."""
    stat = os.open("/proc/self/stat", os.O_RDONLY)
    timers = os.open("/proc/self/timers" if os.path.exists("/proc/self/timers") else os.devnull, os.O_RDONLY)
    c_variables, c_zone = _CVariables(), ctypes.c_long.in_dll(_libc, "timezone")
    c_streams = [ctypes.c_void_p(ctypes.c_void_p.in_dll(_libc, name).value) for name in ("stdout", "stderr")]
    return {
        "variables": Setting(python_variables.copy, _write_variables),
        "variables in C": Setting(c_variables.read, c_variables.write),
        "time zone": Setting(lambda: (time.tzname, c_zone.value), lambda _: time.tzset()),
        **as_plain_data(),
        "limits": Setting(lambda: tuple(map(resource.getrlimit, _LIMITS)), _write_limits),
        "signal handlers": Setting(lambda: tuple(map(_signal.getsignal, _SIGNALS)), _write_handlers),
        "interpreter": Setting(_read_interpreter),
        "kernel": Setting(
            lambda: _KERNEL_FIELDS(os.pread(stat, 2048, 0).rpartition(b")")[2].split(None, 39))
        ),
        "identity": Setting(lambda: (os.getresuid(), os.getresgid())),
        "CPUs": Setting(partial(os.sched_getaffinity, 0)),
        "POSIX timers": Setting(partial(os.pread, timers, 4096, 0)),
        "floating point": Setting(lambda: (_libm.fegetround(), _libm.fegetexcept(), _SMALLEST_FLOAT * 2 > 0)),
        "C streams": Setting(lambda: (*map(_libc.fileno, c_streams), os.get_blocking(1), os.get_blocking(2))),
    }


def as_plain_data() -> dict[str, Setting]:
    """Return those whose values mean the same in another process."""
    return {
        "locale": Setting(partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
        "umask": Setting(_read_umask, os.umask),
        "sys.path": Setting(lambda: sys.path[:], partial(_write_list, "path")),
        "sys.argv": Setting(lambda: sys.argv[:], partial(_write_list, "argv")),
        "recursion limit": Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    }


def of_libraries() -> dict[str, Setting]:
    """Return the settings of the well-known modules that have been imported."""
    return {
        name: Setting(partial(read, module), write and partial(write, module))
        for name, (read, write) in libraries.SETTINGS.items()
        if (module := sys.modules.get(name))
    }


class _CVariables:
    """The environment as C sees it, which `putenv` changes behind the back of `os.environ`."""

    def __init__(self) -> None:
        self._environ = ctypes.c_void_p.in_dll(_libc, "environ")
        self._parse()

    def read(self) -> dict[bytes, bytes]:
        # Every change replaces a pointer, so the text need not be read.
        if self._environ.value != self._address or self._table.raw != self._pointers:
            self._parse()
        return self._variables

    def write(self, to: dict[bytes, bytes]) -> None:
        for name in self._variables.keys() - to.keys():
            os.unsetenv(name)
        for name, value in to.items() - self._variables.items():
            os.putenv(name, value)
        time.tzset()

    def _parse(self) -> None:
        self._address = address = self._environ.value
        entries, lines = ctypes.cast(self._environ, ctypes.POINTER(ctypes.c_char_p)), list[bytes]()
        while address and (line := entries[len(lines)]) is not None:
            lines.append(line)
        self._table = (ctypes.c_char * (_POINTER * (len(lines) + 1) if address else 0)).from_address(
            address or 0
        )
        self._pointers = self._table.raw
        self._variables = dict(line.partition(b"=")[::2] for line in lines)


def _write_variables(to: dict[bytes, bytes]) -> None:
    python_variables.clear()
    python_variables.update(to)


def _read_umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _write_limits(to: tuple[tuple[int, int], ...]) -> None:
    for limit, values in zip(_LIMITS, to, strict=True):
        if resource.getrlimit(limit) != values:
            resource.setrlimit(limit, values)


def _write_handlers(to: tuple[object, ...]) -> None:
    for number, handler in zip(_SIGNALS, to, strict=True):
        if _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _write_list(name: str, to: list[str]) -> None:
    getattr(sys, name)[:] = to


def _read_interpreter() -> tuple[object, ...]:
    hooks = sys.excepthook, threading.excepthook, sys.gettrace(), sys.getprofile()
    return hooks, gc.isenabled(), gc.get_threshold(), sys.get_int_max_str_digits(), sys.dont_write_bytecode
