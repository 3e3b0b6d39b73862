"""The life cycle of jobs. Events come in as calls; records and commands come out.

Nothing here reads a clock or touches a file, so the host and the trace simulator drive the same object.
After each round of events the driver calls `plan`, writes `take_records` to the journal, and then carries
out the commands. A report that comes late or twice is ignored.
"""

from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import Any, Literal

from hcrt.errors import Refused
from hcrt.schedule.checks import check_numbers, check_queue, shape_of
from hcrt.schedule.commands import Command, Gpus, Grant, Halt, Move, Placement
from hcrt.schedule.dependencies import Dependencies, dependents
from hcrt.schedule.dispatcher import Dispatcher
from hcrt.schedule.health import FROZEN_SECONDS, Health
from hcrt.schedule.loans import Loans
from hcrt.schedule.mover import FIRST_REST, LoopState, Mobility, Mover, Reports
from hcrt.schedule.nodeset import NodeSet, node_set
from hcrt.schedule.queue import Queue
from hcrt.schedule.records import (
    Adopted,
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
    def __init__(
        self,
        run_state: RunState,
        launched: Launched,
        batching: bool = True,
        *,
        same_launch: bool = False,
        awaits_machines: bool = False,
    ) -> None:
        """Take charge of a run, and queue its unfinished jobs.

        In the same launch, calls wait for their clients to send them again.
        """
        check_queue(launched.queue)
        self.run_state = run_state
        self._jobs = run_state.jobs
        self._records: list[Record] = []
        self.record(launched)
        assert run_state.network
        self.network = run_state.network
        self._space = space = Space(run_state.network, launched.allocator, launched.sites)
        self._health = Health(space, launched.time + FROZEN_SECONDS if awaits_machines else 0.0)
        self._queue = Queue(run_state.jobs, batching, self._health.obstacle)
        self._dependencies = Dependencies(run_state.jobs)
        self._loans = Loans(space, self._queue)
        self._withheld: set[int] = set()  # Queued jobs that a revision keeps from starting.
        self.mover = Mover(space, self.record)
        self._dispatcher = Dispatcher(run_state.jobs, space, self._queue, self.mover, launched, self.record)
        self._granted = self._dispatcher.granted
        self._same_launch = same_launch
        self._changed = True
        self._failures_left = inf
        self.warm = space.warm  # The driver keeps in it the `nodes` of grants that have a warm crew.
        self.next_plan_at: float | None = None
        unfinished = [job for job in run_state.jobs.values() if job.ended is None]
        # The calls whose pickles went with the last host.
        self._parked = {job.id for job in unfinished if isinstance(job.task, Call)}
        for job in unfinished:
            if job.id in self._parked and not same_launch:
                self._end(Ended(launched.time, job.id, "cancelled", "its call was lost with the last launch"))
            elif job.state == "queued" and not launched.continues:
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

    def is_in_use(self, nodes: NodeSet) -> bool:
        """Whether any of these nodes has a grant, or is part of a move."""
        targets = (transfer.target for move, _ in self.mover.moves.values() for transfer in move.transfers)
        taken = (*targets, *(grant.nodes for grant in self._space.grants.values()))
        return any(nodes & node_set(each) for each in taken)

    def plan(self, now: float) -> list[Command]:
        due = self.next_plan_at is not None and now >= self.next_plan_at
        if not (self._changed or due) or self.run_state.stopped:
            return []
        health, dispatcher, mover = self._health, self._dispatcher, self.mover
        mover.wake_at = inf
        if (health.frozen or health.short_until) and health.give_up(now):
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
        if dispatcher.claims or health.frozen or health.short_until:
            wake_at = min(wake_at, *health.deadlines, *(c.deadline for c in dispatcher.claims.values()))
        self.next_plan_at = None if wake_at == inf else wake_at
        self._changed = False
        commands, dispatcher.commands = dispatcher.commands, []
        return commands

    def limit_failures(self, most: int, since: float = inf) -> None:
        """Start nothing more, except what running jobs wait for, once so many have failed since then."""
        failed = (job for job in self._jobs.values() if job.state in ("failed", "timeout"))
        self._failures_left = most - sum((job.ended or 0) >= since for job in failed)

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

    # What a host does as it follows another.

    def adopt(
        self, now: float, like: int, jobs: list[int], nodes: tuple[int, ...], gpus: Gpus, is_over: bool
    ) -> Grant:
        """Grant these jobs the nodes where their workers are, or were. `like` is a job of their kind."""
        options = self._jobs[like].options
        shape, held = shape_of(options), node_set(nodes)
        if is_over:  # Others may have its nodes and supplies by now.
            shape, held = shape.without_supplies, 0
        placement = Placement(nodes, tuple(self.network.pieces(set(nodes))), held & ~self._space.busy)
        ends = (self._jobs[like].started or now) + (options.timeout or inf)
        grant = self._dispatcher.adopt(jobs, shape, placement, ends, gpus)
        grant.borrowed = placement.held != held or is_over
        for job in filter(self.run_state.running.__contains__, jobs):
            self.record(Adopted(now, job, nodes))
        return grant

    def end_takeover(self, now: float, lost: Mapping[int, str], begun: Collection[int]) -> None:
        """Queue all that was not adopted. Of those jobs, some have `lost` a node, and some had `begun`."""
        for job in map(self._jobs.__getitem__, sorted({*self.run_state.running, *begun})):
            if job.id in self._granted or job.ended is not None:
                continue
            if job.id in lost and not self._same_launch:  # A launch that is killed is no job's doing.
                self.record(Requeued(now, job.id, "its launch was lost", "interrupted"))
            elif job.id in lost:
                self._lose_node(now, job.id, lost[job.id])
            elif job.state != "queued":
                cause: Literal["interrupted", "unstarted"] = "interrupted" if job.id in begun else "unstarted"
                self.record(Requeued(now, job.id, "its host was lost as it started", cause))
            elif not job.attempts:  # Its log is to show where the next attempt begins.
                self.record(Started(now, job.id, ()))
                self.record(Requeued(now, job.id, "one of its nodes was lost", "node"))
        self._admit_anew(now)

    def repeat(self, now: float, job: int) -> None:
        """A call is done, but its client never got the result."""
        self.record(Requeued(now, job, "its result was lost with the host", "reopened"))
        self._parked.add(job)

    def unpark(self, now: float, jobs: Iterable[int]) -> None:
        """Their client has sent these calls again."""
        self._parked.difference_update(jobs)
        self._admit_anew(now)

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
        self.record(Submitted(now, job, task, options, context, parameters, None, parent, stream[0]))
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
            self._queue.shrink_batches(grant, self._space.usable.bit_count() // grant.shape.size)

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
            if self._lose_node(now, job, reason):
                grant.returning += (job,)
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
            state = None if job in self._parked else state  # Its call is needed to enter it again.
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

    def _lose_node(self, now: float, job: int, reason: str) -> bool:
        """Return whether the job is to run again."""
        if again := self._jobs[job].losses < MAX_LOSSES:
            self.record(Requeued(now, job, reason, "node"))
        else:
            self._end(Ended(now, job, "failed", f"{reason}; it had lost {MAX_LOSSES} nodes before"))
        return again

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
        if job.id in self._parked:
            return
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
