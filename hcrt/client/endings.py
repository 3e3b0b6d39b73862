"""Turns the host's word on how a job ended into what its future holds."""

import contextlib
import pickle
import subprocess
from collections.abc import Sequence
from functools import partial
from typing import Any

from hcrt.client.job import Job
from hcrt.client.output import CommandResult, JobLog, JobLogs
from hcrt.errors import JobFailed, JobTimeout
from hcrt.store.excerpt import excerpt
from hcrt.wire import pickles
from hcrt.wire.blob import Blob
from hcrt.wire.requests import Ending

_SHOWN_LINES = 20


class RemoteTraceback(Exception):
    """The cause of an exception that a job raised: its traceback there."""


def conclude(job: Job[Any], ending: Ending, blobs: Sequence[Blob], logs: JobLogs) -> None:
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
        job.set_exception(_exception(ending, values, logs.read(ending.job)))
    elif job.argv:
        log = logs.read(ending.job)
        by_rank = [CommandResult(job.argv, log, rank) for rank in range(job.ranks)]
        job.succeed(by_rank, CommandResult(job.argv, log))
    else:
        job.succeed(values, values[0])


def command_result(argv: Sequence[str], log: bytes) -> subprocess.CompletedProcess[str]:
    """What a command's future becomes in a job that has it as an argument."""
    return CommandResult(argv, JobLog(log))


def _exception(ending: Ending, values: list[Any], log: JobLog) -> BaseException:
    stdout, stderr = partial(log.text, "o"), partial(log.text, "e")
    verb = {"failed": "failed", "timeout": "timed out", "skipped": "was skipped"}[ending.state]
    kind = JobTimeout if ending.state == "timeout" else JobFailed
    error: BaseException = kind(f"job {ending.job} {verb}: {ending.reason}", ending.exit_code, stdout, stderr)
    if not values:
        if last := excerpt(log.tail(), ending.reason, _SHOWN_LINES):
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
