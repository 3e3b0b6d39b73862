"""What a cube's run directory holds of its jobs, those of earlier launches and other clients too."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from hcrt.client.client import Client
from hcrt.client.endings import conclude
from hcrt.client.job import Job
from hcrt.errors import CubeLost, JobFailed, Refused
from hcrt.schedule.records import Call, Command, Ended
from hcrt.schedule.state import JobEntry, RunState
from hcrt.store.files import make_folder
from hcrt.store.journal import JournalReader
from hcrt.store.results import has_result, read_result
from hcrt.wire.requests import Ending, Wait


class JobIndex:
    def __init__(self, client: Client, temporary: bool) -> None:
        self.temporary = temporary  # The run directory goes with the launch.
        self._client = client
        self._rundir = client.rundir
        self._journal, self._run_state = JournalReader(client.rundir), RunState()
        self._by_key: dict[str, JobEntry] = {}  # The latest call that is done.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def current(self) -> Iterator[RunState]:
        """Hold the run's state still, with every job that this client has submitted."""
        with contextlib.suppress(CubeLost):
            self._client.catch_up()
        with self._lock:
            self._read()
            yield self._run_state

    def cached(self, key: str, cwd: str, executor: object) -> Job[Any] | None:
        """Return a future that holds the result of the call with this key, if that still holds."""
        with self._lock:
            if (entry := self._usable(key, cwd)) is None:
                self._read()
                entry = self._usable(key, cwd)
        if entry is None:
            return None
        job = self._future(entry, executor)
        self._resolve(job, entry)
        return job if job.succeeded() else None

    def name_of(self, job: Job[Any]) -> str:
        """Return the name that the job of a future from `cached` was given."""
        return self._run_state.jobs[job.number].options.name

    def distrust(self, job: int) -> None:
        """See that no cache gives out this job's result again."""
        make_folder((mark := self._rundir.result(job).with_suffix(".stale")).parent)
        mark.touch()

    def job(self, which: str | int, executor: object) -> Job[Any]:
        """Return a future for a job by its id, or for the latest job of a name."""
        with self.current() as run_state:
            if isinstance(which, str):
                named = [job for job in run_state.jobs.values() if job.name == which]
                entry = max(named, key=lambda job: (not job.removed, job.id), default=None)
            else:
                entry = run_state.jobs.get(which)
        if entry is None:
            raise Refused(f"no job has the id or name {which!r}: `cube.jobs()` lists them")
        if own := next((job for job in self._client.unfinished() if job.number == entry.id), None):
            return own
        job = self._future(entry, executor)
        job.kept_in = str(self._rundir.path)
        if entry.ended is None:
            self._await(job, entry)
        else:
            self._resolve(job, entry)
        return job

    def _await(self, job: Job[Any], entry: JobEntry) -> None:
        def resolve(answer: Future[Any]) -> None:
            try:
                answer.result()
                with self._lock:
                    self._read()
                    if entry.ended is None:  # An edit of its job file has queued it again already.
                        return self._await(job, entry)
                self._resolve(job, entry)
            except (CubeLost, Refused) as error:
                job.set_exception(error)

        # It is called in the thread that reads from the host, as for the client's own jobs.
        self._client.ask_later(Wait([entry.id])).add_done_callback(resolve)

    def _future(self, entry: JobEntry, executor: object) -> Job[Any]:
        job: Job[Any] = Job(self._client, executor)
        job.number, job.ranks, job.has_started = entry.id, entry.options.ranks, entry.started is not None
        job.argv = entry.task.argv if isinstance(entry.task, Command) else ()
        job.is_cached = isinstance(entry.task, Call) and bool(entry.task.key)
        return job

    def _resolve(self, job: Job[Any], entry: JobEntry) -> None:
        if entry.state != "done" or job.argv:
            state: Any = entry.state
            conclude(job, Ending(entry.id, state, [], entry.note, entry.exit_code), (), self._client.logs)
        elif not has_result(entry):
            cure = "give the cube a `dir`, and the call a `name` or `cache=True`"
            job.set_exception(JobFailed(f"job {entry.id} is done, but its result was not kept: {cure}"))
        else:
            ranks = range(job.ranks if isinstance(entry.task, Call) else 1)
            try:
                values = [read_result(self._rundir, entry, rank) for rank in ranks]
            except Exception as error:
                job.set_exception(JobFailed(f"the result of job {entry.id} cannot be read: {error!r}"))
            else:
                job.succeed(values, values[0])

    def _usable(self, key: str, cwd: str) -> JobEntry | None:
        entry = self._by_key.get(key)
        if entry is None or self._rundir.result(entry.id).with_suffix(".stale").exists():
            return None
        return (
            entry if all(os.path.exists(os.path.join(cwd, each)) for each in entry.options.outputs) else None
        )

    def _read(self) -> None:
        if not self._rundir.exists():
            raise CubeLost("the cube has ended, and its records with it: give it a `dir` to keep them")
        for record in self._journal.read():
            self._run_state.apply(record)
            if isinstance(record, Ended) and record.state == "done":
                entry = self._run_state.jobs[record.id]
                if isinstance(entry.task, Call) and entry.task.key:
                    self._by_key[entry.task.key] = entry
