"""Jobs' output in the client. It is echoed as it comes, and a result's is parsed only on demand."""

import contextlib
import itertools
import os
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from hcrt.client.spill import Spill
from hcrt.store import logs
from hcrt.store.rundir import RunDirectory
from hcrt.wire.blob import Blob, Extent
from hcrt.wire.budget import COUNTED

_CHUNK = 1 << 20
_TAIL = 4 << 20  # What is kept of a call's echoed output, and searched for a failed job's last words.
_MOST_IN_MEMORY = 32 << 20
_MOST_COPIED = 16 << 20  # A longer log is kept open instead, which only so many can be.


class JobLog:
    """A log as it was when its job ended. It outlasts the run directory."""

    def __init__(self, data: bytes | Extent) -> None:
        self._data = data

    def text(self, stream: logs.Stream, rank: int | None = None) -> str:
        """Return the job's output, on one rank or on all."""
        text = bytearray()
        for span in logs.output_spans(self._chunks(0, len(self._data))):
            for run in itertools.chain.from_iterable(map(logs.runs, self._chunks(*span))):
                if run.stream == stream and rank in (None, run.rank):
                    text += run.text
        return text.decode(errors="replace")

    def tail(self) -> bytes:
        start = max(len(self._data) - _TAIL, 0)
        data = self._read(start, _TAIL)
        return data.partition(b"\n")[2] if start else data

    def _chunks(self, start: int, end: int) -> Iterator[bytes]:
        rest = b""
        for at in range(start, end, _CHUNK):
            lines, newline, rest = (rest + self._read(at, min(_CHUNK, end - at))).rpartition(b"\n")
            yield lines + newline

    def _read(self, start: int, size: int) -> bytes:
        data = self._data
        return data[start : start + size] if isinstance(data, bytes) else data.read(start, size)


class CommandResult(subprocess.CompletedProcess[str]):
    def __init__(self, argv: Sequence[str], log: JobLog, rank: int | None = None) -> None:
        self.args, self.returncode = list(argv), 0
        self._log, self._rank = log, rank

    @cached_property
    def stdout(self) -> str:  # type: ignore[override]
        return self._log.text("o", self._rank)

    @cached_property
    def stderr(self) -> str:  # type: ignore[override]
        return self._log.text("e", self._rank)

    def __reduce__(self) -> tuple[Any, ...]:
        return subprocess.CompletedProcess, (self.args, self.returncode, self.stdout, self.stderr)

    def __repr__(self) -> str:
        kind, fields = self.__reduce__()
        return repr(kind(*fields))


class JobLogs:
    def __init__(self, rundir: RunDirectory, spill: Spill) -> None:
        self._rundir = rundir
        self._spill = spill
        self._tails: dict[int, tuple[deque[bytes], int]] = {}  # With their sizes, by job.
        self._in_memory: weakref.WeakKeyDictionary[JobLog, int] = weakref.WeakKeyDictionary()

    def echo(self, job: int, lines: bytes, has_log: bool) -> None:
        """Write a job's lines to this process's own streams. Without a log, the last of them are kept."""
        if not has_log:
            tail, size = self._tails.get(job) or (deque(), 0)
            tail.append(lines)
            size += len(lines)
            while size > _TAIL:
                size -= len(tail.popleft())
            self._tails[job] = tail, size
        with contextlib.suppress(OSError, ValueError):  # The stream is closed.
            for run in logs.runs(lines):
                file = sys.stdout if run.stream == "o" else sys.stderr
                print(run.text.decode(errors="replace"), end="", file=file, flush=True)

    def forget(self, job: int) -> None:
        self._tails.pop(job, None)

    def read(self, job: int) -> JobLog:
        """Return the log of a job that has ended."""
        if job in self._tails:
            return self._keep(b"".join(self._tails[job][0]))
        try:
            with self._rundir.log(job).open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) <= _MOST_COPIED:
                    return self._keep(file.read())
                return JobLog(Extent(Blob(os.dup(file.fileno()), size), 0, size))
        except FileNotFoundError:
            return JobLog(b"")

    def _keep(self, data: bytes) -> JobLog:
        if len(data) < COUNTED:
            return JobLog(data)
        if sum(self._in_memory.values()) + len(data) > _MOST_IN_MEMORY and (kept := self._spill.write(data)):
            return JobLog(kept)
        self._in_memory[log := JobLog(data)] = len(data)
        return log
