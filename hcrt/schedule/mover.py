"""Migration: which jobs can move, when a move pays, and the moves that are under way.

Any job can change nodes within a machine while it runs on. Only one that is inside `hcrt.iterate` can go to
another machine, by its state.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

from hcrt.errors import Refused
from hcrt.schedule.allocators import Allocator
from hcrt.schedule.commands import Grant, Move, Placement, Shape, Transfer
from hcrt.schedule.nodeset import NodeSet, lowest, node_set, subcube_set, union
from hcrt.schedule.planner import MovePlan, Task, compaction, least_movement, likenesses
from hcrt.schedule.records import Moved, Moving, Record, Stayed
from hcrt.schedule.space import Space
from hcrt.topology.subcube import Subcube, node_mapping

HANDOVER_SECONDS = 0.01  # Allowed for a move within a machine.
BASE_PAUSE = 0.05  # Seconds that a move by state takes with no state at all.
FIRST_RATE = 200e6  # Bytes a second, until moves have been measured.
REST = 20  # After a move by state a job rests for this many pauses, so it spends under 5% of its time moving.
# A job outside `iterate` is not moved unasked until it has run this long. Most that are younger soon end.
FIRST_REST = 0.25
FIRST_BACKOFF = 5.0  # Seconds after a move that failed. Each further failure makes it four times as long.

Planner = Callable[[Allocator, NodeSet, Sequence[Task], int], MovePlan | None]
Places = list[tuple[Grant, Placement]]
Reports = dict[int, tuple[Sequence[Sequence[int]], int, float]]  # By job: paths, bytes and pause.


class LoopState(NamedTuple):
    """What it takes to move a job by its state."""

    size: int  # In bytes.
    step_seconds: float


class Mobility(NamedTuple):
    grant: Grant
    state: LoopState | None  # None outside `iterate`.
    ends: float
    embedded: bool  # Its ranks count on being neighbours.
    settled_at: float
    seconds_left: float  # As its loop says, or else as long again as it has run.


class Clearance(NamedTuple):
    """A place that moves could clear."""

    placement: Placement
    places: Places
    seconds: float


class Mover:
    def __init__(self, space: Space, record: Callable[[Record], None]) -> None:
        self._space = space
        self._record = record
        self._ids = count(1)
        self._bytes, self._seconds = FIRST_RATE * 0.1, 0.1  # Decaying sums over the moves so far.
        self.planner: Planner = least_movement
        self.mobile: dict[int, Mobility] = {}  # By job.
        self.moves: dict[int, tuple[Move, Places]] = {}
        self.moving: NodeSet = 0  # The sources and targets of those moves.
        self.wake_at = inf  # When a job that was wanted will have rested.

    def delay(self, state: LoopState) -> float:
        """Estimate the seconds until a state has left: the ranks must first agree on a step and reach it."""
        return 2 * state.step_seconds + BASE_PAUSE + state.size * self._seconds / self._bytes

    def make_room(self, now: float, shape: Shape, free: NodeSet, patience: float) -> Clearance | None:
        """Find moves that free a whole grant within `patience` seconds, and that pay."""
        space = self._space
        if free.bit_count() < sum(1 << dimension for dimension in space.allocator.dimensions(shape.size)):
            return None
        rested = [each for each in self.mobile.values() if self._rested(now, each)]
        handovers = dict.fromkeys(rested, HANDOVER_SECONDS)
        # A job that has only one machine keeps to it, and so is never entered again unasked.
        spanning = {
            each: self.delay(each.state)
            for each in rested
            if each.state and not space.is_bound(each.grant.shape) and self._spans_machines(each.grant)
        }
        for choices in (handovers, spanning):
            # A job that is about to end frees its nodes as soon, and for nothing.
            delays = {
                each.grant: delay
                for each, delay in choices.items()
                if delay <= patience and now + 2 * delay < each.ends
            }
            grants, tasks = self._tasks(list(delays), anywhere=choices is spanning)
            if tasks and (plan := self.planner(space.allocator, free, tasks, shape.size)):
                places = self._places(grants, tasks, plan.targets)
                seconds = max((delays[grant] for grant, _ in places), default=0.0)
                return Clearance(space.placement(plan.granted, shape), places, seconds)
        return None

    def gather(self, now: float) -> list[Move]:
        """Bring each job that had to span machines onto one, if a gain of 5% would repay the move."""
        space, moves = self._space, []
        for mobility in self.mobile.values():
            grant, state = mobility.grant, mobility.state
            # A loop's first report, of zeros, says nothing yet of what a move would take.
            if not (state and any(state) and self._spans_machines(grant) and self._can_move(grant)):
                continue
            reach, size = self._reach(grant), len(grant.nodes)
            rooms = [room for machine in space.machines if (room := reach & machine).bit_count() >= size]
            if (
                not rooms
                or grant.shape.on
                or grant.was_sent
                or space.is_bound(grant.shape)
                or self._lends(grant)
            ):
                continue
            if mobility.seconds_left < REST * self.delay(state) or not self._rested(now, mobility):
                continue
            places = (self._relocate(grant, room, None, True) for room in rooms)
            harm = partial(self._harm, grant.placement)
            place = min(filter(None, places), key=harm, default=None)
            if place and not (mobility.embedded and harm(place)[1]):
                moves += self.start(now, [(grant, place)], "bringing it onto one machine")
        return moves

    def compact(self, now: float) -> list[Move]:
        grants, tasks = self._tasks([mobility.grant for mobility in self.mobile.values()], anywhere=False)
        targets = compaction(self._space.allocator, self._space.free, tasks)
        return self.start(now, self._places(grants, tasks, targets), "compacting the cube", asked=True)

    def migrate(self, now: float, grant: Grant, to: str | None) -> Move:
        space, job, by_state = self._space, grant.jobs[0], self._has_state(grant)
        if to is None:
            # Free nodes are best, but a subcube that overlaps its own is better than a split.
            overlapping = (self._reach(grant) & ~(1 << node) for node in (grant.nodes[0], grant.nodes[-1]))
            choices = (self._relocate(grant, free, None, by_state) for free in (space.free, *overlapping))
            placement = min(filter(None, choices), key=partial(self._harm, grant.placement), default=None)
            if placement is None:
                where = "" if by_state or len(space.machines) == 1 else " on its machine"
                raise Refused(
                    f"no other place is free for job {job}{where}; try again when more nodes are free"
                )
        else:
            if obstacle := space.obstacle(grant.shape.without_supplies._replace(on=to), space.usable):
                raise Refused(f"job {job} cannot move to {to}: {obstacle}")
            if (placement := self._relocate(grant, self._reach(grant), to, by_state)) is None:
                raise Refused(f"job {job} cannot move to {to}: {self._why_not(grant, to)}")
            if placement.held == grant.placement.held or placement.nodes == grant.nodes:
                raise Refused(f"job {job} is already on {to}; name another subcube")
        grant.was_sent = True
        return self.start(now, [(grant, placement)], "as asked", asked=True)[0]

    def evacuate(self, now: float, drained: NodeSet) -> list[Move]:
        """Move what can be moved off drained nodes: within its machine if there is room."""
        moves = []
        for mobility in self.mobile.values():
            grant = mobility.grant
            if not (nodes := node_set(grant.nodes) & drained) or not self._can_move(grant):
                continue
            if grant.failed_moves and not self._rested(now, mobility):
                continue
            relocate = partial(self._relocate, grant, self._reach(grant), None)
            if placement := relocate(False) or (relocate(True) if self._has_state(grant) else None):
                reason = f"draining node {self._space.network.name(lowest(nodes))}"
                moves += self.start(now, [(grant, placement)], reason)
        return moves

    def start(
        self, now: float, places: Places, reason: str, awaited: bool = False, asked: bool = False
    ) -> list[Move]:
        """Begin moves: one for each group of jobs that take each other's nodes.

        A group goes by its state if it must, or if the user has `asked` and each of its jobs has one.
        """
        groups: list[tuple[NodeSet, Places]] = []
        for grant, placement in places:
            nodes, group = grant.placement.held | placement.held, [(grant, placement)]
            for other in [other for other in groups if other[0] & nodes]:
                groups.remove(other)
                nodes, group = nodes | other[0], other[1] + group
            groups.append((nodes, group))
        moves = []
        for nodes, group in groups:
            transfers = tuple(Transfer(grant, grant.jobs[0], grant.nodes, to.nodes) for grant, to in group)
            stay = all(self._space.on_same_machines(each.source, each.target) for each in transfers)
            by_state = not stay or (asked and all(self._has_state(grant) for grant, _ in group))
            move = Move(next(self._ids), transfers, reason, awaited, by_state)
            self.moves[move.id] = move, group
            self.moving |= nodes
            for transfer in transfers:
                transfer.grant.moving = True
                self._record(Moving(now, transfer.job, transfer.target, reason))
            moves.append(move)
        self._space.promise("moves", self.moving)
        return moves

    def moved(self, now: float, move_id: int, reports: Reports) -> None:
        move, places = self._close(move_id)
        self._space.shift([place for place in places if place[0].id in self._space.grants])
        for transfer in move.transfers:
            paths, size, pause = reports.get(transfer.job, ((), 0, 0.0))
            grant = transfer.grant
            grant.failed_moves, grant.rests_until = 0, now + REST * max(pause, BASE_PAUSE) * move.by_state
            if transfer.job in grant.jobs:
                self._record(Moved(now, transfer.job, transfer.target, tuple(map(tuple, paths)), size, pause))
            # The pause of a small state is all overhead, and says nothing about the rate.
            if move.by_state and size >= 1 << 20:
                self._bytes = self._bytes / 2 + size
                self._seconds = self._seconds / 2 + max(pause - BASE_PAUSE, pause / 2)

    def failed(self, now: float, move_id: int, reason: str) -> None:
        for transfer in self._close(move_id)[0].transfers:
            grant = transfer.grant
            grant.rests_until = now + FIRST_BACKOFF * 4 ** min(grant.failed_moves, 10)
            grant.failed_moves += 1
            if transfer.job in grant.jobs:
                self._record(Stayed(now, transfer.job, reason))

    def involving(self, node: int) -> list[Move]:
        """Return the moves under way that a node is a source or a target of."""
        moves = (move for move, _ in self.moves.values())
        return [move for move in moves if any(node in each.source + each.target for each in move.transfers)]

    def _close(self, move_id: int) -> tuple[Move, Places]:
        move, places = self.moves.pop(move_id)
        for grant, placement in places:
            grant.moving = False
            self.moving &= ~(grant.placement.held | placement.held)
        self._space.promise("moves", self.moving)
        return move, places

    def _rested(self, now: float, mobility: Mobility) -> bool:
        until = max(mobility.grant.rests_until, mobility.settled_at)
        if now < until:
            self.wake_at = min(self.wake_at, until)
        return now >= until

    def _can_move(self, grant: Grant) -> bool:
        return len(grant.jobs) == 1 and not grant.moving

    def _lends(self, grant: Grant) -> bool:
        others = self._space.grants.values()
        return any(other.borrowed and other.placement.held & grant.placement.held for other in others)

    def _has_state(self, grant: Grant) -> bool:
        """Whether a job can move by its state. Its GPUs and its claim on memory could not go along."""
        return self.mobile[grant.jobs[0]].state is not None and not grant.shape.needs_supplies

    def _spans_machines(self, grant: Grant) -> bool:
        return not self._space.is_on_one_machine(grant.placement.held)

    def _why_not(self, grant: Grant, to: str) -> str:
        space = self._space
        if not self._has_state(grant) and not space.place_alike(grant.nodes, space.region(to)):
            held = "GPUs" if grant.shape.gpus else "memory" * bool(grant.shape.memory)
            why = f"holds {held}" if held else "is not inside hcrt.iterate"
            return f"it {why}, so it cannot change machines; `hcrt nodes` shows each node's machine"
        taken = space.region(to) & ~self._reach(grant)
        return f"node {space.network.name(lowest(taken))} is in use; name a free subcube"

    def _reach(self, grant: Grant) -> NodeSet:
        return self._space.free | grant.placement.held & self._space.unpromised

    def _tasks(self, grants: list[Grant], anywhere: bool) -> tuple[list[Grant], list[Task]]:
        """List the subcubes that a planner may move, and the grant of each."""
        space, owners, tasks = self._space, [], []
        lent = node_set(node for grant in space.grants.values() if grant.borrowed for node in grant.nodes)
        for grant in grants:
            pieces = grant.placement.pieces
            if not self._can_move(grant) or grant.placement.held & (lent | ~space.unpromised):
                continue
            # Planners place each piece by itself, which would part the neighbours of an embedding.
            if len(pieces) > 1 and self.mobile[grant.jobs[0]].embedded:
                continue
            for piece in pieces:
                if anywhere or space.is_on_one_machine(subcube_set(piece)):
                    owners.append(grant)
                    tasks.append(Task(piece, -1 if anywhere else space.machine_around(subcube_set(piece))))
        return owners, tasks

    def _places(self, grants: list[Grant], tasks: list[Task], targets: dict[int, Subcube]) -> Places:
        moved = {tasks[index].subcube: target for index, target in targets.items()}
        return [
            (grant, _carried(grant.placement, [moved.get(piece, piece) for piece in grant.placement.pieces]))
            for grant in dict.fromkeys(grants[index] for index in sorted(targets))
        ]

    def _relocate(self, grant: Grant, free: NodeSet, on: str | None, anywhere: bool) -> Placement | None:
        space, old, shape = self._space, grant.placement, grant.shape.without_supplies._replace(on=on)
        if not anywhere:
            if self._spans_machines(grant):
                return space.place_alike(old.nodes, free & (space.region(on) if on else free))
            free &= space.machine_around(old.held)
        new = space.best(shape, free, ())
        if new is None or (anywhere and space.is_bound(shape)):
            return new
        # With other pieces there is no mapping to follow, and the ranks take their nodes as at a start.
        alike = [piece.dimension for piece in old.pieces] == [piece.dimension for piece in new.pieces]
        choices = [_carried(old, new.pieces) if alike else new]
        if len(old.pieces) > 1:
            room = free & space.machine_around(new.held) & (space.region(on) if on else free)
            choices += [_carried(old, pieces) for pieces in likenesses(space.allocator, room, old.pieces)]
        return min(choices, key=partial(self._harm, old))

    def _harm(self, old: Placement, new: Placement) -> tuple[int, int]:
        """Count a place's pieces, and the neighbours that a move to it would part."""
        neighbours, images = self._space.network.neighbours, dict(zip(old.nodes, new.nodes, strict=True))
        kept = (
            images[near] in neighbours(image)
            for node, image in images.items()
            for near in neighbours(node)
            if near in images
        )
        return len(new.pieces), list(kept).count(False)


def _carried(old: Placement, pieces: Sequence[Subcube]) -> Placement:
    """Carry each piece to its successor by Theorem 4's mapping. Every module keeps its rank."""
    mapping: dict[int, int] = {}
    for source, target in zip(old.pieces, pieces, strict=True):
        mapping |= node_mapping(source, target)
    return Placement(tuple(mapping[node] for node in old.nodes), tuple(pieces), union(pieces))
