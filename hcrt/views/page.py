"""The report: one HTML file that holds a run's history as JSON, and the scripts of assets/ that draw it.

Users' text reaches the page only inside that JSON, and the scripts set it only as text. Should that fail,
the page's security policy lets no other script run and nothing be fetched.
"""

import shlex
import time
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

from hcrt.schedule.records import Command, Function
from hcrt.schedule.state import JobEntry
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.views.history import History
from hcrt.views.words import FAILED_STATES, STATES, last_words, printable, printed, shorten

_SCRIPTS = ("common.js", "timeline.js", "summary.js", "table.js")
_LOGS = 1000  # Jobs whose last output the page holds.
_LAST_LINES = 12
_LONGEST_TEXT = 2000


def page(rundir: RunDirectory) -> str:
    assets = files("hcrt.views") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    return Template((assets / "report.html").read_text("utf-8")).substitute(
        style=(assets / "report.css").read_text("utf-8"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        data=msgspec.json.encode(describe(rundir)).decode().replace("<", "\\u003c"),
    )


def describe(rundir: RunDirectory) -> dict[str, Any]:
    """All that the page shows. It leaves out the jobs' environments, which may hold secrets."""
    live = rundir.is_live()
    history = History(JournalReader(rundir).read(), time.time() if live else None)
    run_state, network = history.run_state, history.network
    launch, counts = run_state.launch, run_state.counts
    return {
        "title": printable(rundir.path.name),
        "live": live,
        "launch": launch
        and {
            "began": history.launches[0].time,
            "count": len(history.launches),
            "machines": len({site.machine for site in launch.sites}),
            "nodes": len(launch.sites),
            "settings": printable(f"{launch.topology}, allocator {launch.allocator}, queue {launch.queue}"),
        },
        "counts": {state: counts[state] for state in STATES if counts[state]},
        "duration": history.now,
        "capacity": history.capacity,
        "nodes": [network.name(node) for node in network.nodes] if network else [],
        "jobs": [_job(rundir, history, job) for job in run_state.jobs.values()],
        "output": _output(rundir, list(run_state.jobs.values())),
        "places": history.places,
        "stints": history.stints,
        "waits": history.waits,
        "outages": history.outages,
        "marks": [(mark.time, mark.kind, printable(mark.text), mark.rows) for mark in history.marks],
        "links": [
            (*ends, history.traffic[ends], ends in history.faulty)
            for ends in {*history.traffic, *history.faulty}
        ],
    }


def _job(rundir: RunDirectory, history: History, job: JobEntry) -> tuple[object, ...]:
    """A job's row, in the order in which common.js names its cells."""
    wait = history.first_waits.get(job.id)
    return (
        job.id,
        _text(job.name),
        job.state,
        job.options.ranks,
        wait and round(wait, 6),
        job.attempts,
        _text(history.run_state.reason(job)),
        _text(_work(job)),
        _text(" ".join(f"{key}={value}" for key, value in (job.parameters or {}).items())),
        _text(printed(rundir, job) if job.result is None else msgspec.json.encode(job.result).decode()),
    )


def _work(job: JobEntry) -> str:
    if isinstance(job.task, Command):
        return shlex.join(job.task.argv)
    return job.task.target if isinstance(job.task, Function) else job.task.label


def _text(text: str) -> str:
    return shorten(printable(text, keep="\n"), _LONGEST_TEXT)


def _output(rundir: RunDirectory, jobs: list[JobEntry]) -> dict[int, str]:
    """The last lines that jobs printed. In a large run, those that failed come first."""
    started = sorted((job for job in jobs if job.attempts), key=lambda job: job.state not in FAILED_STATES)
    return {job.id: "\n".join(last_words(rundir, job, _LAST_LINES)) for job in started[:_LOGS]}
