"""Job files: TOML that describes a run's jobs. docs/job-files.md is the reference."""

import os
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hcrt.client.contents import Contents
from hcrt.client.entry import Entry, Planned, check_keys, within
from hcrt.client.needs import Needs
from hcrt.client.options import as_text, suggest
from hcrt.client.ordering import in_order
from hcrt.client.staging import Staging
from hcrt.client.sweep import MAX_JOBS, read_text
from hcrt.errors import Refused
from hcrt.schedule.checks import check_size, shape_of
from hcrt.schedule.records import FORMAT, Context, Created, Record, Submitted
from hcrt.wire.requests import Settings

CONTEXT = 1  # The id of the context that the jobs of a run's job file have, and no others.


class JobFile:
    """A job file, read and checked. Every refusal names the file, the job and the key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._naming_the_file():
            self.folder = Path(as_text(path.parent.resolve()))
            self.location = as_text(self.folder / path.name)
            entries = _entries(_parse(path), self.folder)
            self.jobs = in_order([job for entry in entries for job in entry.jobs()])  # Job 1 first.
            _check_streams(self.jobs)
            self._staging = Staging(self.jobs)
            needs = Needs(self._staging)
            for job in self.jobs:
                needs.find(job)
            self.contents = Contents(self.jobs, self._staging, self.folder)

    def check_fit(self, settings: Settings, jobs: list[Planned]) -> None:
        """Refuse a job that a launch with these settings could never run."""
        firsts = {shape_of(job.options): job for job in reversed(jobs)}
        with self._naming_the_file():
            for shape in sorted(
                firsts, key=lambda shape: -shape.ranks * shape.threads
            ):  # The size to ask for.
                try:
                    check_size(firsts[shape].options, settings.size, settings.topology, settings.allocator)
                except Refused as error:
                    key = "on" if shape.on else "ranks"
                    raise firsts[shape].refusal(f"{key}: {error} (-n sets the number of nodes)") from None

    def records(self, now: float) -> Iterator[Record]:
        """Yield the start of the journal of a new run."""
        yield Created(now, FORMAT, self.location)
        yield Context(now, CONTEXT, str(self.folder), (str(self.folder),))
        with self._naming_the_file():
            for id, job in enumerate(self.jobs, start=1):
                yield Submitted(
                    now, id, job.task, job.options, CONTEXT, job.parameters, self.contents.of(job)
                )

    def stage(self, jobs: Iterable[Planned], run_began: float, *, again: bool = False) -> None:
        """Make these jobs' folders and files. With `again`, keep any copy that has been changed since."""
        with self._naming_the_file():
            self._staging.write(jobs, run_began, again=again)

    def compare(self, job: Planned, run_began: float) -> Iterator[tuple[str, bool]]:
        """Yield the source of each of a job's copies that can tell, and whether it is still as that copy."""
        return self._staging.compare(job, run_began)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            raise Refused(f"{self.path}: {error}") from None


def _check_streams(jobs: list[Planned]) -> None:
    writers: dict[str, Planned] = {}
    for job in jobs:
        for key in ("stdout", "stderr") if job.options.stdout or job.options.stderr else ():
            path = within(job.cwd, getattr(job.options, key) or os.devnull)
            if path != os.devnull and writers.setdefault(path, job) is not job:
                raise job.refusal(f"{key}: another job writes {path} too: put the sweep's keys in its name")


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, "UTF-8")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise Refused(f"not valid TOML: {error}") from None


def _entries(document: dict[str, Any], folder: Path) -> list[Entry]:
    defaults, tables = document.pop("defaults", {}), document.pop("job", [])
    for key in document:
        raise Refused(
            f'unknown key "{key}" outside [defaults] and [[job]]; {suggest(key, ["defaults", "job"])}'
        )
    if not isinstance(defaults, dict):
        raise Refused("defaults must be one table, headed [defaults]")
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise Refused("it describes no job: begin each with a line [[job]], in double brackets")
    try:
        check_keys(defaults)
    except Refused as error:
        raise Refused(f"[defaults]: {error}") from None
    entries, total = [], 0
    for number, table in enumerate(tables, start=1):
        entries.append(entry := Entry(number, table, defaults, folder))
        total += entry.sweep.size
        if total > MAX_JOBS:
            raise entry.refusal(f"sweep: it brings the file to {total:,} jobs; the limit is {MAX_JOBS:,}")
    return entries
