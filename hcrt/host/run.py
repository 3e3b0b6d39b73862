"""A grant at work: from its crew's start until its nodes are free again."""

import signal
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from hcrt.host.calls import Pickle
from hcrt.host.checkpoints import Checkpointer
from hcrt.host.crews import Crew
from hcrt.host.stragglers import Stragglers
from hcrt.schedule.commands import Grant
from hcrt.schedule.records import Command, Function
from hcrt.schedule.state import JobEntry
from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    BarrierIn,
    Failed,
    Gone,
    Joined,
    ModuleMessage,
    Outcome,
    Output,
    Pace,
    Position,
    Prepared,
    Report,
    Restored,
    Returned,
    Saved,
    unspool,
)
from hcrt.wire.environment import OPEN_MPI_GUARD
from hcrt.wire.loop import Timer

if TYPE_CHECKING:
    from hcrt.host.host import Host
    from hcrt.host.moves import Migration
    from hcrt.host.pause import Pause

_OPEN_MPI = (
    "the program is built with Open MPI, whose ranks hcrt cannot start: "
    'set launcher = "mpirun -n {ranks}" with that MPI\'s mpirun, or build it with MPICH'
)
# A signal to the whole launch can reach a worker before the host, and is then no failure of the job.
_SIGNAL_DOUBT = 0.3


class Failure(NamedTuple):
    job: int
    state: Literal["failed", "timeout"]
    reason: str
    exit_code: int | None = None
    error: Pickle = b""

    @property
    def came_from_outside(self) -> bool:
        return self.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL)


class Run:
    def __init__(self, host: "Host", grant: Grant) -> None:
        self.host = host
        self.grant = grant
        self.job: JobEntry | None = None  # The one that is known to be running.
        self.pace: Pace | None = None
        self.pause: Pause | None = None
        self.migration: Migration | None = None
        self.checkpointer: Checkpointer | None = None
        self._failure: Failure | None = None
        self._stragglers: Stragglers | None = None
        self._deadline: Timer | None = None
        self._seen: tuple[int, float] = 0, 0.0  # The latest job that a node saw running, and since when.
        self._idle = 0
        self._keep_crew = True
        jobs = [host.run_state.jobs[job] for job in grant.jobs]
        self.is_command = isinstance(jobs[0].task, Command)
        states = host.recorder.read_checkpoint(jobs[0])
        self.crew, count = self.engage(jobs, grant.nodes, resumes=states is not None)
        self.crew.employer = self
        self._batch = grant.jobs[:count]
        self._outcomes: dict[int, dict[int, tuple[Outcome, Pickle]]] = {job: {} for job in self._batch}
        for job in jobs[:count]:
            if job.attempts:  # Only now is all that the last attempt wrote in the log.
                host.recorder.remark(job.id, f"queued again: {job.note or 'by hcrt resume --failed'}")
        if count < len(jobs):
            host.scheduler.give_back(time.time(), grant.id, grant.jobs[count:])
        if states:
            self.checkpointer = Checkpointer(self, jobs[0], states)
        if self.is_command:
            self._begin(jobs[0], time.time())

    def engage(self, jobs: Sequence[JobEntry], nodes: tuple[int, ...], resumes: bool) -> tuple[Crew, int]:
        """Set a crew to work on these jobs, and return it with the number of them that it took."""
        crew = self.host.crews.engage(jobs[0], nodes, self.grant.gpus, resumes)
        return crew, 1 if self.is_command else self.host.calls.assign(crew, jobs, resumes)

    def hand_over(self, successor: Crew) -> None:
        """The job has moved, and goes on with this crew."""
        self.crew.dismiss(signal.SIGKILL)
        self.host.crews.leave(self.crew)
        self.crew, successor.employer = successor, self
        self._forget_stragglers()

    @property
    def can_pause(self) -> bool:
        looping = self.pace is not None and self.pace.looping
        return looping and len(self._outcomes) == 1 and not self.crew.dismissed

    @property
    def returned(self) -> Collection[int]:
        """The ranks of the running job that have reached their end."""
        return self._stragglers.returned if self._stragglers else ()

    @property
    def is_saving(self) -> bool:
        return self.checkpointer is not None and self.checkpointer.busy

    def halt(self, why: str) -> None:
        """End the crew. Jobs that it has not finished are queued again, unless they are to blame."""
        self._interrupt(why)
        self.crew.dismiss()

    def blame(self, job: int, reason: str, exit_code: int | None = None, error: Pickle = b"") -> None:
        self._fail(Failure(job, "failed", reason, exit_code, error))

    def _fail(self, failure: Failure) -> None:
        if not self.crew.dismissed:
            self._failure = failure
            self.halt("the job failed")

    def handle(self, crew: Crew, rank: int, event: ModuleMessage, blobs: Sequence[Blob]) -> None:
        match event:
            case Report():
                self._on_report(rank, event, blobs)
            case Output():
                if OPEN_MPI_GUARD.encode() in event.lines:
                    self.blame(event.job, _OPEN_MPI, 1)
            case Failed():
                # A warm worker that died between jobs is no job's fault, but one that never started is.
                job = event.job if event.job in self._batch or crew.used else self._batch[0]
                self.blame(job, f"rank {rank} {event.cause}", event.exit_code)
            case Gone() if not crew.present:
                in_doubt = self._failure and self._failure.came_from_outside
                self.host.loop.after(_SIGNAL_DOUBT if in_doubt else 0, self._conclude)
            case Gone() | Joined() | Returned() | BarrierIn() if len(crew.nodes) > 1 and self.is_command:
                self._watch_stragglers().handle(rank, event)
            case Pace() if self.job and self.job.id == event.job:
                self._on_pace(self.job, event)
            case Position() | Saved() if self.pause:
                self.pause.handle(rank, event, blobs)
            case Prepared() if self.migration:
                self.migration.handle(crew, rank, event, blobs)
            case Restored() if self.checkpointer:
                self.checkpointer.restored(rank)

    def _on_report(self, rank: int, report: Report, blobs: Sequence[Blob]) -> None:
        size = len(self.crew.nodes)
        for outcome in unspool(report.outcomes):
            if (ranks := self._outcomes.get(outcome.job)) is None:
                continue
            value = blobs[outcome.value] if isinstance(outcome.value, int) else outcome.value
            if outcome.error:
                self.host.scheduler.began(outcome.began, self.grant.id, outcome.job)
                self.blame(outcome.job, f"rank {rank} {outcome.error}", outcome.exit_code, value)
                continue
            ranks[rank] = outcome, value
            if len(ranks) == size:
                self._complete(outcome.job, ranks)
        if report.unstarted:
            taken_back = self._batch[-report.unstarted :]
            for job in taken_back:
                del self._outcomes[job]
            self.host.scheduler.give_back(time.time(), self.grant.id, taken_back)
        if report.running in self._outcomes:
            self._seen = report.running, time.time() - report.elapsed
        if report.idle:
            self._idle += 1
            self._keep_crew &= not report.retire
            if self._idle == size and not self.crew.dismissed:
                self.host.crews.lay_off(self.crew, self._keep_crew)
                self._release()
        elif self._outcomes and not self.is_command:
            head = next(iter(self._outcomes))
            if self.job is None and self._seen[0] == head:
                self._begin(self.host.run_state.jobs[head], self._seen[1])
            if self.job and self._outcomes[self.job.id]:
                self._watch_stragglers().have_returned(self._outcomes[self.job.id])

    def _begin(self, job: JobEntry, since: float) -> None:
        self.job = job
        self.host.scheduler.began(since, self.grant.id, job.id)
        self.host.desk.announce_start(job.id)
        if limit := job.options.timeout:
            self._deadline = self.host.loop.after(since + limit - time.time(), lambda: self._time_out(job))

    def _time_out(self, job: JobEntry) -> None:
        note = f"; {self._stragglers.note}" if self._stragglers and self._stragglers.note else ""
        self._fail(
            Failure(job.id, "timeout", f"it reached its time limit of {job.options.timeout:g} s{note}")
        )

    def _complete(self, job: int, ranks: dict[int, tuple[Outcome, Pickle]]) -> None:
        host, (first, value) = self.host, ranks[0]
        del self._outcomes[job]
        if self.job and self.job.id == job:
            self._close_job()
        if job not in self.grant.jobs:  # It was cancelled, or lost a node.
            return
        ended = first.ended if len(ranks) == 1 else max(outcome.ended for outcome, _ in ranks.values())
        host.scheduler.began(first.began, self.grant.id, job)
        if isinstance(host.run_state.jobs[job].task, Function):
            result = host.recorder.store_result(job, first.summary, value)
            host.scheduler.finished(ended, self.grant.id, job, "done", "", 0, result, bool(value))
        else:
            host.calls.succeeded(job, [ranks[rank][1] for rank in range(len(ranks))])
            host.scheduler.finished(ended, self.grant.id, job, "done", "", 0)

    def _on_pace(self, job: JobEntry, pace: Pace) -> None:
        self.pace = pace
        if not self.can_pause:
            self.host.scheduler.pinned(job.id)
            return
        delay = pace.step_seconds + pace.prelude_seconds  # A move waits for the one and repeats the other.
        self.host.scheduler.movable(
            time.time(), job.id, pace.state_bytes, delay, pace.seconds_left, pace.embedded
        )
        self.checkpointer = self.checkpointer or Checkpointer(self, job)
        self.checkpointer.save_if_due()

    def _watch_stragglers(self) -> Stragglers:
        assert self.job
        self._stragglers = self._stragglers or Stragglers(self, self.job.id)
        return self._stragglers

    def _forget_stragglers(self) -> None:
        if self._stragglers:
            self._stragglers.close()
            self._stragglers = None

    def _interrupt(self, why: str) -> None:
        if self.migration:
            self.migration.abort(why)
        if self.pause:
            self.pause.abort(why)

    def _close_job(self) -> None:
        self._interrupt("the job ended first")
        self._forget_stragglers()
        if self._deadline:
            self._deadline.cancel()
        self.job = self.pace = self.checkpointer = self._deadline = None

    def _conclude(self) -> None:
        """Every worker has gone, so all that the crew has finished and written is known."""
        host, failure, now = self.host, self._failure, time.time()
        self._close_job()
        if failure and failure.came_from_outside and host.stopping:
            failure = None
        if failure and failure.job in self.grant.jobs:
            host.scheduler.finished(
                now, self.grant.id, failure.job, failure.state, failure.reason, failure.exit_code
            )
            if host.run_state.jobs[failure.job].state == "failed":
                host.calls.values[failure.job] = [failure.error]
                if not failure.came_from_outside:  # They may hold the cause.
                    host.recorder.discard_checkpoints(failure.job)
        elif self.is_command and not self.crew.dismissed:
            host.calls.command_succeeded(self._batch[0])
            host.scheduler.finished(now, self.grant.id, self._batch[0], "done", "", 0)
        host.crews.leave(self.crew)
        self._release()

    def _release(self) -> None:
        del self.host.runs[self.grant.id]
        self.host.scheduler.release(time.time(), self.grant.id)
