"""Turn the queue and the free nodes into grants."""

from collections.abc import Callable
from itertools import count, islice
from math import inf
from typing import NamedTuple

from hcrt.schedule.backfill import Head, Reservation
from hcrt.schedule.commands import Command, Gpus, Grant, Placement, Shape, Start
from hcrt.schedule.mover import Mover
from hcrt.schedule.nodeset import NodeSet
from hcrt.schedule.queue import Kind, Queue
from hcrt.schedule.records import Launched, Noted, Record
from hcrt.schedule.space import Space
from hcrt.schedule.state import JobEntry

BACKFILL_DEPTH = 256  # Kinds of job that are considered behind the head.
GRANTS_SEARCHED = 64  # The oldest, which end first.
TIMEOUT = 2.0  # Seconds that a job which could start split will wait for a subcube.


class Booking(NamedTuple):
    """A job that has left the queue, and starts once moves have cleared its nodes."""

    grant_id: int
    kind: Kind
    placement: Placement
    moves: list[int]
    deadline: float


class Dispatcher:
    def __init__(
        self,
        jobs: dict[int, JobEntry],
        space: Space,
        queue: Queue,
        mover: Mover,
        launched: Launched,
        record: Callable[[Record], None],
    ) -> None:
        self._jobs = jobs
        self._space = space
        self._queue = queue
        self._mover = mover
        self._backfill = launched.queue == "backfill"
        self._launched_at = launched.time
        self._record = record
        self._ids = count(1)
        self._let_down: set[int] = set()  # Jobs that waited for a move in vain, and will not again.
        self.head = Head(0.0, 0, 0.0, space, 0)  # The job that was last blocked there.
        self.claims: dict[int, Booking] = {}
        self.granted: dict[int, Grant] = {}  # By job.
        self.commands: list[Command] = []

    def dispatch(self, now: float) -> None:
        space, line = self._space, self._queue.line
        while line and space.free:
            if not self._start(now, line[-1][2], space.free):
                if self._backfill:
                    self._pass_head(now)
                return

    def lend(self, now: float, kind: Kind, placement: Placement) -> None:
        """Start a kind's first job on nodes that other grants hold."""
        batch = self._queue.take(kind, 1)
        self._grant(now, next(self._ids), kind, batch, placement)
        self.granted[batch[0]].borrowed = True

    def adopt(self, jobs: list[int], shape: Shape, placement: Placement, ends: float, gpus: Gpus) -> Grant:
        """Make a grant for workers that an earlier host has started."""
        grant = Grant(next(self._ids), jobs, shape, placement, ends, (False,), gpus)
        self.granted.update(dict.fromkeys(jobs, grant))
        self._space.hold(grant)
        return grant

    def drop_claims(self) -> None:
        self.claims.clear()
        self._promise()

    def settle_claims(self, now: float) -> list[JobEntry]:
        """Start the jobs whose nodes have been cleared, and return those that must queue again."""
        space, returning = self._space, []
        for job, claim in list(self.claims.items()):
            under_way = any(move in self._mover.moves for move in claim.moves)
            if under_way and now < claim.deadline and self._jobs[job].state == "queued":
                continue
            del self.claims[job]
            self._promise()
            if self._jobs[job].state != "queued":
                continue
            if claim.placement.held & ~space.free:
                self._let_down.add(job)
                self._record(Noted(now, job, ""))
                returning.append(self._jobs[job])
            else:
                self._grant(now, claim.grant_id, claim.kind, [job], claim.placement)
                self.head.recount_elders(space)
        return returning

    def _pass_head(self, now: float) -> None:
        space, line = self._space, self._queue.line
        first = line[-1][2]
        if self.head.job != first.ids[0]:
            queued_at = max(self._jobs[first.ids[0]].submitted, self._launched_at)
            self.head = Head(now, first.ids[0], queued_at, space, next(self._ids))
        reservation = blocked_anyway = None
        free_count, place = space.free.bit_count(), 2
        while free_count and place <= min(len(line), BACKFILL_DEPTH):
            kind = line[-place][2]
            place += 1
            if kind.shape.size > free_count:
                continue
            job, equal = self._jobs[kind.ids[0]], kind.priority == first.priority
            if blocked_anyway is None:
                blocked_anyway = not space.fits(first.shape, space.usable & ~self.head.elders)
            if equal and blocked_anyway:
                started = self._start(now, kind, space.free)
            else:
                reservation = reservation or Reservation(space, first.shape)
                gamble = equal and reservation.starts == inf and self.head.yields_to(now, job)
                started = self._start(now, kind, space.free) if gamble else self._pass(now, kind, reservation)
            if started:  # Another kind has taken this one's place in the line.
                free_count, place, reservation = space.free.bit_count(), place - 1, None

    def _pass(self, now: float, kind: Kind, reservation: Reservation) -> bool:
        """Start a kind's first job if that cannot delay the head."""
        free, evict = self._space.free, not reservation.nodes
        if reservation.ends_in_time(now, self._jobs[kind.ids[0]].options.timeout):
            return self._start(now, kind, free, evict, alone=True)
        return reservation.leaves_room(kind.shape) and self._start(
            now, kind, free & ~reservation.nodes, evict
        )

    def _start(self, now: float, kind: Kind, free: NodeSet, evict: bool = True, alone: bool = False) -> bool:
        """Give a kind's first jobs a free subcube; or else one that moves can clear; or else several."""
        space, shape = self._space, kind.shape
        size = shape.size
        if free.bit_count() < size:
            return False
        rooms = space.rooms(shape)
        placement = space.place(shape, free, rooms, False)
        if placement is None:
            if evict and self._mover.mobile and self._claim(now, kind, free):
                return True
            if not space.may_split(shape) or not (placement := space.place(shape, free, rooms, True)):
                return False
        last = space.last_with_gpus.get(shape) if shape.gpus and kind.reuses_crews and not shape.on else None
        if last and last.nodes in space.warm and not last.held & ~free:
            # On other nodes the job would get a new crew, and the one that has its GPU would have to go.
            placement = last if space.on_same_machines(last.nodes, placement.nodes) else placement
        elif kind.reuses_crews and placement.nodes not in space.warm and not shape.on:
            rivals, is_bound = space.warm_rivals(placement, free), space.is_bound(shape)
            if is_bound:
                rivals = (each for each in rivals if space.on_same_machines(each.nodes, placement.nodes))
            warm = next(rivals, None)
            if not (warm or is_bound) and size > 1 and self._is_worth_waiting(shape, placement, free):
                return False
            placement = warm or placement
        batch = self._queue.take(kind, 1) if alone else self._batch(kind)
        self._grant(now, next(self._ids), kind, batch, placement)
        return True

    def _is_worth_waiting(self, shape: Shape, cold: Placement, free: NodeSet) -> bool:
        """Batches of short jobs end before a new crew could start. Do they hold a better place than this?"""
        space, soon, is_split = self._space, free, len(cold.pieces) > shape.size.bit_count()
        if not (is_split or space.warm):
            return False
        for grant in islice(space.grants.values(), GRANTS_SEARCHED):
            if grant.kind[0] and grant.jobs and self._jobs[grant.jobs[0]].state == "queued":
                soon |= grant.placement.held & space.unpromised
        if is_split and (whole := space.place(shape, soon, (), False)):
            return bool(whole.held & ~free)
        return any(warm.held & cold.held for warm in space.warm_rivals(cold, soon))

    def _batch(self, kind: Kind) -> list[int]:
        """Take a fair share of a kind's jobs: nodes that are busy now will soon want theirs."""
        if kind.singly:
            kind.singly -= 1
            return self._queue.take(kind, 1)
        line, before = self._queue.line, inf
        if not self._backfill and len(line) > 1 and line[-2][0] == kind.priority:
            before = -line[-2][1]
        places = self._space.usable.bit_count() // kind.shape.size
        return self._queue.take(kind, min(kind.batch, -(-len(kind.ids) // places)), before)

    def _grant(self, now: float, grant_id: int, kind: Kind, batch: list[int], placement: Placement) -> None:
        grant = Grant(grant_id, batch, kind.shape, placement, inf, kind.key)
        jobs, granted, longest = self._jobs, self.granted, 0.0
        for job in batch:
            granted[job] = grant
            if (timeout := jobs[job].options.timeout or inf) > longest:
                longest = timeout
        grant.ends = now + longest
        self._space.hold(grant)
        # Queued jobs count too, or this one might take a GPU in the moment between two of them.
        if not grant.gpus and (self._queue.gpu_kinds or self._space.gpu_grants):
            grant.gpus = ((),) * kind.shape.ranks
        self.commands.append(Start(grant))

    def _claim(self, now: float, kind: Kind, free: NodeSet) -> bool:
        space, shape, job = self._space, kind.shape, self._jobs[kind.ids[0]]
        if shape.on or space.is_bound(shape):
            return False
        patience = inf
        if space.may_split(shape):
            # Other sizes come in pieces anyway, so a move gains them little.
            if shape.size.bit_count() > 1 or job.id in self._let_down:
                return False
            limit = job.options.timeout
            patience = TIMEOUT if limit is None else min(limit / 10, max(TIMEOUT, limit / 100))
        if not (room := self._mover.make_room(now, shape, free, patience)):
            return False
        moves = self._mover.start(now, room.places, f"making room for job {job.id}", awaited=True)
        self.commands += moves
        self._queue.take(kind, 1)
        deadline = now + 2 * room.seconds + 1 if patience < inf else inf
        self.claims[job.id] = Booking(
            next(self._ids), kind, room.placement, [move.id for move in moves], deadline
        )
        self._promise()
        leaving = ", ".join(str(transfer.job) for move in moves for transfer in move.transfers)
        place = space.network.describe(room.placement.nodes)
        self._record(Noted(now, job.id, f"{place} is being cleared for it by moving job {leaving}"))
        return True

    def _promise(self) -> None:
        self._space.promise("claims", sum(claim.placement.held for claim in self.claims.values()))
