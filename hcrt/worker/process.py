"""Gives each job of a warm worker the process that a new one would be, apart from the imported modules.

The process's settings are read after each job. Those that the job has changed are put back, and if one
cannot be, the worker is replaced. What a module changes as it is imported stays, as the module does: the
next job will import it to no effect, and relies on those changes all the same.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import faulthandler
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from hcrt.wire import memory
from hcrt.wire.control import Assignment
from hcrt.worker import generators, settings, sources, spies

_TIMERS = _signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF
_ABSENT = object()

_libc = ctypes.CDLL(None)


class ProcessState:
    """Make one when the process is as every job should find it."""

    def __init__(self) -> None:
        # C's copies of the variables that differ from job to job are rewritten in place, since `setenv`
        # never frees a value.
        names = b"HCRT_JOB", b"HCRT_ATTEMPT", b"HCRT_RESUMED"
        self._entries = {name: ctypes.create_string_buffer(name + b"=", 48) for name in names}
        for entry in self._entries.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(entry))  # C may read it after Python has ended.
        self._attempt: tuple[int, bool] | None = None
        self._own = settings.of_process()
        self._settings = self._own | settings.of_libraries()
        self._share_entries()
        self._clean = self._read()
        self._cwd = ""
        self.has_imported = False  # Whether the latest job has.
        self.imported_bytes = 0  # The memory that imports and initializers have taken.
        self._spoiled = False  # Whether an import has done what the next job's would have to do again.
        spies.around_imports(lambda _: self.lasting())

    def enter(self, assignment: Assignment, cwd: str) -> None:
        """Give a job its folder and its own variables."""
        self._set_variable(b"HCRT_JOB", assignment.job)
        if self._attempt != (attempt := (assignment.attempt, assignment.resumes)):
            self._attempt = attempt
            self._set_variable(b"HCRT_ATTEMPT", assignment.attempt)
            self._set_variable(b"HCRT_RESUMED", assignment.resumes)
        warnings._filters_mutated()  # type: ignore[attr-defined]  # Or a warning is shown to one job only.
        self._cwd, self.has_imported = cwd, False
        try:
            os.chdir(cwd)
        except FileNotFoundError:
            os.makedirs(cwd, exist_ok=True)
            os.chdir(cwd)

    @staticmethod
    def cancel_timers() -> None:
        """Stop the timers that a job has left running."""
        for timer in _TIMERS:
            _signal.setitimer(timer, 0)
        faulthandler.cancel_dump_traceback_later()

    def restore(self) -> bool:
        """Undo what a job has changed, and return whether the process is fit for another."""
        try:
            if (found := self._read()) != self._clean:
                for name, (_, write) in self._settings.items():
                    if write and found[name] != self._clean[name]:
                        write(self._clean[name])
                self._share_entries()
                del found  # It holds the job's objects, which may count as long as they live.
                found = self._read()
            return found == self._clean and not self._spoiled and _signal.set_wakeup_fd(-1) == -1
        except Exception:  # A limit cannot be raised again, say, or the job has broken a module.
            return False

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """Keep for later jobs what is changed meanwhile, as for an import."""
        before = self._before_import()
        try:
            yield
        finally:
            self._after_import(before)

    def _read(self) -> dict[str, Any]:
        return {name: read() for name, (read, _) in self._settings.items()}

    def _set_variable(self, name: bytes, number: int) -> None:
        settings.python_variables[name] = self._clean["variables"][name] = value = b"%d" % number
        self._entries[name].value = name + b"=" + value
        self._clean["variables in C"][name] = self._own["variables in C"].read()[name] = value

    def _share_entries(self) -> None:
        for entry in self._entries.values():
            _libc.putenv(entry)

    def _before_import(self) -> "_BeforeImport | None":
        try:
            state = self._read()
            disturbed = not os.path.samefile(".", self._cwd) or any(
                state[name] != self._clean[name] for name in ("variables", "sys.path", "sys.argv")
            )
            return _BeforeImport(
                state, disturbed, sources.own_imports, generators.UseDetector(), memory.private_bytes()
            )
        except Exception:
            return None

    def _after_import(self, before: "_BeforeImport | None") -> None:
        """Make what an import has changed part of the clean state, unless the next job must import anew."""
        self.has_imported = True
        try:
            assert before
            self.imported_bytes += memory.private_bytes() - before.private_bytes
            self._settings = self._own | settings.of_libraries()
            self._clean = _merge(self._clean, before.state, self._read())
            # The next job would not get the random numbers that the module has seeded, and may give
            # a module of the user's another folder, path or variable to read.
            self._spoiled |= before.generators.were_seeded()
            self._spoiled |= before.disturbed and sources.own_imports != before.own_imports
        except Exception:  # The job's import must not fail for it.
            self._spoiled = True


class _BeforeImport(NamedTuple):
    state: dict[str, Any]
    disturbed: bool  # Whether the job had changed anything that modules commonly read.
    own_imports: int
    generators: generators.UseDetector
    private_bytes: int


def _merge(clean: Any, before: Any, after: Any) -> Any:
    """Return `clean` with the changes that lie between `before` and `after`."""
    if before == after:
        return clean
    if type(clean) is type(before) is type(after) is dict:
        merged = {
            key: _merge(clean.get(key, _ABSENT), before.get(key, _ABSENT), after.get(key, _ABSENT))
            for key in clean | after
        }
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if type(clean) is type(before) is type(after) is list:
        return [item for item in after if item in clean or item not in before]
    if type(clean) is type(before) is type(after) is tuple and len(clean) == len(before) == len(after):
        return tuple(map(_merge, clean, before, after))
    return after
