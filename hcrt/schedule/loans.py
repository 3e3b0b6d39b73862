"""Runs the jobs that a job submits on that parent's own nodes, when the queue has not placed them.

Parents that fill the cube and wait for their children would otherwise wait for ever. A node is lent while
every job on it has an unfinished child, so children may be parents in turn. A borrower's grant holds only
those of its nodes that were free.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from msgspec.structs import replace

from hcrt.schedule.commands import Placement
from hcrt.schedule.nodeset import NodeSet, node_set
from hcrt.schedule.queue import Kind, Queue
from hcrt.schedule.space import Space
from hcrt.schedule.state import JobEntry


class Loans:
    def __init__(self, space: Space, queue: Queue) -> None:
        self._space = space
        self._queue = queue
        self._children: defaultdict[int, deque[JobEntry]] = defaultdict(deque)  # By parent.
        self.kinds: dict[tuple[object, ...], None] = {}  # The keys of the kinds that children are queued in.

    def queued(self, child: JobEntry, kind: Kind) -> None:
        self._children[child.parent].append(child)
        self.kinds[kind.key] = None

    def offers(self) -> Iterator[tuple[Kind, Placement | None]]:
        """Yield a place for the first job of a kind, which the caller must take out of the queue.

        The place is None if the job can never start, as the parents that wait hold what it needs.
        """
        space = self._space
        nodes, all_wait = self._lendable()
        for key in list(self.kinds):
            while (kind := self._queue.kinds.get(key)) and kind.is_in_line:
                if place := space.best(kind.shape, nodes, space.rooms(kind.shape)):
                    nodes, all_wait = nodes & ~place.held, False
                    yield kind, replace(place, held=place.held & space.free)
                elif all_wait and kind.shape.needs_supplies and nodes == space.usable:
                    yield kind, None
                else:
                    break
            if not kind:
                del self.kinds[key]

    def _lendable(self) -> tuple[NodeSet, bool]:
        """Return the nodes that are free or only wait, and whether no job does anything else."""
        working = 0
        for grant in self._space.grants.values():
            if not (grant.jobs and self._waits(grant.jobs[0])):
                working |= grant.placement.held | node_set(grant.nodes)
        return self._space.unpromised & ~working, not working

    def _waits(self, job: int) -> bool:
        children = self._children.get(job)
        while children and children[0].ended is not None:
            children.popleft()
        return bool(children)
