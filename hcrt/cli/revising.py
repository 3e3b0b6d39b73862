"""Brings a run up to date with its job file, whether or not the run is live."""

import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from hcrt.cli.common import RUNS, complain, dir_flag, short_path
from hcrt.client.connection import Connection
from hcrt.client.jobfile import JobFile
from hcrt.client.revision import NEW, Revision
from hcrt.errors import Refused
from hcrt.schedule.records import Created, Record, Stopped
from hcrt.schedule.state import RunState, counted
from hcrt.store import checkpoints
from hcrt.store.journal import Journal, JournalReader, load
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import printable, shorten
from hcrt.wire.requests import Revise, Settings, Withdraw

_REASONS_TOLD = 20
_NAMES_TOLD = 4
_TRIES = 10


class IdleRun:
    """A run that has no host, so that this process may add to its journal."""

    def __init__(self, rundir: RunDirectory) -> None:
        if rundir.is_active():
            raise rundir.in_use()
        self.rundir = rundir
        self.state = RunState()
        self._reader = JournalReader(rundir)
        records = self._reader.read()
        self._apply(records)
        died = self.state.launch and not self.state.stopped
        self._unwritten: list[Record] = [Stopped(records[-1].time, "the launch died")] if died else []
        self._apply(self._unwritten)

    def revise(self, revision: Revision) -> None:
        now = time.time()
        withdrawals, definitions = revision.withdrawals(now), revision.definitions(now)
        if definitions:
            with self._locked() as journal:
                self._append(journal, withdrawals)
                for record in withdrawals:
                    if record.cause == "changed":
                        checkpoints.discard(self.rundir.checkpoints(record.id))
                revision.prepare()
                self._append(journal, definitions)

    def mend(self, unfinished: set[int], reopened: set[int]) -> None:
        """Prepare to run these jobs as they are recorded, and say if the job file has them otherwise."""
        if self.state.job_file is None:
            return
        try:
            job_file = JobFile(Path(self.state.job_file))
            revision = Revision(job_file, self.state)
        except Refused as error:
            complain(f"the jobs run as they are recorded, with the files that they have: {error}")
            return
        now = time.time()
        if records := revision.mend(now, unfinished, copies=False) + revision.mend(
            now, reopened, copies=True
        ):
            with self._locked() as journal:
                self._append(journal, records)
            revision = Revision(job_file, self.state)
        if revision.is_edit:
            path = _shown(job_file.path)
            changes = "".join(f"\n  {line}" for line in describe(revision)[: _NAMES_TOLD + 1])
            complain(
                f"{path} has changed, or a file that it names, but `resume` runs the jobs as they are "
                f"recorded.{changes}\nTo follow the file: hcrt run {path} {dir_flag(self.rundir)}"
            )

    @contextmanager
    def _locked(self) -> Iterator[Journal]:
        with closing(Journal(self.rundir)) as journal:
            if self._reader.read():
                raise self.rundir.in_use()
            yield journal
            self._reader.skip()

    def _append(self, journal: Journal, records: Sequence[Record]) -> None:
        journal.append([*self._unwritten, *records])
        journal.sync()
        self._unwritten = []
        self._apply(records)

    def _apply(self, records: Sequence[Record]) -> None:
        for record in records:
            self.state.apply(record)


def revise_live(rundir: RunDirectory, job_file: JobFile) -> None:
    """Have a run's host follow the job file. Jobs that the edit does not concern run on."""
    with closing(Connection(rundir)) as host:
        host.ask(Withdraw([]))  # From here on the launch does not end for want of jobs.
        for tries in range(_TRIES):
            run_state, now = load(rundir), time.time()
            revision = Revision(job_file, run_state, short_path(rundir))
            if not (definitions := revision.definitions(now)):
                raise rundir.in_use()
            if not tries:
                launch = run_state.launch
                assert launch
                settings = Settings("", len(launch.sites), launch.topology, launch.allocator)
                job_file.check_fit(settings, revision.to_run)
                tell(revision)
            host.ask(Withdraw(revision.withdrawals(now)))
            revision.prepare()
            if host.ask(Revise(definitions)):
                return
    raise Refused(f"jobs are being submitted to {short_path(rundir)} too fast to revise it: try again")


def tell(revision: Revision) -> None:
    """Print what a revision will run, and why."""
    lines = describe(revision)
    if len(lines) > _REASONS_TOLD:
        lines[_REASONS_TOLD:] = [f"and {len(lines) - _REASONS_TOLD:,} more reasons; --dry-run lists them all"]
    for line in lines:
        print(printable(line), flush=True)


def describe(revision: Revision) -> list[str]:
    """Return a line for each reason to run jobs, with some of their names."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for id, job in revision.jobs.items():
        if reason := revision.reasons.get(id):
            names[reason].append(job.options.name)
    lines = [
        f"{'New' if reason == NEW else 'To run'}: {_some(jobs)}{'' if reason == NEW else f': {reason}'}"
        for reason, jobs in names.items()
    ]
    if revision.removed:
        lines.insert(0, f"Removed, with their records kept: {_some([job.name for job in revision.removed])}")
    return lines


def mention_earlier_run(job_file: JobFile, directory: Path | None) -> None:
    """Say how to go on with an earlier run of this file, if a new one will redo its cases' folders."""
    folders = (
        job.options.cwd for job in job_file.jobs if job.options.cwd not in (None, str(job_file.folder))
    )
    if not any(folder and Path(folder).is_dir() for folder in folders):
        return
    places = {Path(), job_file.folder, RUNS, job_file.folder / RUNS, (directory or RUNS).parent}
    journals = [journal for place in places for journal in place.glob("*/journal.jsonl")]
    if earlier := [journal for journal in journals if _job_file_of(journal) == job_file.location]:
        rundir = RunDirectory(max(earlier, key=lambda journal: journal.stat().st_mtime).parent)
        complain(
            f"this new run redoes the case folders of the run in {short_path(rundir)}. To run only what is "
            f"new or has changed since that one: hcrt run {_shown(job_file.path)} {dir_flag(rundir)}"
        )


def _job_file_of(journal: Path) -> str | None:
    with suppress(OSError, ValueError), journal.open("rb") as file:
        return msgspec.json.decode(file.readline(1 << 16), type=Created).job_file
    return None


def _shown(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def _some(names: list[str]) -> str:
    shown = ", ".join(shorten(name, 40) for name in names[:_NAMES_TOLD])
    return shown if len(names) <= _NAMES_TOLD else f"{counted(len(names), 'job')} ({shown}, ...)"
