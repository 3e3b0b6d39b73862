"""Imports a module of the user's in a process that is thrown away, to see whether jobs can share it.

They cannot if its top-level code takes anything from the job that imports it, such as the folder, the clock
or a random number, or does anything for that job, such as printing or starting a thread. Each job then
imports it for itself, and only the libraries that it uses are shared.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from types import FrameType
from typing import Any

import msgspec

from hcrt.wire import system
from hcrt.worker import generators, sources
from hcrt.worker.spies import paths_used, variables_read

_OF_THE_JOB = re.compile(r"HCRT_|PMIX?_|MPI_LOCAL|PWD$")  # Variables.
_CALLS = re.compile(
    r"(time|monotonic|perf_counter|process_time)(_ns)?|localtime|gmtime|strftime|ctime|datetime\.(utc)?now"
    r"|date(time)?\.today|get(pid|cwdb?|random)|urandom|Random\.\w+|sched_[gs]etaffinity|umask|setrlimit"
    r"|alarm|setitimer|pthread_sigmask|start_(new|joinable)_thread|register|input"
)
_EVENTS = re.compile(
    r"os\.(chdir|mkdir|remove|rename|system|fork|posix_spawn)|subprocess\.|socket\.(bind|connect)|sqlite3\.connect"
)
_WRITES = os.O_WRONLY | os.O_RDWR


class _Findings(msgspec.Struct):
    error: str = "it ended the process that imported it"
    shareable: bool = True
    in_real_folder: bool = True
    libraries: list[str] = []
    files: list[str] = []  # That it has read: an edit of one calls for another trial.


def try_out(name: str, load: Callable[[str], str]) -> tuple[str, list[str]]:
    """Return what `load` finds wrong with a module, and the modules to import in its place."""
    findings = _in_child(name, load, hide_folder=True)
    if findings.error and not findings.in_real_folder:
        findings = _in_child(name, load, hide_folder=False)
    if not (findings.shareable or findings.error):
        return "", findings.libraries
    for path in findings.files:
        sources.remember(path)
    return findings.error, [name]


def _in_child(name: str, load: Callable[[str], str], hide_folder: bool) -> _Findings:
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryDirectory() as empty:
        if not (pid := os.fork()):
            try:
                system.die_with_parent()
                findings = _Trial(empty if hide_folder else None).run(name, load)
                os.pwrite(answer.fileno(), msgspec.msgpack.encode(findings), 0)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        system.unlink_mpi_memory("", [pid])  # The module may have called MPI_Init.
        data = answer.read()
    return msgspec.msgpack.decode(data, type=_Findings) if data else _Findings(in_real_folder=not hide_folder)


class _Trial:
    """Starts in an empty folder, which exposes the files that compiled code reads or writes there."""

    def __init__(self, empty: str | None) -> None:
        self._folder, self._empty = os.getcwd(), empty
        self._findings = _Findings(in_real_folder=not empty, shareable=bool(empty))

    def run(self, name: str, load: Callable[[str], str]) -> _Findings:
        findings, output = self._findings, system.memory_file("hcrt-trial")
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(self._empty or self._folder)
        known, path, watch = set(sys.modules), sys.path[:], generators.UseDetector()
        sys.argv = _Arguments(sys.argv, self._depends)
        sys.addaudithook(self._see_event)
        with variables_read(self._see_variable), paths_used(self._see_path):
            sys.setprofile(self._see_call)
            findings.error = load(name)
            sys.setprofile(None)
        sys.stdout.flush()
        findings.files += sources.remembered()
        if (
            os.fstat(output).st_size
            or os.listdir(self._empty or ".")
            or path != sys.path
            or watch.were_seeded()
            or watch.were_arrays_drawn()
        ):
            findings.shareable = False
        # A library that the module's own change to sys.path has brought in cannot be imported without it.
        sys.path[:] = path
        findings.libraries = [
            each
            for each, module in list(sys.modules.items())
            if each not in known and _is_library(each, module, path)
        ]
        return findings

    def _depends(self) -> None:
        """Note a dependence on the job, if the user's own top-level code has led here."""
        if self._findings.in_real_folder or not _is_own_import():
            return
        self._findings.shareable, self._findings.in_real_folder = False, True
        os.chdir(self._folder)
        sys.setprofile(None)

    def _see_variable(self, name: str) -> None:
        if _OF_THE_JOB.match(name):
            self._depends()

    def _see_path(self, path: str) -> None:
        if not os.path.isabs(path):
            self._depends()

    def _see_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _CALLS.fullmatch(function.__qualname__):
            self._depends()

    def _see_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and not isinstance(args[0], int):
            path = os.fsdecode(args[0] or ".")
            if not os.path.isabs(path) or (event == "open" and args[2] & _WRITES):
                self._depends()
            elif _is_own_import() and not path.startswith(("/proc/", "/sys/", "/dev/")):
                self._findings.files.append(path)
        elif _EVENTS.match(event):
            self._depends()


class _Arguments(list[str]):
    """Stands in for sys.argv."""

    def __init__(self, words: list[str], on_use: Callable[[], None]) -> None:
        super().__init__(words)
        self._on_use = on_use

    def _watched(name: str) -> Any:  # type: ignore[misc]
        def method(self: "_Arguments", *args: object) -> object:
            self._on_use()
            return getattr(list, name)(self, *args)

        return method

    __getitem__, __iter__, __len__, __contains__ = map(
        _watched, ("__getitem__", "__iter__", "__len__", "__contains__")
    )


def _is_own_import() -> bool:
    module = sources.importing(sys._getframe())
    return bool(module) and not sources.is_installed(module)


def _is_library(name: str, module: object, path: list[str]) -> bool:
    spec = getattr(module, "__spec__", None)
    origin = spec.origin if spec and spec.name == name else None
    return bool(
        origin and sources.is_installed(origin) and origin.startswith(tuple(f"{each}/" for each in path))
    )
