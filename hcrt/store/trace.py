"""Read a job log in the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from hcrt.errors import Refused
from hcrt.schedule.simulator import LoggedJob

FIELDS = 18
MAX_JOBS = 5_000_000
MAX_LINE = 1 << 16
MAX_NUMBER = 1e15

# The fields that are read, counted from 1 as the format does.
_READ = {2: "submit time", 4: "run time", 5: "processors", 8: "requested processors", 9: "requested time"}
_MAX_PROCS = re.compile(r"\s*MaxProcs\s*:\s*([1-9]\d{0,14})\b", re.IGNORECASE)


class Trace(NamedTuple):
    jobs: list[LoggedJob]
    unknown: int  # Lines left out because the job never ran, or its size or time is not known.
    size: int | None  # The machine's, from the header's MaxProcs.


def read_trace(path: Path) -> Trace:
    """Read a log, which is gzipped if its name ends in `.gz`."""
    jobs, unknown, machine = [], 0, None
    for place, fields, comment in _rows(path):
        if not fields:
            if stated := _MAX_PROCS.match(comment):
                machine = machine or int(stated[1])
            continue
        submitted, seconds, allocated, requested, limit = (_number(place, fields, at) for at in _READ)
        size = allocated if allocated > 0 else requested
        if size != int(size):
            raise Refused(f"{place}: {size} is no whole number of processors")
        if seconds > 0 and size > 0 and submitted >= 0:
            jobs.append(LoggedJob(fields[0], submitted, seconds, int(size), limit if limit > 0 else None))
        else:
            unknown += 1
        if len(jobs) > MAX_JOBS:
            raise Refused(f"{path} has more than {MAX_JOBS:,} jobs; simulate a part of it")
    if not jobs:
        raise Refused(f"{path} has no job with a run time and a size; give a Standard Workload Format log")
    return Trace(jobs, unknown, machine)


def _rows(path: Path) -> Iterator[tuple[str, list[str], str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for number in count(1):
                if not (line := file.readline(MAX_LINE)):
                    return
                if len(line) == MAX_LINE:
                    raise Refused(
                        f"{path}, line {number}: it has over {MAX_LINE:,} characters; is this a log?"
                    )
                data, _, comment = line.partition(";")
                fields = data.split()
                if len(fields) >= FIELDS or not fields:
                    yield f"{path}, line {number}", fields, comment
                else:
                    raise Refused(
                        f"{path}, line {number}: a job has {FIELDS} fields with spaces between them, not "
                        f"{len(fields)}. Begin a comment with `;`, and name a gzipped log NAME.gz"
                    )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Refused(f"{path} is not a whole gzip file ({error}); fetch it again, or rename it") from None


def _number(place: str, fields: list[str], at: int) -> float:
    try:
        if abs(number := float(fields[at - 1])) < MAX_NUMBER:
            return number
    except ValueError:
        pass
    raise Refused(
        f"{place}: field {at} ({_READ[at]}) is {fields[at - 1][:40]!r}; write a number, or -1 if unknown"
    )
