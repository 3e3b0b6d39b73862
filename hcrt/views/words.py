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
from hcrt.schedule.sizes import size_text
from hcrt.schedule.state import JobEntry, RunState, counted
from hcrt.store.excerpt import last_output
from hcrt.store.logs import Line, last_printed
from hcrt.store.rundir import RunDirectory

END_STATES: tuple[str, ...] = get_args(EndState)
FAILED_STATES = ("failed", "timeout")
STATES = ("running", "moving", "queued", *END_STATES)
REMOVED = "removed"  # The report's state for a job that has left the job file, however it ended.
REOPENED = "by hcrt resume --failed"  # The journal gives no reason for that.

# Control codes, line separators, the marks that reorder text, and bytes that were not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_PAGE_TEXT = 2000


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


def page_text(text: str) -> str:
    return shorten(printable(text, keep="\n"), _LONGEST_PAGE_TEXT)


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


def usage(job: JobEntry) -> tuple[str, str]:
    """Write a job's CPU time and its peak memory."""
    cpu, peak = job.cpu_seconds, job.peak_memory
    return "-" if cpu is None else span(cpu), "-" if peak is None else size_text(peak).replace(" ", "")[:-2]


def label(job: JobEntry) -> str:
    return f"job {job.id} ({shorten(printable(job.name), 60)})"


def headline(reason: str) -> str:
    """Return the first line of a reason, which may go on with a traceback."""
    return reason.strip().partition("\n")[0]


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state)) or "no jobs"


def shown(line: Line, *, with_rank: bool) -> list[str]:
    """Return a line of a log as it is safe to show: several, where carriage returns drew one over another."""
    prefix = "hcrt: " if line.stream == "h" else f"[{line.rank}] " if with_rank else ""
    return [prefix + printable(part, keep="\t") for part in line.text.splitlines()]


def last_words(rundir: RunDirectory, job: JobEntry, count: int) -> list[str]:
    """Return a job's last lines as they are safe to show. Those of a failed job are the blamed rank's."""
    lines = last_output(rundir.log(job.id), job.note, count)
    # Of the lines that carriage returns drew over one another, a terminal would have kept the last.
    drawn = (line._replace(text=line.text.rstrip().splitlines()[-1]) for line in lines)
    return [shorten(shown(line, with_rank=job.options.ranks > 1)[0], 200) for line in drawn]


def printed(rundir: RunDirectory, job: JobEntry) -> str:
    """Return the last line that a command printed, which stands for its result."""
    ran = isinstance(job.task, Command) and job.attempts
    return last_printed(rundir.log(job.id)).decode(errors="backslashreplace") if ran else ""


def faulty_links(run_state: RunState) -> str:
    assert run_state.network
    name = run_state.network.name
    return ", ".join(f"{name(a)}-{name(b)}" for a, b in sorted(run_state.faults))


def news(run_state: RunState, record: Record) -> str:
    """Describe the record that was last applied to the state, or return "" if it is not worth a line."""
    match record:
        case Launched():
            machines = counted(len({site.machine for site in record.sites}), "machine")
            verb = "went on with" if record.continues else "launched"
            return f"{verb} {counted(len(record.sites), 'node')} ({record.topology}) on {machines}"
        case Stopped():
            return f"stopped: {record.reason}"
        case NodeChanged() if run_state.network:
            node = run_state.network.name(record.node)
            return f"node {node} is {record.state}: {record.reason}".removesuffix(": ")
        case Faulted():
            return f"faulty links: {shorten(faulty_links(run_state), 200) or 'none any more'}"
        case Started() | Moving() | Moved() | Stayed() | Requeued() | Ended():
            job = run_state.jobs[record.id]
            return f"{label(job)} {_job_news(job, record)}"
    return ""


def _job_news(job: JobEntry, record: Record) -> str:
    note = shorten(headline(job.note), 200)
    match record:
        case Started():
            return f"started on {subcubes(job) or 'nodes that are lost'}"
        case Moving():
            return f"is moving from {subcubes(job)} {note}"
        case Moved():
            return f"moved to {subcubes(job)}, pausing for {record.pause * 1000:.0f} ms"
        case Stayed():
            return note
        case Requeued():
            return f"is queued again: {note or REOPENED}"
        case Ended(state="done"):
            return f"done in {elapsed(job, record.time)}"
    return f"{'timed out' if job.state == 'timeout' else job.state}: {note}"
