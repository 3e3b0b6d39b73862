"""The words for jobs, times and events, which tables, screens and pages share."""

import re
from collections.abc import Mapping
from typing import get_args

from hcrt.schedule.records import (
    Command,
    Ended,
    EndState,
    Faulted,
    Launched,
    Moved,
    Moving,
    NodeChanged,
    Record,
    Requeued,
    Started,
    Stayed,
    Stopped,
)
from hcrt.schedule.state import JobEntry, RunState, counted
from hcrt.store.logs import Line, last_printed, tail
from hcrt.store.rundir import RunDirectory

END_STATES: tuple[str, ...] = get_args(EndState)
FAILED_STATES = ("failed", "timeout")
STATES = ("running", "moving", "queued", *END_STATES)

# Control codes, line separators, the marks that reorder text, and bytes that were not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A crashed Python prints its stack with the user's frames first, and ends it with lines like these.
_CRASH_NOISE = re.compile(
    rb'Extension modules: |  File "(<frozen runpy>|.*/hcrt/(worker|node)/\w+\.py)", line \d+ in '
)


def printable(text: str | bytes, keep: str = "") -> str:
    r"""Spell out whatever a terminal would obey instead of show, except the characters in `keep`.

    >>> print(printable(b"\x1b[2J caf\xc3\xa9 \xff"))
    \x1b[2J café \xff
    """
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    if text.isprintable():
        return text
    return UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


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
    return f"{minutes}m{rest:02}s" if minutes > 0 else f"{max(seconds, 0):.1f}s"


def subcubes(job: JobEntry) -> str:
    return job.network.describe(job.nodes) if job.network and job.nodes else "-"


def elapsed(job: JobEntry, now: float) -> str:
    return "-" if job.started is None else span((job.ended or now) - job.started)


def label(job: JobEntry) -> str:
    return f"job {job.id} ({shorten(printable(job.name), 60)})"


def headline(reason: str) -> str:
    """The first line of a reason, which may go on with a traceback."""
    return reason.strip().partition("\n")[0]


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state)) or "no jobs"


def shown(line: Line, *, with_rank: bool) -> list[str]:
    """Return a line of a log as it is safe to show: several, where carriage returns drew one over another."""
    prefix = "hcrt: " if line.stream == "h" else f"[{line.rank}] " if with_rank else ""
    return [prefix + printable(part, keep="\t") for part in line.text.splitlines()]


def last_words(rundir: RunDirectory, job: JobEntry, count: int) -> list[str]:
    lines = [line for line in tail(rundir.log(job.id)) if not _CRASH_NOISE.match(line.text)][-count:]
    texts = [text for line in lines for text in shown(line, with_rank=job.options.ranks > 1)]
    return [shorten(text, 200) for text in texts[-count:]]


def printed(rundir: RunDirectory, job: JobEntry) -> str:
    """What stands for a command's result: the last line that it printed."""
    ran = isinstance(job.task, Command) and job.attempts
    return last_printed(rundir.log(job.id)).decode(errors="backslashreplace") if ran else ""


def faulty_links(run_state: RunState) -> str:
    assert run_state.network
    name = run_state.network.name
    return ", ".join(f"{name(a)}-{name(b)}" for a, b in sorted(run_state.faults))


def news(run_state: RunState, record: Record) -> str:
    """Tell the record that the state has just taken in, or return "" if it is not worth telling."""
    match record:
        case Launched():
            machines = counted(len({site.machine for site in record.sites}), "machine")
            return f"launched {counted(len(record.sites), 'node')} ({record.topology}) on {machines}"
        case Stopped():
            return f"stopped: {record.reason}"
        case NodeChanged() if run_state.network:
            node = run_state.network.name(record.node)
            return f"node {node} is {record.state}: {record.reason}".removesuffix(": ")
        case Faulted():
            return f"faulty links: {shorten(faulty_links(run_state), 200) or 'none any more'}"
        case Started() | Moving() | Moved() | Stayed() | Requeued() | Ended():
            job = run_state.jobs[record.id]
            return f"{label(job)} {_deed(job, record)}"
    return ""


def _deed(job: JobEntry, record: Record) -> str:
    note = shorten(headline(job.note), 200)
    match record:
        case Started():
            return f"started on {subcubes(job)}"
        case Moving():
            return f"is moving from {subcubes(job)} {note}"
        case Moved():
            return f"moved to {subcubes(job)}, pausing for {record.pause * 1000:.0f} ms"
        case Stayed():
            return note
        case Requeued():
            return f"is queued again: {note}"
        case Ended(state="done"):
            return f"done in {elapsed(job, record.time)}"
    return f"{'timed out' if job.state == 'timeout' else job.state}: {note}"
