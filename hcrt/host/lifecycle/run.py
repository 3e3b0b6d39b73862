"""One grant's way through the phases: from its crew's start until its nodes are free again."""

import logging
import signal
from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple, Protocol

import msgspec

from hcrt.host.lifecycle.core import (
    AnnounceStart,
    AppendRemark,
    Core,
    Granted,
    KeepResult,
    Pickle,
    Send,
    StoreResult,
)
from hcrt.host.lifecycle.crews import Crew, Crews
from hcrt.host.lifecycle.phases import PHASES, SLOWEST_RATE, Phase
from hcrt.host.lifecycle.stragglers import REVIEW_DELAY, Stragglers
from hcrt.schedule.mover import LoopState
from hcrt.schedule.records import Call, Command, Function, Noted
from hcrt.schedule.state import JobEntry
from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    NEVER,
    BarrierIn,
    Checked,
    Enter,
    Failed,
    Gone,
    HoldAt,
    Joined,
    ModuleMessage,
    Obstacle,
    Outcome,
    Pace,
    Report,
    Restore,
    Restored,
    Returned,
    unspool,
)

NO_CHECKPOINT, _STARTS_OVER = "could not be checkpointed: ", "starts over: "
# The start of a crew does not count towards a job's time limit, and gets these seconds on top of it.
_START_SECONDS, _START_SECONDS_PER_RANK = 10.0, 0.25
_ENDING = ("overdue", "stopping", "signalled", "released")

_log = logging.getLogger(__name__)


class JobFailure(NamedTuple):
    job: int
    state: Literal["failed", "timeout"]
    reason: str
    exit_code: int | None = None
    error: Pickle = b""

    @property
    def came_from_outside(self) -> bool:
        return self.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL)


class Inherited(NamedTuple):
    """A run that an earlier host has begun."""

    serial: int
    crew: Crew
    batch: list[int]  # Also the jobs that have left the grant.


class Detour(Protocol):
    """A checkpoint or a move. It leads a run through some phases, and back to "running"."""

    def handle(self, run: "Run", rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None: ...

    def expire(self, run: "Run") -> None:
        """The run's phase has reached its deadline."""

    def abort(self, why: str) -> None: ...


class Run:
    def __init__(
        self,
        core: Core,
        crews: Crews,
        runs: dict[int, "Run"],
        granted: Granted,
        inherited: Inherited | None = None,
    ) -> None:
        """The run is in `runs`, by its grant's id, until it is released."""
        self.grant = grant = granted.grant
        checkpoint = granted.checkpoint
        self._runs, runs[grant.id] = runs, self
        self.phase: Phase = "granted"
        self.allowed = 0.0  # The seconds that the phase may last,
        self.deadline = inf  # and when they are over.
        self.job: JobEntry | None = None  # The one that is known to be running.
        self.pace: Pace | None = None
        self.detour: Detour | None = None
        self.saved_at = inf  # When the period of the job's next checkpoint began.
        self.stragglers: Stragglers | None = None
        self._core = core
        self._crews = crews
        self._limit_at = self._review_at = inf
        self._failure: JobFailure | None = None
        self._seen: tuple[int, float] = 0, 0.0  # The latest job that a node saw running, and since when.
        self._idle = 0
        self._restart = False  # The job's checkpoints are of no use.
        self._takes_results = True
        self._unfit = ""  # Why the crew cannot be kept warm.
        self._interruption = ""  # What the journal is to say of a job that is cut short.
        jobs = [core.jobs[job] for job in (inherited.batch if inherited else grant.jobs)]
        self._is_command = isinstance(jobs[0].task, Command)
        if inherited:
            self.serial, self.crew, self._batch = inherited
        else:
            self.serial = next(core.serials)
            self.crew, count = crews.assign(jobs, grant.nodes, grant.gpus, bool(checkpoint), self.serial)
            self._batch = grant.jobs[:count]
            if count < len(jobs):
                core.scheduler.give_back(core.now, grant.id, grant.jobs[count:])
        self.crew.owner = self.handle
        # The jobs of the batch that may still end here, in order, with the outcomes of their ranks so far.
        self._pending: dict[int, dict[int, tuple[Outcome, Pickle]]] = {job: {} for job in self._batch}
        for job in jobs[: len(self._batch)]:
            # Only now is all that the last attempt wrote in the log.
            if job.attempts and job.state == "queued" and job.id in grant.jobs:
                text = f"queued again: {job.note or 'by hcrt resume --failed'}"
                core.commands.append(AppendRemark(job.id, text))
        self._checking = self._restoring = len(checkpoint)
        for node, state in zip(self.crew.nodes, checkpoint, strict=False):
            core.commands.append(Send([node], Restore(self.crew.id), [state]))
        if self._is_command:
            self._begin(jobs[0], core.steady - (core.now - (jobs[0].started or core.now)))
        else:
            self._await_next(sum(map(len, checkpoint)))

    def enter(self, phase: Phase, extra: float = 0.0, most: float = inf) -> None:
        """Go to a phase, or renew its deadline. It may last `extra` seconds longer than the table says."""
        if phase != self.phase:
            assert phase in PHASES[self.phase].next, f"grant {self.grant.id} went {self.phase} -> {phase}"
            _log.debug("grant %d, jobs %s: %s -> %s", self.grant.id, self.grant.jobs, self.phase, phase)
            self.phase = phase
        self.allowed = min(PHASES[phase].seconds, most) + extra
        self.deadline = self._core.wake(self._core.steady + self.allowed)

    @property
    def is_alone(self) -> bool:
        """Whether a job is running, with no other waiting behind it and nothing about to stop it."""
        return self.job is not None and len(self._pending) == 1 and self.phase not in _ENDING

    @property
    def can_pause(self) -> bool:
        return self.is_alone and self.pace is not None and self.pace.looping

    def stop(self, why: str, number: int = signal.SIGTERM, grace: float | None = None) -> None:
        """End the crew. Jobs that it has not finished are queued again, unless they are to blame."""
        if self.detour:
            self.detour.abort(why)
        if self.phase in ("stopping", "signalled", "released"):
            return
        self._limit_at = self._review_at = inf
        if self.job:
            self._core.scheduler.pinned(self.job.id)
        if grace is not None:  # A job that catches the signal and returns has not done all its work.
            self._takes_results = False
            self.crew.recall()
        self.crew.terminate(why, number, grace)
        self.enter("stopping", grace or 0.0)

    def stop_gently(self, why: str) -> None:
        """Stop a job that has done nothing wrong, and give it its `grace` to save what it can."""
        job = next(iter(self._pending), None)
        self.stop(why, grace=self._core.jobs[job].options.grace if job else None)

    def blame(self, job: int, reason: str, exit_code: int | None = None, error: Pickle = b"") -> None:
        self._fail(JobFailure(job, "failed", reason, exit_code, error))

    def cancel(self) -> None:
        """A job has left the grant. Its batch may have begun others, which must not be cut short."""
        if self._pending.keys().isdisjoint(self.grant.jobs):
            self.stop_gently("the job was cancelled")
        elif not self.crew.terminated:
            self.crew.recall()

    def catch_up(self, was_terminated: bool) -> None:
        """An inherited run has heard all that its workers did before their last host, if so, ended them."""
        if self.crew.terminated or self.phase in _ENDING or not self._pending:
            return
        core, job = self._core, self._core.jobs[next(iter(self._pending))]
        if was_terminated:
            self._takes_results = False
            if job.started and core.now >= job.started + (job.options.timeout or inf):
                self.job = job
                reason = f"it reached its time limit of {job.options.timeout:g} s"
                self._failure = JobFailure(job.id, "timeout", reason)
            self.crew.terminate(why := "its last host had ended it", grace=job.options.grace)
            self.stop(why)
            self.enter("stopping", job.options.grace)
        elif self._pending.keys().isdisjoint(self.grant.jobs):
            self.stop_gently("the job was cancelled")

    def replace_crew(self, crew: Crew) -> None:
        """The job has moved, and goes on with this crew."""
        self.crew.terminate("its job has moved", signal.SIGKILL)
        self._crews.release(self.crew)
        self.crew, crew.owner = crew, self.handle
        self.stragglers, self._review_at = None, inf

    def note(self, text: str) -> None:
        if self.job and self.job.state == "running" and self.job.note != text:
            self._core.scheduler.record(Noted(self._core.now, self.job.id, text))

    def tick(self, stalled: float) -> None:
        """Act on the deadlines that have passed. The seconds that the host has stalled are not counted."""
        core = self._core
        self.deadline += stalled
        self._review_at += stalled
        if core.steady >= self._review_at:
            self._review_stragglers()
        if core.steady >= self.deadline:
            self._expire()
        if core.steady >= self._limit_at and self.detour:
            self.detour.abort("the job reached its time limit")
        if core.steady >= self._limit_at:
            self._confirm_overdue()
        core.wake(min(self.deadline, self._review_at, self._limit_at))

    def handle(self, crew: Crew, rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None:
        match message:
            case Report():
                self._on_report(rank, message, blobs)
            case Failed():
                # A warm worker that died between jobs is no job's fault, but one that never started is.
                job = message.job if message.job in self._batch or crew.used else self._batch[0]
                self.blame(job, f"rank {rank} {message.cause}", message.exit_code)
            case Gone() if not crew.present:
                if self._failure and self._failure.came_from_outside:
                    self.enter("signalled")
                else:
                    self._conclude()
            case Gone() | Joined() | BarrierIn() if len(crew.nodes) > 1 and self._is_command:
                self._watch_stragglers().handle(rank, message)
            case Returned() if len(crew.nodes) > 1:
                self._watch_stragglers().handle(rank, message)
            case Obstacle() if self.job and self.job.id == message.job:
                self.note(f"{NO_CHECKPOINT}rank {rank} {message.reason}")
            case Checked() if not crew.terminated:
                self._checking -= 1
                if not self._checking:
                    crew.send(Enter(crew.id))
            case Restored() if self._restoring and message.error and not crew.terminated:
                self._start_over(f"{_STARTS_OVER}rank {rank} {message.error}")
            case Pace() if self.job and self.job.id == message.job:
                self.pace = message
                self._offer_to_move()
            case Restored() if self._restoring and not crew.terminated:
                self._restoring -= 1
                if not self._restoring:
                    crew.send(HoldAt(crew.id, 0, NEVER))
        if self.detour:
            self.detour.handle(self, rank, message, blobs)
        elif self.phase == "overdue" and not crew.unanswered:
            self._time_out()

    def _on_report(self, rank: int, report: Report, blobs: Sequence[Blob]) -> None:
        core, pending, size = self._core, self._pending, len(self.crew.nodes)
        before = len(pending)
        in_time = self._takes_results or report.recalled or self.crew.nodes[rank] in self.crew.unanswered
        for outcome in unspool(report.outcomes if in_time else b""):
            if (ranks := pending.get(outcome.job)) is None:
                continue
            value = blobs[outcome.value] if isinstance(outcome.value, int) else outcome.value
            if outcome.peak_memory:
                usage = outcome.cpu_seconds, outcome.peak_memory
                self._crews.accounts.add(self.crew.counted, outcome.job, rank, *usage)
            if outcome.error:
                core.scheduler.began(outcome.began, self.grant.id, outcome.job)
                self.blame(outcome.job, f"rank {rank} {outcome.error}", outcome.exit_code, value)
                continue
            ranks[rank] = outcome, value
            if len(ranks) == size:
                self._complete(outcome.job, ranks)
        progressed = len(pending) < before
        self.crew.used |= progressed
        if report.unstarted:
            taken_back = self._batch[-report.unstarted :]
            for job in taken_back:
                del pending[job]
            core.scheduler.give_back(core.now, self.grant.id, taken_back)
            self._offer_to_move()
        if report.running in pending:
            self._seen = report.running, core.steady - report.elapsed
        if self.crew.terminated:
            return
        if report.idle:
            self._idle += 1
            if report.retire:
                self._unfit = f"rank {rank} is unfit for another job"
        if self._idle == size:
            self._release()
        elif not pending:
            if self.phase != "closing":
                self.enter("closing", size * _START_SECONDS_PER_RANK)
        elif pending.keys().isdisjoint(self.grant.jobs):
            self.stop_gently("the job was cancelled")
        elif not self._is_command:
            if self.job is None and self._seen[0] == next(iter(pending)):
                self._begin(core.jobs[self._seen[0]], self._seen[1])
            elif progressed:
                self._await_next()
            if self.job and pending[self.job.id]:
                self._watch_stragglers().returned.update(pending[self.job.id])

    def _await_next(self, state_bytes: int = 0) -> None:
        job = self._core.jobs[next(iter(self._pending))]
        data = state_bytes + self._core.call_size(job.id)
        extra = len(self.crew.nodes) * _START_SECONDS_PER_RANK + data / SLOWEST_RATE
        self.enter("starting", extra, most=(job.options.timeout or inf) + _START_SECONDS)

    def _begin(self, job: JobEntry, since: float) -> None:
        core = self._core
        self.job, self.saved_at = job, since
        self._limit_at = core.wake(since + (job.options.timeout or inf))
        self.enter("running")
        note = job.note
        core.scheduler.began(core.now - (core.steady - since), self.grant.id, job.id)
        if note.startswith(_STARTS_OVER):
            self.note(note)
        core.commands.append(AnnounceStart(job.id))
        self._offer_to_move()

    def _complete(self, job: int, ranks: dict[int, tuple[Outcome, Pickle]]) -> None:
        core, (first, value) = self._core, ranks[0]
        del self._pending[job]
        if self.job and self.job.id == job:
            self._close_job()
        if job not in self.grant.jobs:  # It was cancelled, or lost a node.
            return
        ended = first.ended if len(ranks) == 1 else max(outcome.ended for outcome, _ in ranks.values())
        core.scheduler.began(first.began, self.grant.id, job)
        if self._crews.accounts.unrecorded:
            self._crews.accounts.record()
        task = core.jobs[job].task
        if fault := core.check_files(core.jobs[job]):
            core.scheduler.finished(ended, self.grant.id, job, "failed", fault)
        elif isinstance(task, Function):
            if value:
                core.commands.append(StoreResult(job, value))
            result = msgspec.json.decode(first.summary)
            core.scheduler.finished(ended, self.grant.id, job, "done", "", 0, result, bool(value))
        else:
            values = [ranks[rank][1] for rank in range(len(ranks))]
            core.commands.append(KeepResult(job, values))
            result, pickled = None, False
            if isinstance(task, Call) and task.kept:
                result, exact = msgspec.json.decode(first.summary)
                if pickled := not exact or any(other != value for other in values):
                    core.commands += [StoreResult(job, each, rank) for rank, each in enumerate(values)]
            core.scheduler.finished(ended, self.grant.id, job, "done", "", 0, result, pickled)

    def _close_job(self) -> None:
        if self.detour:
            self.detour.abort("the job ended first")
        self.job = self.pace = self.stragglers = None
        self._limit_at = self._review_at = inf

    def _start_over(self, why: str) -> None:
        """The job cannot go on from its checkpoint. That is no failure, and spends no retry."""
        core, job = self._core, self._batch[0]
        self._restart = True
        core.scheduler.began(core.now, self.grant.id, job)
        self._interruption = why
        self.stop(why, signal.SIGKILL)

    def _offer_to_move(self) -> None:
        if self.job and self.is_alone:
            core, pace = self._core, self.pace or Pace(self.crew.id, self.job.id, False)
            delay = pace.step_seconds + pace.prelude_seconds  # A move waits for one and repeats the other.
            state = LoopState(pace.state_bytes, delay) if pace.looping else None
            core.scheduler.movable(core.now, pace.job, state, pace.seconds_left, pace.embedded)

    def _watch_stragglers(self) -> Stragglers:
        if not self.crew.terminated:
            self._review_at = self._core.wake(min(self._review_at, self._core.steady + REVIEW_DELAY))
        self.stragglers = self.stragglers or Stragglers()
        return self.stragglers

    def _review_stragglers(self) -> None:
        self._review_at = inf
        if not (self.job and self.stragglers):
            return
        if reason := self.stragglers.deadlock(self.crew):
            self.blame(self.job.id, reason)
        elif (note := self.stragglers.describe(self.crew)) != self.stragglers.note:
            self.stragglers.note = note
            self.note(note)

    def _expire(self) -> None:
        if self.detour:
            self.detour.expire(self)
        elif self.phase == "starting":
            self._confirm_overdue()
        elif self.phase == "overdue":
            self._time_out()
        elif self.phase == "closing":
            self.stop(f"it did not close its batch in {self.allowed:.0f} s")
        elif self.phase == "stopping":
            _log.info("crew %d is given up: it did not exit in %.0f s", self.crew.id, self.allowed)
            for node in list(self.crew.present):
                self._crews.give_up(self.crew, node)
        else:
            self._conclude()

    def _confirm_overdue(self) -> None:
        """The job may have ended in time, and the news still be on its way. The answers come behind it."""
        self._limit_at = inf
        self.crew.recall()
        self.enter("overdue")

    def _time_out(self) -> None:
        if job := self.job:
            note = f"; {self.stragglers.note}" if self.stragglers and self.stragglers.note else ""
            reason = f"it reached its time limit of {job.options.timeout:g} s{note}"
            self._fail(JobFailure(job.id, "timeout", reason), job.options.grace)
        elif self.crew.used:  # The job is not to blame, and gets another crew.
            self.stop("it hung between two jobs")
        elif limit := self._core.jobs[self._batch[0]].options.timeout:
            reason = f"its processes hung as they started, past its time limit of {limit:g} s"
            self._fail(JobFailure(self._batch[0], "timeout", reason))
        else:
            self.blame(self._batch[0], f"its processes did not start in {PHASES['starting'].seconds:g} s")

    def _fail(self, failure: JobFailure, grace: float | None = None) -> None:
        if not self.crew.terminated:
            self._failure = failure
            self.stop(f"the job failed: {failure.reason}", grace=grace)

    def _conclude(self) -> None:
        """Every worker has gone, so all that the crew has finished and written is known."""
        core, failure, grant = self._core, self._failure, self.grant
        if failure and failure.job in grant.jobs and not (failure.came_from_outside and core.stopping):
            job, state, reason, exit_code, error = failure
            core.scheduler.finished(core.now, grant.id, job, state, reason, exit_code)
            if core.jobs[job].state == "failed":
                core.commands.append(KeepResult(job, [error]))
        elif self._is_command and not self.crew.terminated:
            job = self._batch[0]
            fault = core.check_files(core.jobs[job])
            core.commands.append(KeepResult(job, []))
            core.scheduler.finished(
                core.now, grant.id, job, "failed" if fault else "done", fault, None if fault else 0
            )
        elif self.job and self.job.note.startswith(NO_CHECKPOINT):
            step = self.job.checkpoint
            lost = _STARTS_OVER if step is None else f"goes back to step {step}: "
            self._interruption = lost + self.job.note.removeprefix(NO_CHECKPOINT)
        self._release()

    def _release(self) -> None:
        self._close_job()
        self._crews.release(self.crew, self._unfit)
        self.enter("released")
        del self._runs[self.grant.id]
        self._core.released += 1
        if self._crews.accounts.unrecorded:
            self._crews.accounts.record()
        stopping = self._core.stopping
        why = self._interruption or (f"stopped: {stopping}" if stopping else "it was interrupted")
        self._core.scheduler.release(self._core.now, self.grant.id, why, self._restart)
