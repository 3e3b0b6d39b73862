"""Job files: TOML that describes a run's jobs. docs/job-files.md is the reference."""

import hashlib
import tomllib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from hcrt.client.entry import Entry, check_keys
from hcrt.client.needs import Needs
from hcrt.client.options import as_text, suggest
from hcrt.client.ordering import in_order
from hcrt.client.staging import Staging
from hcrt.client.sweep import MAX_JOBS, read_text
from hcrt.errors import Refused
from hcrt.schedule.checks import check_size, shape_of
from hcrt.schedule.records import FORMAT, Context, Created, Record, Submitted
from hcrt.wire.requests import Settings

_CONTEXT = 1


class JobFile:
    """A job file, read and checked. Every refusal names the file, the job and the key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._naming_the_file():
            self.folder = Path(as_text(path.parent.resolve()))
            entries = _entries(_parse(path), self.folder)
            self.jobs = in_order([job for entry in entries for job in entry.jobs()])  # Job 1 first.
            # Taken before paths are looked up, since what the jobs write may change what is found.
            self.digest = self._digest()
            self._staging = Staging(self.jobs)
            needs = Needs(self._staging)
            for job in self.jobs:
                needs.find(job)

    def check_fit(self, settings: Settings) -> None:
        """Refuse a job that a launch with these settings could never run."""
        firsts = {shape_of(job.options): job for job in reversed(self.jobs)}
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
        """The start of the journal of a new run."""
        yield Created(now, FORMAT, as_text(self.folder / self.path.name), self.digest)
        yield Context(now, _CONTEXT, str(self.folder), (str(self.folder),))
        for number, job in enumerate(self.jobs, start=1):
            yield Submitted(now, number, job.task, job.options, _CONTEXT, job.parameters)

    def stage(self, run_began: float) -> None:
        """Make every job's folder and files, for a new run."""
        with self._naming_the_file():
            self._staging.write(self.jobs, run_began)

    def refresh(self, run_began: float, ids: Container[int]) -> None:
        """Renew the files of these jobs from their sources, except those changed since they were staged."""
        with self._naming_the_file():
            jobs = (job for number, job in enumerate(self.jobs, start=1) if number in ids)
            self._staging.write(jobs, run_began, again=True)

    def _digest(self) -> str:
        digest = hashlib.sha256(bytes(self.folder))
        encode = msgspec.json.Encoder(order="sorted").encode
        for job in self.jobs:
            digest.update(encode((job.task, job.options, job.parameters, job.inputs, job.templates)))
        return digest.hexdigest()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            raise Refused(f"{self.path}: {error}") from None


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
