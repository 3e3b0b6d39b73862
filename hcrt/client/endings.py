"""Turns the host's word on how a job ended into what its future holds."""

import contextlib
import itertools
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hcrt.client.job import Job
from hcrt.errors import JobFailed, JobTimeout
from hcrt.store import logs
from hcrt.store.rundir import RunDirectory
from hcrt.wire import pickles
from hcrt.wire.blob import Blob
from hcrt.wire.requests import Ending

_SHOWN_LINES = 20


class RemoteTraceback(Exception):
    """The cause of an exception that a job raised: its traceback there."""


def conclude(job: Job[Any], ending: Ending, blobs: Sequence[Blob], rundir: RunDirectory) -> None:
    if ending.state == "cancelled":
        job.mark_cancelled()
        return
    try:
        values = [pickles.loads(blobs[v] if isinstance(v, int) else v) for v in ending.values if v != b""]
    except Exception as error:
        failure = JobFailed(f"job {ending.job} returned a value that cannot be unpickled here: {error!r}")
        failure.__cause__ = error
        job.set_exception(failure)
        return
    if ending.state != "done":
        job.set_exception(_exception(ending, values, rundir))
    elif job.argv:
        output = _output(rundir, ending.job)
        job.succeed(
            [_completed(job, output, rank) for rank in range(job.ranks)], _completed(job, output, None)
        )
    else:
        job.succeed(values, values[0])


def _exception(ending: Ending, values: list[Any], rundir: RunDirectory) -> BaseException:
    output = _output(rundir, ending.job)
    stdout, stderr = _text(output, "o", None), _text(output, "e", None)
    verb = {"failed": "failed", "timeout": "timed out", "skipped": "was skipped"}[ending.state]
    kind = JobTimeout if ending.state == "timeout" else JobFailed
    error: BaseException = kind(f"job {ending.job} {verb}: {ending.reason}", ending.exit_code, stdout, stderr)
    if not values:
        if last := stderr.splitlines()[-_SHOWN_LINES:]:
            error.add_note("Its last words:\n  " + "\n  ".join(last))
        return error
    rank, traceback, pickled = values[0]
    with contextlib.suppress(Exception):  # Many exceptions cannot be rebuilt from their pickles.
        if pickled and isinstance(original := pickle.loads(pickled), Exception):
            original.rank = rank  # type: ignore[attr-defined]
            original.add_note(f"Raised on rank {rank} of job {ending.job}.")
            error = original
    error.__cause__ = RemoteTraceback(f"on rank {rank} of job {ending.job}:\n{traceback.rstrip()}")
    return error


def _output(rundir: RunDirectory, job: int) -> list[logs.Line]:
    """Return the lines of a job's last attempt."""
    try:
        lines = list(logs.parse(rundir.log(job).read_bytes()))
    except FileNotFoundError:
        return []
    return lines[max((index + 1 for index, line in enumerate(lines) if line.stream == "h"), default=0) :]


def _text(output: list[logs.Line], stream: logs.Stream, rank: int | None) -> str:
    parts = (line.text for line in output if line.stream == stream and rank in (None, line.rank))
    return b"".join(parts).decode(errors="replace")


def _completed(job: Job[Any], output: list[logs.Line], rank: int | None) -> subprocess.CompletedProcess[str]:
    return subprocess.CompletedProcess(list(job.argv), 0, _text(output, "o", rank), _text(output, "e", rank))


class Echo:
    """Copies jobs' output to this process's own, for a cube whose run directory will not outlast it."""

    def __init__(self, rundir: RunDirectory) -> None:
        self._rundir = rundir
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def catch_up(self, job: int) -> None:
        with contextlib.suppress(OSError, ValueError), self._rundir.log(job).open("rb") as log:
            log.seek(self._offsets[job])
            data = log.read()
            self._offsets[job] += data.rfind(b"\n") + 1
            for stream, lines in itertools.groupby(logs.parse(data), lambda line: line.stream):
                text = b"".join(line.text for line in lines).decode(errors="replace")
                print(text, end="", file=sys.stdout if stream == "o" else sys.stderr, flush=True)

    def forget(self, job: int) -> None:
        self._offsets.pop(job, None)
