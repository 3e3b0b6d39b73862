"""Compares a job file with a run, and works out what must run and what the journal must be told.

A revision has three steps. The jobs that must run again are withdrawn, their folders are made ready, and then
the new descriptions are recorded. It can be cut short anywhere: a withdrawn job stays outdated until it has
its new description, so the next revision takes it up.
"""

import os
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from math import inf
from pathlib import Path

from msgspec.structs import replace

from hcrt.client.contents import ABSENT
from hcrt.client.entry import Planned, within
from hcrt.client.jobfile import CONTEXT, JobFile
from hcrt.client.matching import match, spelled, work_of
from hcrt.client.options import to_ranges
from hcrt.errors import Refused
from hcrt.schedule.dependencies import dependents
from hcrt.schedule.records import (
    Ended,
    JobRanges,
    Options,
    Record,
    Redefined,
    Removed,
    Requeued,
    Revised,
    Submitted,
)
from hcrt.schedule.state import JobEntry, RunState, job_ids, prerequisites

NEW = "it is new"
_FAILED = ("failed", "timeout")
_LIMITS = [key for key in Options.__struct_fields__ if key not in ("name", "priority")]
_REMOVED = "it was removed from the job file"


class Revision:
    def __init__(self, job_file: JobFile, run_state: RunState, where: str = "it") -> None:
        if run_state.created is None or run_state.job_file is None:
            raise Refused(f"{where} holds a run that has no job file: name a new --dir")
        if Path(run_state.job_file).parent != job_file.folder:
            raise Refused(
                f"{where} holds a run of other jobs, those of {run_state.job_file}: "
                "name a new --dir, or finish that run with `hcrt resume`"
            )
        self._job_file = job_file
        self._run_state = run_state
        self._began = run_state.created.time
        recorded = [job for job in run_state.jobs.values() if job.context == CONTEXT]
        pairs = match(job_file.jobs, recorded)
        fresh = iter(range(len(run_state.jobs) + 1, len(run_state.jobs) + 1 + len(job_file.jobs)))
        # By their ids in the run, and in the file's order, in which a job comes after those it waits for.
        self.jobs = {pairs[job].id if job in pairs else next(fresh): job for job in job_file.jobs}
        self.options = self._renumbered()
        self._files = {id: job_file.contents.of(job) for id, job in self.jobs.items()}
        self.removed = [job for job in recorded if job.id not in self.jobs and not job.removed]
        self.reasons: dict[int, str] = {}  # Why each job must run, apart from those that were to anyway.
        self._retried: set[int] = set()  # Those of them that only get another try, from their checkpoints.
        for id, job in self.jobs.items():
            old = run_state.jobs.get(id)
            if reason := self._change(job, old) if old else NEW:
                self.reasons[id] = reason
        if self.reasons:
            self._spread(list(self.reasons))
        self._retry()

    @property
    def to_run(self) -> list[Planned]:
        return [job for id, job in self.jobs.items() if id in self.reasons]

    @property
    def is_edit(self) -> bool:
        """Whether the job file and the run differ at all."""
        if self.reasons or self.removed:
            return True
        olds = self._run_state.jobs
        return any(olds[id].removed or olds[id].options != options for id, options in self.options.items())

    def left_over(self, id: int) -> str:
        """Return why a job that has not changed will run, or ""."""
        return "it is unfinished" if self._run_state.jobs[id].ended is None else ""

    def withdrawals(self, now: float) -> list[Requeued]:
        """Return the records of the first step, with each job ahead of those that it waits for."""
        again = [
            Requeued(now, id, self.reasons[id], "reopened" if id in self._retried else "changed")
            for id in reversed(self.jobs)
            if id in self.reasons and id in self._run_state.jobs
        ]
        return again + [Requeued(now, job.id, _REMOVED, "changed") for job in self.removed if not job.ended]

    def prepare(self) -> None:
        """Give the jobs that must run their folders and files, without the outputs of their last time."""
        void = [self.jobs[id] for id in self.reasons if id not in self._retried]
        self._job_file.stage(void, self._began)
        self._job_file.stage([self.jobs[id] for id in self._retried], self._began, again=True)
        again = [job for id, job in self.jobs.items() if id in self._run_state.jobs and self._is_void(id)]
        if stale := {path for job in again for path in _outputs(job)}:
            for id, job in self.jobs.items():
                stale.difference_update(self._sources(id) if self._is_void(id) else _outputs(job))
            for path in filter(os.path.isfile, stale):
                os.unlink(path)

    def definitions(self, now: float) -> list[Record]:
        """Return the records of the last step."""
        records: list[Record] = []
        for id, job in self.jobs.items():
            old, described = self._run_state.jobs.get(id), (job.task, self.options[id])
            if old is None:
                records.append(Submitted(now, id, *described, CONTEXT, job.parameters, self._files[id]))
            elif (
                id in self.reasons
                or old.removed
                or (old.options, old.parameters, old.files) != (described[1], job.parameters, self._files[id])
            ):
                records.append(Redefined(now, id, *described, job.parameters, self._files[id]))
        for old in self.removed:
            records += [] if old.ended else [Ended(now, old.id, "cancelled")]
            records.append(Removed(now, old.id))
        if records or self._run_state.job_file != self._job_file.location:
            records.append(Revised(now, self._job_file.location))
        return records

    def mend(self, now: float, ids: Collection[int], *, copies: bool) -> list[Record]:
        """Note the files that these jobs will find when they run as recorded. With `copies`, renew those."""
        records: list[Record] = []
        for id in filter(self.jobs.__contains__, ids):
            old, job, files = self._run_state.jobs[id], self.jobs[id], self._files[id]
            if work_of(old) != work_of(job) or old.outdated:
                continue
            if copies:
                self._job_file.stage([job], self._began, again=True)
            changed = self._changed_files(job, old)
            copied = map(self._job_file.contents.name, job.inputs + job.templates)
            if changed and old.checkpoint is None and (copies or set(changed).isdisjoint(copied)):
                records.append(Redefined(now, id, old.task, old.options, job.parameters, files))
        return records

    def _renumbered(self) -> dict[int, Options]:
        ids = [0, *self.jobs]

        @cache
        def in_run(ranges: JobRanges) -> JobRanges:
            return to_ranges((ids[number], ids[number]) for number in job_ids(ranges))

        return {
            id: replace(options, after=in_run(options.after), after_any=in_run(options.after_any))
            if (options := job.options).after or options.after_any
            else options
            for id, job in self.jobs.items()
        }

    def _change(self, job: Planned, old: JobEntry) -> str:
        """Return why what a job has done so far is void, or ""."""
        options, files = self.options[old.id], self._files[old.id]
        if old.files and old.state not in _FAILED and ABSENT in old.files.values():
            files |= {name: ABSENT for name in files if old.files.get(name) == ABSENT}  # A job has made it.
        if old.options != options or spelled(old.task) != spelled(job.task):
            before = work_of(old)
            if parts := [part for part, value in work_of(job).items() if before.get(part) != value]:
                return f"its {_listed(parts)} changed"
        if old.files != files and (names := self._changed_files(job, old)):
            return f"{_listed(names)} changed"
        if (old.options.after, old.options.after_any) != (options.after, options.after_any):
            return "the jobs that it waits for have changed"
        if old.outdated:
            return "it is back in the job file" if old.removed else "an earlier edit left it out of date"
        if old.removed and self._is_overtaken(old):
            return "it is back in the job file, and other jobs have run since"
        if options.outputs and old.state == "done":
            for name in options.outputs:
                if not os.access(within(job.cwd, name), os.F_OK):
                    return f"its output {name} is missing"
        if old.state == "queued" and (job.inputs or job.templates) and not os.path.isdir(job.cwd):
            return "its folder is missing"
        return ""

    def _changed_files(self, job: Planned, old: JobEntry) -> list[str]:
        files = self._files[old.id]
        if old.files is not None:
            return [name for name in files | old.files if files.get(name) != old.files.get(name)]
        # Format 1 has no digests. Copies tell by their content, and other files only by their dates.
        contents, folder = self._job_file.contents, self._job_file.folder
        same = {contents.name(path): is_same for path, is_same in self._job_file.compare(job, self._began)}
        return [name for name in files if not same.get(name, _newest(folder / name) <= old.submitted)]

    def _is_overtaken(self, old: JobEntry) -> bool:
        """Whether, while a job was out of the file, its inputs were remade or another took its folder."""
        assert old.removed
        earlier = map(self._run_state.jobs.__getitem__, prerequisites(old.options))
        if any(job.ended is None or job.ended > old.removed for job in earlier):
            return True
        return self._last_used.get(old.options.cwd, 0) > old.removed

    @cached_property
    def _last_used(self) -> dict[str | None, float]:
        """Return when each folder was last worked in by a job that the file no longer has there."""
        uses: dict[str | None, float] = {}
        for job in self._run_state.jobs.values():
            stays = job.id in self.jobs and job.options.cwd == self.jobs[job.id].options.cwd
            if job.context == CONTEXT and job.attempts and not stays:
                uses[job.options.cwd] = max(job.ended or inf, uses.get(job.options.cwd, 0))
        return uses

    def _spread(self, ids: list[int]) -> None:
        for waiter, awaited in dependents(self.options, ids):
            if not self._is_void(waiter):
                self.reasons[waiter] = f"it comes after {self.options[awaited].name}, which must run"
                self._retried.discard(waiter)

    def _retry(self) -> None:
        """A new limit may be just what a job that has failed was lacking."""
        for id, options in self.options.items():
            old = self._run_state.jobs.get(id)
            if old and old.state in _FAILED and id not in self.reasons:
                keys = [key for key in _LIMITS if getattr(old.options, key) != getattr(options, key)]
                if keys:
                    self.reasons[id] = f"it had failed, and its {_listed(keys)} changed"
                    self._retried.add(id)
        if self._retried:
            self._spread(list(self._retried))

    def _is_void(self, id: int) -> bool:
        return id in self.reasons and id not in self._retried

    def _sources(self, id: int) -> Iterator[str]:
        job = self.jobs[id]
        yield from (os.path.join(self._job_file.folder, name) for name in self._files[id])
        yield from (os.path.join(job.cwd, os.path.basename(path)) for path in job.inputs + job.templates)


def _outputs(job: Planned) -> Iterator[str]:
    return (within(job.cwd, name) for name in job.options.outputs)


def _newest(path: Path) -> float:
    paths = [path, *path.rglob("*")] if path.is_dir() else [path]
    return max((each.stat().st_mtime for each in paths if each.exists()), default=0)


def _listed(words: list[str]) -> str:
    shown = words if len(words) <= 3 else [*words[:2], f"{len(words) - 2} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))
