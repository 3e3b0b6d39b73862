"""`hcrt jobs` and `hcrt nodes`."""

import heapq
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from hcrt.cli.common import Verb, dir_option, find_run, json_option, named, print_json
from hcrt.cli.tables import print_table
from hcrt.schedule.state import JobEntry, RunState
from hcrt.store.journal import load
from hcrt.views.words import STATES, elapsed, faulty_links, headline, shorten, subcubes, tally, usage

_ROWS = 50


def filter_options(verb: Verb) -> Verb:
    state = click.option(
        "--state", "states", multiple=True, type=click.Choice(STATES), help="Only these; may be repeated."
    )
    name = click.option("--name", metavar="PATTERN", help="Only jobs of this name; * and ? are wildcards.")
    return state(name(verb))


def chosen(run_state: RunState, states: Sequence[str], name: str | None) -> list[JobEntry]:
    jobs = list(run_state.jobs.values()) if name is None else named(run_state.jobs.values(), name)
    return [job for job in jobs if job.state in states] if states else jobs


@click.command()
@filter_options
@click.option("-a", "--all", "every", is_flag=True, help=f"List every job, not only {_ROWS}.")
@json_option
@dir_option
def jobs(states: Sequence[str], name: str | None, every: bool, as_json: bool, directory: Path | None) -> None:
    """List jobs, and why they wait or failed.

    A long list is cut down to the jobs that are running, have failed, are next in the queue, or ended last.
    --json always lists every job.

    \b
    Example:
      hcrt jobs --state failed --name 'heat-*'
    """
    run_state = load(find_run(directory))
    matches = chosen(run_state, states, name)
    if as_json:
        print_json([run_state.job_record(job) for job in matches])
        return
    shown = matches if every else sorted(heapq.nsmallest(_ROWS, matches, _interest), key=lambda job: job.id)
    now = time.time()
    rows = [
        (
            job.id,
            shorten(job.name, 60),
            job.state,
            shorten(subcubes(job), 40),
            job.options.ranks,
            elapsed(job, now),
            *usage(job),
            headline(run_state.reason(job)),
        )
        for job in shown
    ]
    header = ("JOB", "NAME", "STATE", "SUBCUBE", "RANKS", "ELAPSED", "CPU", "MEMORY", "NOTE")
    print_table(header, rows, right=("JOB", "RANKS", "ELAPSED", "CPU", "MEMORY"))
    if len(shown) < len(matches):
        print(f"{len(shown)} of {len(matches):,} jobs ({tally(Counter(job.state for job in matches))})")
        print("Choose with --state or --name, or list all with --all.")


def _interest(job: JobEntry) -> tuple[int, float]:
    if job.state == "queued":
        return 2, job.id
    return {"running": 0, "moving": 0, "failed": 1, "timeout": 1}.get(job.state, 3), -(job.ended or 0)


@click.command()
@json_option
@dir_option
def nodes(as_json: bool, directory: Path | None) -> None:
    """List the nodes of the run's latest launch, and what they run.

    \b
    Example:
      hcrt nodes --json
    """
    run_state = load(find_run(directory))
    records = run_state.node_records()
    if as_json:
        print_json(records)
        return
    rows = [
        (
            record["address"],
            record["machine"],
            record["pid"],
            record["state"],
            f"{record['job']} {run_state.jobs[record['job']].name}" if record["job"] else "-",
        )
        for record in records
    ]
    print_table(("NODE", "MACHINE", "PID", "STATE", "JOB"), rows, right=("PID",))
    if run_state.faults:
        print("Faulty links:", faulty_links(run_state))
    if run_state.stopped:
        print("This launch has ended.")
