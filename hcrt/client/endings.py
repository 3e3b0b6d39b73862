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
from hcrt.store.excerpt import last_output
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
        output = _Output(_log(rundir, ending.job))
        by_rank = [output.completed(job.argv, rank) for rank in range(job.ranks)]
        job.succeed(by_rank, output.completed(job.argv))
    else:
        job.succeed(values, values[0])


def command_result(argv: Sequence[str], log: bytes) -> subprocess.CompletedProcess[str]:
    """What a command's future becomes in a job that has it as an argument."""
    return _Output(log).completed(argv)


def _exception(ending: Ending, values: list[Any], rundir: RunDirectory) -> BaseException:
    output = _Output(_log(rundir, ending.job))
    stdout, stderr = output.text("o"), output.text("e")
    verb = {"failed": "failed", "timeout": "timed out", "skipped": "was skipped"}[ending.state]
    kind = JobTimeout if ending.state == "timeout" else JobFailed
    error: BaseException = kind(f"job {ending.job} {verb}: {ending.reason}", ending.exit_code, stdout, stderr)
    if not values:
        if last := last_output(rundir.log(ending.job), ending.reason, _SHOWN_LINES):
            texts = (f"  [{line.rank}] {line.text.decode(errors='replace').rstrip()}" for line in last)
            error.add_note("\n".join(["Its last words:", *texts]))
        return error
    rank, traceback, pickled = values[0]
    with contextlib.suppress(Exception):  # Many exceptions cannot be rebuilt from their pickles.
        if pickled and isinstance(original := pickle.loads(pickled), Exception):
            vars(original).setdefault("rank", rank)
            original.add_note(f"Raised on rank {rank} of job {ending.job}.")
            error = original
    error.__cause__ = RemoteTraceback(f"on rank {rank} of job {ending.job}:\n{traceback.rstrip()}")
    return error


def _log(rundir: RunDirectory, job: int) -> bytes:
    try:
        return rundir.log(job).read_bytes()
    except FileNotFoundError:
        return b""


class _Output:
    """What a job's last attempt wrote: on each rank, and on all together."""

    def __init__(self, log: bytes) -> None:
        self._lines: defaultdict[tuple[logs.Stream, int | None], list[bytes]] = defaultdict(list)
        for rank, stream, text in logs.parse(log):
            if stream == "h" and text.startswith(b"queued again"):
                self._lines.clear()
            self._lines[stream, rank].append(text)
            self._lines[stream, None].append(text)

    def text(self, stream: logs.Stream, rank: int | None = None) -> str:
        return b"".join(self._lines[stream, rank]).decode(errors="replace")

    def completed(self, argv: Sequence[str], rank: int | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.CompletedProcess(list(argv), 0, self.text("o", rank), self.text("e", rank))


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
