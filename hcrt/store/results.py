"""The results that a run directory keeps: small, plain ones in the journal, and others as pickles."""

import copy
import math
import os
import pickle
import reprlib
from typing import Any

import msgspec

from hcrt.schedule.records import Call, Function
from hcrt.schedule.state import JobEntry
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


def sketch_of_call(value: object) -> bytes:
    """Return JSON text of a pair: the value for the journal, and whether that is exactly the value."""
    sketch = _Sketch(value)
    return msgspec.json.encode((sketch.plain, sketch.exact))


def has_result(job: JobEntry) -> bool:
    """Return whether the run directory keeps a result of this job."""
    task = job.task
    return job.state == "done" and (isinstance(task, Function) or (isinstance(task, Call) and task.kept))


def read_result(rundir: RunDirectory, job: JobEntry, rank: int = 0) -> Any:
    """Return a new copy of a rank's result. Only a call has those of ranks other than 0."""
    if not job.pickled:
        return copy.deepcopy(job.result)
    if (packed := rundir.result(job.id, rank, packed=True)).exists():
        from hcrt.wire import pickles

        return pickles.assemble(pickles.unpack(memoryview(packed.read_bytes())))
    return pickle.loads(rundir.result(job.id, rank).read_bytes())


def stored_result(dir: str, job: int) -> Any:
    """Return the result of a job that is done, to the job that has it as an argument."""
    rundir = RunDirectory(dir)
    if not has_result(entry := load(rundir).jobs[job]):
        raise LookupError(f"the result of job {job} was not kept: give it a `name`")
    return read_result(rundir, entry)


def results(dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Return, by job name, what rank 0 returned in each named call or function of a job file that is done.

    This reads pickles, which can run code: use it on runs that you trust.
    """
    rundir = RunDirectory(dir)
    latest = {
        job.name: job
        for job in load(rundir).jobs.values()
        if not job.removed and (job.options.name or isinstance(job.task, Function))
    }
    return {name: read_result(rundir, job) for name, job in latest.items() if has_result(job)}
