"""`hcrt export`."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import click
import msgspec

from hcrt.cli.common import dir_option, find_run, json_option, print_json
from hcrt.cli.listings import chosen, filter_options
from hcrt.schedule.state import JobEntry, RunState
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import printable, printed

_TIMES = ("submitted", "started", "ended")
_COLUMNS = ("id", "name", "state", "reason", "ranks", "nodes", "exit_code", "attempts", "migrations", *_TIMES)
_RESULT_COLUMNS = 100  # Results with more keys than this between them are data, and not a table's columns.
_FORMULA = re.compile(r"\s*(?:[=@]|[-+](?!(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\Z))|\t")


@click.command()
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="FILE.csv or FILE.json."
)
@filter_options
@click.option("--removed", is_flag=True, help="Also the jobs that have been removed from the job file.")
@json_option
@dir_option
def export(
    output: Path | None,
    states: Sequence[str],
    name: str | None,
    removed: bool,
    as_json: bool,
    directory: Path | None,
) -> None:
    """Write one row for each job: its parameters, state, times and result.

    The result of a function or a named call is its value on rank 0. For a command, `output` is the last line
    that rank 0 printed.

    \b
    Example:
      hcrt export --state done -o results.csv
    """
    rundir = find_run(directory)
    run_state = load(rundir)
    jobs = [job for job in chosen(run_state, states, name) if removed or not job.removed]
    records = [_record(rundir, run_state, job) for job in jobs]
    with output.open("w", encoding="utf-8") if output else nullcontext(sys.stdout) as file:
        if as_json or (output and output.suffix.lower() == ".json"):
            with redirect_stdout(file):
                print_json(records)
        else:
            csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in _rows(records))


def _record(rundir: RunDirectory, run_state: RunState, job: JobEntry) -> dict[str, Any]:
    seconds = round(job.ended - job.started, 6) if job.started is not None and job.ended else None
    output = printed(rundir, job) or None
    extra = {"seconds": seconds, "parameters": job.parameters or {}, "result": job.result, "output": output}
    return run_state.job_record(job) | extra


def _rows(records: list[dict[str, Any]]) -> Iterator[list[Any]]:
    own = [*_COLUMNS, "seconds", "cpu_seconds", "peak_memory", "result", "output"]
    keys = list({key: None for record in records for key in record["parameters"]})
    parts = list({key: None for record in records for key in _parts(record)})
    parts = parts if len(parts) <= _RESULT_COLUMNS else []
    titles = [f"sweep.{key}" if key in own or key.startswith(("sweep.", "result.")) else key for key in keys]
    yield [*own[:2], *titles, *own[2:], *(f"result.{key}" for key in parts)]
    for record in records:
        record["nodes"] = " ".join(record["nodes"])
        record.update({key: _moment(record[key]) for key in _TIMES if record[key]})
        cells = [record[key] for key in own]
        yield [*cells[:2], *map(record["parameters"].get, keys), *cells[2:], *map(_parts(record).get, parts)]


def _parts(record: dict[str, Any]) -> dict[str, Any]:
    return record["result"] if isinstance(record["result"], dict) else {}


@lru_cache(maxsize=16)  # Most jobs are submitted at one moment.
def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


def _cell(value: object) -> object:
    if value is None or type(value) in (int, float):
        return value
    text = printable(value if isinstance(value, str) else msgspec.json.encode(value), keep="\n\t")
    return "'" + text if _FORMULA.match(text) else text  # The quote keeps a spreadsheet from running it.
