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
from hcrt.views.columns import columns
from hcrt.views.history import History
from hcrt.views.words import FAILED_STATES, REMOVED, STATES, last_words, page_text, printable, printed

_SCRIPTS = ("common.js", "columns.js", "details.js", "timeline.js", "summary.js", "plot.js", "table.js")
_LAST_LINES = 12
_OUTPUT_ROOM = 20_000_000  # Characters of all jobs' output together, which a browser still opens quickly.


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
    """Return all that the page shows. It leaves out the jobs' environments, which may hold secrets."""
    live = rundir.is_live()
    history = History(JournalReader(rundir).read(), time.time() if live else None)
    run_state, network = history.run_state, history.network
    launch, counts = run_state.launch, run_state.counts
    counts[REMOVED] = run_state.removed
    jobs = list(run_state.jobs.values())
    with_logs = [job for job in jobs if job.attempts and rundir.log(job.id).exists()]
    last_lines = {job.id: printed(rundir, job) for job in with_logs if job.state == "done"}
    output = _output(rundir, with_logs)
    return {
        "title": printable(rundir.path.name),
        "live": live,
        "launch": launch
        and {
            "began": history.began,
            "machines": len({site.machine for site in launch.sites}),
            "nodes": len(launch.sites),
            "settings": printable(f"{launch.topology}, allocator {launch.allocator}, queue {launch.queue}"),
        },
        "launches": history.launches,
        "counts": {state: counts[state] for state in (*STATES, REMOVED) if counts[state]},
        "duration": history.now,
        "capacity": history.capacity,
        "nodes": [network.name(node) for node in network.nodes] if network else [],
        "columns": columns(history, last_lines),
        "work": [page_text(_work(job)) for job in jobs],
        "results": {
            job.id: page_text(text) for job in jobs if (text := last_lines.get(job.id) or _json(job))
        },
        "output": output,
        "lastLines": _LAST_LINES,
        "omitted": [job.id for job in with_logs if job.id not in output],
        "places": history.places,
        "stints": history.stints,
        "overlaps": history.overlaps,
        "waits": history.waits,
        "outages": history.outages,
        "marks": [(mark.time, mark.kind, printable(mark.text), mark.rows) for mark in history.marks],
        "links": [
            (*ends, history.traffic[ends], ends in history.faulty)
            for ends in {*history.traffic, *history.faulty}
        ],
    }


def _json(job: JobEntry) -> str:
    return "" if job.result is None or job.state != "done" else msgspec.json.encode(job.result).decode()


def _work(job: JobEntry) -> str:
    if isinstance(job.task, Command):
        return shlex.join(job.task.argv)
    return job.task.target if isinstance(job.task, Function) else job.task.label


def _output(rundir: RunDirectory, jobs: list[JobEntry]) -> dict[int, str]:
    """Return the last lines of as many jobs as there is room for, the failed ones first."""
    output, room = {}, _OUTPUT_ROOM
    for job in sorted(jobs, key=lambda job: job.state not in FAILED_STATES):
        if room <= 0:
            break
        output[job.id] = "\n".join(last_words(rundir, job, _LAST_LINES))
        room -= len(output[job.id])
    return output
