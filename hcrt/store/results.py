"""The values that a job file's functions return: small, plain ones in the journal, and others as pickles."""

import math
import os
import pickle
import reprlib
from typing import Any

import msgspec

from hcrt.schedule.records import Function
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory

# What a result may take of the journal, which every reader of the run has to parse.
_ROOM = 4096
_DEPTH = 16


class _TooLarge(Exception):
    pass


class _Sketch:
    """The nearest thing to a value that JSON can hold, and whether that is the value itself."""

    def __init__(self, value: object) -> None:
        self.exact = True
        self._room = _ROOM
        try:
            self.plain = self._draw(value, _DEPTH)
        except _TooLarge:
            self.plain = self._describe(value)

    def _draw(self, value: Any, depth: int) -> object:
        kind = type(value)
        self._room -= len(value) + 4 if kind is str else 8
        if self._room < 0 or depth < 0:
            raise _TooLarge
        if _is_scalar(value):
            return value
        self.exact &= kind in (list, dict)
        if isinstance(value, list | tuple):
            return [self._draw(item, depth - 1) for item in value]
        if isinstance(value, dict):
            self.exact &= all(type(key) is str for key in value)
            return {str(self._draw(key, depth - 1)): self._draw(value[key], depth - 1) for key in value}
        if kind.__module__ == "numpy" and getattr(value, "size", _ROOM) < _ROOM:
            return self._draw(value.tolist(), depth - 1)
        return self._draw(self._describe(value), depth)

    def _describe(self, value: object) -> str:
        self.exact = False
        try:
            return reprlib.repr(value).encode(errors="backslashreplace").decode()
        except ValueError:  # Python refuses to write out an int of thousands of digits.
            return f"<{type(value).__name__}>"


def _is_scalar(value: object) -> bool:
    if type(value) is str:
        return value.encode(errors="replace").decode() == value
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is int:
        return value.bit_length() < 64
    return value is None or type(value) is bool


def to_stored(value: object) -> tuple[bytes, bytes | None]:
    """Return JSON text for the journal, and a pickle too unless that text is exactly the value."""
    sketch = _Sketch(value)
    text = msgspec.json.encode(sketch.plain)
    if sketch.exact:
        return text, None
    import cloudpickle

    return text, cloudpickle.dumps(value)


def results(dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what each function of a job file returned on rank 0, by job name, for the jobs that are done.

    This reads pickles, which can run code: use it on runs that you trust.
    """
    rundir = RunDirectory(dir)
    return {
        job.name: pickle.loads(rundir.result(job.id).read_bytes()) if job.pickled else job.result
        for job in load(rundir).jobs.values()
        if job.state == "done" and isinstance(job.task, Function)
    }
