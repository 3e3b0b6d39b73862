"""The few lines of a job's log that best explain how it ended."""

import mmap
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hcrt.store.logs import NEW_ATTEMPT, Line, parse

_CHUNK = 1 << 16
_RECENT = 1000  # How many lines back an error message is looked for.
# A reason begins with the rank that failed, or after a time limit names those that had not returned.
_BLAME = re.compile(r"(?:rank|it reached .* returned, and ranks?) (\d+)\b")
# A crashed Python ends its stack with frames of hcrt's own, and MPI's word of an abort repeats the reason.
_NOISE = re.compile(
    rb'Extension modules: |  File "(<frozen runpy>|.*/hcrt/(worker|node)/\w+\.py)", line \d+ in '
    rb"|Abort\(\d+\) on node \d+ .* application called MPI_Abort|goes on from a checkpoint, at byte "
)


def last_output(log: Path, reason: str, count: int) -> list[Line]:
    """Return the `excerpt` of a log in a file."""
    if not log.exists() or not log.stat().st_size:
        return []
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return excerpt(data, reason, count)


def excerpt(data: bytes | mmap.mmap, reason: str, count: int) -> list[Line]:
    """Return up to `count` last lines of a job's last attempt, from the rank that `reason` blames.

    If it blames none, or that rank printed nothing, the lines are those of all ranks. Half of the room is
    kept for stderr, because a buffered stdout is often flushed after the error message.
    """
    blamed = _BLAME.match(reason)
    lines = list(islice(_backwards(data, blamed[1].encode()), _RECENT)) if blamed else []
    if all(line.stream == "h" for line in lines):
        lines = list(islice(_backwards(data, rb"-?\d+"), _RECENT))
    errors = [at for at, line in enumerate(lines) if line.stream == "e"][: count // 2]
    chosen = list(dict.fromkeys([*errors, *range(len(lines))]))[:count]
    return [lines[at] for at in sorted(chosen, reverse=True)]


def _backwards(data: bytes | mmap.mmap, ranks: bytes) -> Iterator[Line]:
    """Yield the last attempt's lines from the ranks that match a pattern, the newest first."""
    wanted = re.compile(rb"^(?:%b|%b[a-zA-Z] ).*\n" % (NEW_ATTEMPT, ranks), re.MULTILINE)
    end = len(data)
    while end:
        start = data.rfind(b"\n", 0, max(end - _CHUNK, 0)) + 1
        for text in reversed(wanted.findall(data, start, end)):
            if text.startswith(NEW_ATTEMPT):
                return
            yield from (line for line in parse(text) if line.text.strip() and not _NOISE.match(line.text))
        end = start
