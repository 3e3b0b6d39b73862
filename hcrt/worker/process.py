"""Gives each job of a warm worker the folder and the environment that a new process would have had."""

import ctypes
import os

from hcrt.wire.control import Assignment

_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Compares 50 times as fast.
_libc = ctypes.CDLL(None)
# C's copy of HCRT_JOB. It is rewritten in place, since `setenv` never frees a value.
_job_variable = ctypes.create_string_buffer(b"HCRT_JOB=0", 32)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_job_variable))  # C may read it after Python has ended.


class ProcessState:
    def __init__(self) -> None:
        self._clean = dict(_environment)
        self._attempt: tuple[int, bool] | None = None
        _libc.putenv(_job_variable)

    def restore(self, assignment: Assignment, cwd: str) -> None:
        if self._attempt != (attempt := (assignment.attempt, assignment.resumes)):
            self._attempt = attempt
            self._clean |= {b"HCRT_ATTEMPT": b"%d" % attempt[0], b"HCRT_RESUMED": b"%d" % attempt[1]}
        if _environment != self._clean:
            for name in _environment.keys() - self._clean.keys():
                del os.environb[name]
            os.environb.update(self._clean.items() - _environment.items())
            _libc.putenv(_job_variable)
        _environment[b"HCRT_JOB"] = self._clean[b"HCRT_JOB"] = number = b"%d" % assignment.job
        _job_variable.value = b"HCRT_JOB=" + number
        try:
            os.chdir(cwd)
        except FileNotFoundError:
            os.makedirs(cwd, exist_ok=True)
            os.chdir(cwd)
