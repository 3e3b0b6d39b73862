"""The life cycle of jobs. Events come in as calls; records and commands come out.

Nothing here reads a clock or touches a file, so the host and the trace simulator drive the same object.
After each round of events the driver calls `plan`, writes `take_records` to the journal, and then carries
out the commands. A report that comes late or twice is ignored.
"""

from collections.abc import Iterable
from math import inf
from typing import Any, Literal

from hcrt.errors import Refused
from hcrt.schedule.checks import check_numbers, check_queue, shape_of
from hcrt.schedule.commands import Command, Grant, Halt, Move
from hcrt.schedule.dependencies import Dependencies, dependents
from hcrt.schedule.dispatcher import Dispatcher
from hcrt.schedule.health import Health
from hcrt.schedule.loans import Loans
from hcrt.schedule.mover import FIRST_REST, LoopState, Mobility, Mover, Reports
from hcrt.schedule.queue import Queue
from hcrt.schedule.records import (
    Call,
    Ended,
    EndState,
    Launched,
    NodeChanged,
    Noted,
    Options,
    Record,
    Requeued,
    Started,
    Stopped,
    Submitted,
    Task,
)
from hcrt.schedule.space import Space
from hcrt.schedule.state import JobEntry, RunState, StreamId

MAX_LOSSES = 3  # A job that loses a node more often than this may well be what kills them.


class Scheduler:
    def __init__(self, run_state: RunState, launched: Launched, batching: bool = True) -> None:
        """Take charge of a run, and queue its unfinished jobs."""
        check_queue(launched.queue)
        self.run_state = run_state
        self._jobs = run_state.jobs
        self._records: list[Record] = []
        self.record(launched)
        assert run_state.network
        self.network = run_state.network
        self._space = space = Space(run_state.network, launched.allocator, launched.sites)
        self._health = Health(space)
        self._queue = Queue(run_state.jobs, batching, self._health.obstacle)
        self._dependencies = Dependencies(run_state.jobs)
        self._loans = Loans(space, self._queue)
        self._withheld: set[int] = set()  # Queued jobs that a revision keeps from starting.
        self.mover = Mover(space, self.record)
        self._dispatcher = Dispatcher(run_state.jobs, space, self._queue, self.mover, launched, self.record)
        self._granted = self._dispatcher.granted
        self._changed = True
        self._failures_left = inf
        self.warm = space.warm  # The driver keeps in it the `nodes` of grants that have a warm crew.
        self.next_plan_at: float | None = None
        for job in [job for job in run_state.jobs.values() if job.state == "queued"]:
            if isinstance(job.task, Call):
                self._end(Ended(launched.time, job.id, "cancelled", "its call was lost with the last launch"))
            else:
                self._admit(launched.time, job)

    def record(self, record: Record) -> None:
        """Apply a record, and keep it for the journal."""
        self.run_state.apply(record)
        self._records.append(record)

    def take_records(self) -> list[Record]:
        records, self._records = self._records, []
        return records

    def grant_of(self, job: int) -> Grant | None:
        return self._granted.get(job)

    @property
    def is_clearing_up(self) -> bool:
        """Whether some nodes that are shown as free are still held, while an ended job's workers go."""
        return any(not grant.jobs for grant in self._space.grants.values())

    def plan(self, now: float) -> list[Command]:
        due = self.next_plan_at is not None and now >= self.next_plan_at
        if not (self._changed or due) or self.run_state.stopped:
            return []
        health, dispatcher, mover = self._health, self._dispatcher, self.mover
        mover.wake_at = inf
        if health.frozen and health.give_up(now):
            self._reassess(now)
        if dispatcher.claims:
            for job in dispatcher.settle_claims(now):
                self._enqueue(now, job)
        if health.drained:
            dispatcher.commands += mover.evacuate(now, health.drained)
        if self._failures_left > 0:
            dispatcher.dispatch(now)
        if self._loans.kinds:
            self._lend(now)
        if mover.mobile and self._may_gather():
            dispatcher.commands += mover.gather(now)
        wake_at = mover.wake_at
        if dispatcher.claims or health.frozen:
            wake_at = min(wake_at, *health.frozen.values(), *(c.deadline for c in dispatcher.claims.values()))
        self.next_plan_at = None if wake_at == inf else wake_at
        self._changed = False
        commands, dispatcher.commands = dispatcher.commands, []
        return commands

    def limit_failures(self, most: int) -> None:
        """Start nothing more, except what running jobs wait for, once so many jobs have failed."""
        self._failures_left = most

    @property
    def has_given_up(self) -> bool:
        """Whether that limit keeps jobs from starting, and those that were running have ended."""
        return self._failures_left <= 0 and not self._space.grants and self.run_state.unfinished > 0

    def stop(self, now: float, reason: str) -> None:
        self.record(Stopped(now, reason))
        for grant in self._space.grants.values():
            grant.jobs.clear()
        self._granted.clear()
        self.mover.mobile.clear()
        self.next_plan_at = None

    # What users ask for.

    def check(self, options: Options) -> None:
        """Refuse a job that could never run here."""
        check_numbers(options)
        for first, last in options.after + options.after_any:
            if first not in self._jobs or last not in self._jobs:
                unknown = last if first in self._jobs else first
                raise Refused(f"there is no job {unknown} to wait for; `hcrt jobs` lists them")
        if reason := self._health.never(shape_of(options)):
            raise Refused(reason)

    def submit(
        self,
        now: float,
        task: Task,
        options: Options,
        context: int = 0,
        parameters: dict[str, Any] | None = None,
        parent: int = 0,
        stream: StreamId = (0, 0),
    ) -> int:
        job = len(self._jobs) + 1
        self.record(Submitted(now, job, task, options, context, parameters, None, parent))
        (entry := self._jobs[job]).stream = stream
        self._admit(now, entry)
        return job

    def hold_back(self, stream: StreamId, after: int | None) -> None:
        """Start no job of a stream that comes after this one; or, given None, any."""
        self._queue.hold_back(stream, after)
        self._changed = True

    def reopen_failed(self, now: float, restart: bool = False) -> None:
        """Queue again the jobs that failed, timed out or were skipped. Calls have lost their pickles."""
        jobs = [
            job
            for job in self._jobs.values()
            if job.state in ("failed", "timeout", "skipped")
            and not (isinstance(job.task, Call) or job.removed)
        ]
        for job in jobs:
            self.record(Requeued(now, job.id, "", "reopened", restart))
        options = {job.id: job.options for job in self._jobs.values() if not job.removed}
        for waiter, awaited in dependents(options, [job.id for job in jobs]):
            if self._jobs[waiter].state == "done" and not isinstance(self._jobs[waiter].task, Call):
                self.record(Requeued(now, waiter, f"job {awaited} runs again", "reopened"))
        self._admit_anew(now)

    def withdraw(self, now: float, records: Iterable[Requeued]) -> None:
        """Void these jobs, halting those that run. They start no more until `revise` is called."""
        for record in records:
            if grant := self._granted.get(record.id):
                self._leave(grant, record.id)
                grant.returning += (record.id,)
                self._dispatcher.commands.append(Halt(grant, record.id))
            self.record(record)
            self._withheld.add(record.id)
        self._admit_anew(now)

    @property
    def is_withdrawing(self) -> bool:
        """Whether a job that was withdrawn may still have processes."""
        return any(not self._withheld.isdisjoint(grant.returning) for grant in self._space.grants.values())

    def revise(self, now: float, records: Iterable[Record]) -> None:
        """Add, redefine and remove jobs as an edited job file has them, and let the withdrawn ones start."""
        for record in records:
            if not (isinstance(record, Ended) and self._jobs[record.id].ended):  # It was cancelled meanwhile.
                self.record(record)
        self._withheld.clear()
        self._admit_anew(now)

    def cancel(self, now: float, job: int, running: bool) -> bool:
        """End a job, and say whether this did. One that has been granted nodes ends only if `running`."""
        if grant := self._granted.get(job):
            if not running:
                return False
            self._leave(grant, job)
            self._dispatcher.commands.append(Halt(grant, job))
        elif job not in self._jobs or self._jobs[job].state != "queued":
            return False
        self._end(Ended(now, job, "cancelled"))
        self._queue.forget(self._jobs[job])
        self._changed = True
        return True

    def migrate(self, now: float, job: int, to: str | None) -> Move:
        if job not in self._jobs:
            raise Refused(f"there is no job {job}; `hcrt jobs` lists them")
        if (state := self._jobs[job].state) != "running":
            raise Refused(f"job {job} is {state}, and only a running job can move")
        grant = self._granted[job]
        if job not in self.mover.mobile or len(grant.jobs) > 1:
            raise Refused(f"job {job} is just starting or ending, and cannot move now")
        self._changed = True
        return self.mover.migrate(now, grant, to)

    def compact(self, now: float) -> list[Move]:
        self._changed = True
        return self.mover.compact(now)

    def drain(self, now: float, node: int) -> None:
        self._health.drain(node, True)
        self._node_changed(now, node)

    def undrain(self, now: float, node: int) -> None:
        self._health.drain(node, False)
        self._node_changed(now, node)

    # What the nodes report.

    def began(self, at: float, grant_id: int, job: int) -> None:
        grant = self._granted.get(job)
        if grant is not None and grant.id == grant_id and self._jobs[job].state == "queued":
            self.record(Started(at, job, grant.placement.nodes))
            self._changed = True  # A job may have been waiting for this one to be short.

    def finished(
        self,
        at: float,
        grant_id: int,
        job: int,
        state: Literal["done", "failed", "timeout"],
        reason: str = "",
        exit_code: int | None = None,
        result: Any = None,
        pickled: bool = False,
    ) -> None:
        grant = self._granted.get(job)
        if grant is None or grant.id != grant_id:
            return
        entry = self._jobs[job]
        if entry.started is None:  # A job that could not be started has still had its attempt.
            self.began(at, grant_id, job)
        else:
            grant.worked += at - entry.started
        grant.finished += 1
        self._leave(grant, job)
        if state != "done" and entry.failures < entry.options.retries:
            self.record(Requeued(at, job, reason, "failure"))
            grant.returning += (job,)
        else:
            self._failures_left -= state != "done"
            self._end(Ended(at, job, state, reason, exit_code, result, pickled))

    def give_back(self, now: float, grant_id: int, jobs: Iterable[int]) -> None:
        """Return unstarted jobs of a batch to their places in the queue."""
        if grant := self._space.grants.get(grant_id):
            for job in list(jobs):
                if self._granted.get(job) is grant and self._jobs[job].state == "queued":
                    self._leave(grant, job)
                    self._enqueue(now, self._jobs[job])
            self._queue.shrink_batches(grant)

    def release(
        self, now: float, grant_id: int, reason: str = "it was interrupted", restart: bool = False
    ) -> None:
        """Nothing runs on a grant's nodes any more. A job that it cut short is queued again, for `reason`."""
        if not (grant := self._space.grants.get(grant_id)):
            return
        for job in (*grant.jobs, *grant.returning):
            if self._granted.get(job) is grant:
                self._leave(grant, job)
                if self._jobs[job].state != "queued":
                    self.record(Requeued(now, job, reason, "interrupted", restart))
            if self._jobs[job].state == "queued" and job not in self._withheld:
                self._admit(now, self._jobs[job])
        self._space.release(grant)
        self._queue.size_batches(grant)
        self._dispatcher.head.elders &= self._space.unlimited
        self._changed = True

    def node_down(self, now: float, node: int, reason: str, for_good: bool = True) -> list[Grant]:
        """Return the grants on the node, which the driver must end and release."""
        self._health.down(now, node, for_good)
        self._node_changed(now, node, reason)
        grants = [grant for grant in self._space.grants.values() if node in grant.nodes]
        reason = f"node {self._space.network.name(node)} went down: {reason}"
        for grant, job in [(each, job) for each in grants for job in each.jobs]:
            self.began(now, grant.id, job)  # It may have run unseen, and may be what killed the node.
            self._leave(grant, job)
            if self._jobs[job].losses < MAX_LOSSES:
                self.record(Requeued(now, job, reason, "node"))
                grant.returning += (job,)
            else:
                self._end(Ended(now, job, "failed", f"{reason}; it had lost {MAX_LOSSES} nodes before"))
        return grants

    def node_up(self, now: float, node: int) -> None:
        self._health.up(node)
        self._node_changed(now, node)

    def movable(
        self,
        now: float,
        job: int,
        state: LoopState | None = None,
        seconds_left: float | None = None,
        embedded: bool = False,
    ) -> None:
        """A running job has its grant to itself, and so can move. With a `state` it is inside `iterate`."""
        if (entry := self.run_state.running.get(job)) and not (grant := self._granted[job]).borrowed:
            ends = grant.ends if seconds_left is None else min(grant.ends, now + seconds_left)
            settled_at = now if state else (entry.started or 0) + FIRST_REST
            left = min(ends - now, now - (entry.started or 0) if seconds_left is None else inf)
            self.mover.mobile[job] = Mobility(grant, state, ends, embedded, settled_at, left)
            self._changed = True

    def pinned(self, job: int) -> None:
        self.mover.mobile.pop(job, None)

    def moved(self, now: float, move_id: int, reports: Reports) -> None:
        if move_id in self.mover.moves:
            self.mover.moved(now, move_id, reports)
            self._dispatcher.head.recount_elders(self._space)
            self._changed = True

    def move_failed(self, now: float, move_id: int, reason: str) -> None:
        if move_id in self.mover.moves:
            self.mover.failed(now, move_id, reason)
            self._changed = True

    def _admit(self, now: float, job: JobEntry) -> None:
        if job.options.after or job.options.after_any:
            wait = self._dependencies.wait_for(job.options)
            if wait.broken:
                return self._end(Ended(now, job.id, "skipped", wait.broken))
            if wait.pending:
                return wait.jobs.append(job)
        self._enqueue(now, job)

    def _admit_anew(self, now: float) -> None:
        """Build the queue and the waits again, since jobs that had ended have not any more."""
        self._queue.clear()
        self._dispatcher.drop_claims()
        self._dependencies = Dependencies(self._jobs)
        self._changed = True
        returning = (grant.returning for grant in self._space.grants.values())
        elsewhere = self._withheld.union(self._granted, *returning)
        for job in self._jobs.values():
            if job.state == "queued" and job.id not in elsewhere:
                self._admit(now, job)

    def _may_gather(self) -> bool:
        """A move frees as many nodes as it takes, so it can delay only a job that needs particular ones."""
        space, line = self._space, self._queue.line
        if len(space.machines) == 1 or not (space.free and space.allocator.seeks_subcubes):
            return False
        return not line or space.takes_any_nodes(line[-1][2].shape)

    def _lend(self, now: float) -> None:
        for kind, placement in self._loans.offers():
            if placement:
                self._dispatcher.lend(now, kind, placement)
            else:
                needs = "GPUs that it needs are" if kind.shape.gpus else "memory that it needs is"
                reason = f"the {needs} held by jobs that wait for their own children"
                self._end(Ended(now, self._queue.take(kind, 1)[0], "failed", reason))

    def _enqueue(self, now: float, job: JobEntry) -> None:
        self._changed = True
        kind = self._queue.push(job)
        if job.parent:
            self._loans.queued(job, kind)
        if kind.obstacle:
            if self._health.never(kind.shape):
                self._queue.take(kind, 1)
                self._end(Ended(now, job.id, "failed", kind.obstacle))
            else:
                self.record(Noted(now, job.id, kind.obstacle))

    def _leave(self, grant: Grant, job: int) -> None:
        grant.jobs.remove(job)
        del self._granted[job]
        self.mover.mobile.pop(job, None)

    def _end(self, ended: Ended) -> None:
        """End a job and settle those that wait for it, in a loop: a chain of them can be long."""
        self.record(ended)
        if ended.id not in self._dependencies.awaited:
            return
        now, over = ended.time, [self._jobs[ended.id]]
        while over:
            for job, reason in self._dependencies.ended(over.pop()):
                if job.state != "queued":
                    continue
                state: EndState = "skipped" if reason else "failed"
                if reason := reason or self._health.never(shape_of(job.options)):
                    self.record(Ended(now, job.id, state, reason))
                    over.append(job)
                else:
                    self._enqueue(now, job)

    def _node_changed(self, now: float, node: int, reason: str = "") -> None:
        if (state := self._health.state(node)) != self.run_state.node_states[node]:
            self.record(NodeChanged(now, node, state, reason))
        self._reassess(now)

    def _reassess(self, now: float) -> None:
        """Fail the queued jobs that can no longer fit, and tell those that must wait for a node."""
        self._changed = True
        for kind in self._queue.reassess():
            if self._health.never(kind.shape):
                for job in self._queue.take(kind, len(kind.ids)):
                    self._end(Ended(now, job, "failed", kind.obstacle))
            else:
                for job in kind.ids:
                    if self._jobs[job].state == "queued":
                        self.record(Noted(now, job, kind.obstacle))
