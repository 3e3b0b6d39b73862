"""The columns of the report's table: what hcrt knows of each job, its parameters, and its result's parts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from hcrt.schedule.state import JobEntry
from hcrt.views.history import History
from hcrt.views.words import REMOVED, page_text

Cell = str | float | None
Kind = Literal["job", "parameter", "result", "measure", "detail"]

_MOST_RESULTS = 100  # Results with more keys than this between them are data, and not a table's columns.
_LONGEST_LIST = 8
_PAIR = re.compile(r"(?<![^\s,;])([^\s,;=]+) *= *([^\s,;=]+)")


class Column(msgspec.Struct):
    title: str
    kind: Kind  # Results and measures are what the plot offers to show.
    cells: Sequence[Cell] | dict[int, Cell]  # By the job's place in the table.
    unit: Literal["", "seconds", "bytes"] = ""


def columns(history: History, printed: Mapping[int, str]) -> list[Column]:
    """Return the columns from left to right. `printed` has the last line of each command that is done."""
    jobs = list(history.run_state.jobs.values())
    places = {stint.job: history.places[stint.place].name for stint in history.stints}
    parameters = _spread("parameter", [job.parameters or {} for job in jobs])
    results = _spread("result", [_result(job, printed.get(job.id, "")) for job in jobs])
    results = sorted(results, key=lambda column: -len(column.cells))[:_MOST_RESULTS]
    # What one job alone returns, as a summary does, must not stand between the cases and their times.
    shared = [column for column in results if len(column.cells) > 1 or not parameters]
    return [
        Column("Job", "job", [job.id for job in jobs]),
        Column("Name", "job", [page_text(job.name) for job in jobs]),
        Column("State", "job", [REMOVED if job.removed else job.state for job in jobs]),
        *parameters,
        *shared,
        Column("Elapsed", "measure", [_rounded(history.elapsed(job)) for job in jobs], "seconds"),
        Column("Wait", "measure", [_rounded(history.first_waits.get(job.id)) for job in jobs], "seconds"),
        Column("CPU", "measure", [job.cpu_seconds for job in jobs], "seconds"),
        Column("Memory", "measure", [job.peak_memory for job in jobs], "bytes"),
        Column("Start", "detail", [history.starts.get(job.id) for job in jobs], "seconds"),
        Column("Ranks", "detail", [job.options.ranks for job in jobs]),
        Column("Subcube", "detail", [places[job.id] if job.nodes else None for job in jobs]),
        Column("Attempts", "detail", [job.attempts for job in jobs]),
        Column("Reason", "detail", [page_text(history.reason(job)) for job in jobs]),
        *results[len(shared) :],
    ]


def _rounded(seconds: float | None) -> float | None:
    return seconds and round(seconds, 6)


def _spread(kind: Kind, rows: list[dict[str, Any]]) -> list[Column]:
    cells: defaultdict[str, dict[int, Cell]] = defaultdict(dict)
    for place, row in enumerate(rows):
        for key, value in row.items():
            if value is not None and value != "":
                cells[key][place] = _cell(value)
    return [Column(page_text(key), kind, column) for key, column in cells.items()]


def _cell(value: object) -> Cell:
    # An integer past 2**53 goes as text, because JavaScript would change its last digits.
    if type(value) is float or (type(value) is int and abs(value) < 2**53):
        return value
    return page_text(value if isinstance(value, str) else msgspec.json.encode(value).decode())


def _result(job: JobEntry, line: str) -> dict[str, Any]:
    """Name the parts of what a job that is done returned, or printed last."""
    if job.state != "done":
        return {}
    if not line:
        return dict(_parts(job.result))
    if line.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return dict(_parts(msgspec.json.decode(line)))
    line = page_text(line)
    pairs = dict(_PAIR.findall(line))
    return {"result": line} | pairs if _PAIR.sub("", line).strip(" ,;") else pairs


def _parts(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Name each value inside another by its path.

    >>> dict(_parts({"loss": 0.5, "fit": {"range": [1, 2]}}))
    {'loss': 0.5, 'fit.range[0]': 1, 'fit.range[1]': 2}
    """
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _parts(part, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
        for index, part in enumerate(value):
            yield from _parts(part, f"{name or 'result'}[{index}]")
    else:
        yield name or "result", value
