"""What the verbs share: finding the run and its jobs, and printing."""

import re
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from hcrt.errors import Refused
from hcrt.schedule.state import JobEntry, RunState
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import UNPRINTABLE
from hcrt.views.words import printable as printable

RUNS = Path("hcrt-runs")

Verb = TypeVar("Verb", bound=Callable[..., Any])

dir_option = click.option(
    "--dir",
    "directory",
    envvar="HCRT_DIR",
    show_envvar=True,
    metavar="D",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help=f"The run directory. Without it, runs are kept under {RUNS}/.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def complain(message: str) -> None:
    print("hcrt:", printable(message, keep="\n"), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    # JSON escapes the ASCII control codes itself, but not those above them.
    text = msgspec.json.encode(document).decode()
    click.echo(text if text.isascii() else UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def find_run(directory: Path | None, *, live: bool | None = None) -> RunDirectory:
    """Return the run that --dir names, or else the one under hcrt-runs/ that was written to last.

    A verb that needs a live run, or one that is not, says so with `live`, and such a run is then preferred.
    """
    if directory is not None:
        return RunDirectory(directory)
    journals = sorted(RUNS.glob("*/journal.jsonl"), key=lambda path: (path.stat().st_mtime_ns, path))
    runs = [RunDirectory(journal.parent) for journal in journals]
    if not runs:
        raise Refused(
            f"no run under {RUNS}/: name one with --dir, or begin one with `hcrt run` or `hcrt start`"
        )
    alive = [run for run in runs if run.is_active()]
    if len(alive) > 1 and live is not False:
        raise Refused("several runs are live; choose one:" + "".join(f"\n  {dir_flag(run)}" for run in alive))
    return ([run for run in runs if (run in alive) == live] or runs)[-1]


def short_path(rundir: RunDirectory) -> str:
    here = Path.cwd()
    return str(rundir.path.relative_to(here) if rundir.path.is_relative_to(here) else rundir.path)


def dir_flag(rundir: RunDirectory) -> str:
    """The option that names this run, as it can be pasted into a shell."""
    return f"--dir {shlex.quote(short_path(rundir))}"


def find_jobs(run_state: RunState, words: Iterable[str]) -> list[JobEntry]:
    """Return the jobs that these words stand for: each is an id, or else a name, or else a name's pattern."""
    found: dict[int, JobEntry] = {}
    for word in words:
        job = run_state.jobs.get(int(word)) if is_id(word) else None
        jobs = [job] if job else named(run_state.jobs.values(), word)
        if not jobs:
            raise Refused(f'no job has the id or name "{word}": `hcrt jobs` lists them')
        found.update((job.id, job) for job in jobs)
    return list(found.values())


def find_job(run_state: RunState, word: str) -> JobEntry:
    jobs = find_jobs(run_state, [word])
    if len(jobs) > 1:
        ids = ", ".join(str(job.id) for job in jobs[-8:])
        raise Refused(f'"{word}" names {len(jobs)} jobs: give the id of one (the latest are {ids})')
    return jobs[0]


def is_id(word: str) -> bool:
    return re.fullmatch("[1-9][0-9]{0,17}", word) is not None


def named(jobs: Iterable[JobEntry], pattern: str) -> list[JobEntry]:
    """Return the jobs of exactly this name or, if there are none, those whose names fit the shell pattern."""
    from fnmatch import fnmatchcase

    jobs = list(jobs)
    found = [job for job in jobs if job.name == pattern] or [
        job for job in jobs if fnmatchcase(job.name, pattern)
    ]
    return [job for job in found if not job.removed] or found
