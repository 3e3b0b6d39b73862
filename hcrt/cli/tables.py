"""Plain tables, one line a row, and the way that jobs are described in them."""

import shutil
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import get_args

from hcrt.cli.common import printable
from hcrt.schedule.ledger import Job
from hcrt.schedule.records import EndState

END_STATES: tuple[str, ...] = get_args(EndState)
STATES = ("running", "moving", "queued", *END_STATES)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print aligned columns, those named in `right` to the right. On a terminal, the last is cut to fit."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    room = max(shutil.get_terminal_size().columns - sum(width + 2 for width in widths[:-1]), 20)
    on_terminal = sys.stdout.isatty()
    for *cells, last in lines:
        padded = [
            " " * (width - _width(cell)) + cell if title in right else cell + " " * (width - _width(cell))
            for title, cell, width in zip(header, cells, widths, strict=False)
        ]
        print("  ".join([*padded, shorten(last, room) if on_terminal else last]).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def shorten(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def span(seconds: float) -> str:
    """Write a length of time in a few characters.

    >>> span(12.44), span(200), span(90061)
    ('12.4s', '3m20s', '25h01m')
    """
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{max(seconds, 0):.1f}s"


def subcubes(job: Job) -> str:
    return job.network.describe(job.nodes) if job.network and job.nodes else "-"


def elapsed(job: Job, now: float) -> str:
    return "-" if job.started is None else span((job.ended or now) - job.started)


def label(job: Job) -> str:
    return f"job {job.id} ({shorten(printable(job.name), 60)})"


def headline(reason: str) -> str:
    """The first line of a reason, which may go on with a traceback."""
    return reason.strip().partition("\n")[0]


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state)) or "no jobs"
