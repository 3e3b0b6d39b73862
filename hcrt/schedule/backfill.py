"""Which jobs may pass the one at the head of the queue while it waits for nodes.

Where time limits tell when the head will start, this is EASY backfilling: a job may pass if it ends by
then, or takes only nodes that the head will not need. Where they do not, passing is a gamble, which a job
of the head's priority may take in two cases. Both run out, so the head always starts.

- The head is blocked anyway by its *elders*: the jobs without a limit that were running when it came to
  the head. Elders only get fewer.
- The head is within its *grace*, a share of the time that it had waited by then, and the other job has
  waited nearly as long. Draining the cube for each wide job of a long backlog would waste much more.
"""

from math import inf

from hcrt.schedule.commands import Grant, Shape
from hcrt.schedule.nodeset import NodeSet
from hcrt.schedule.space import Space
from hcrt.schedule.state import JobEntry

GRACE = 0.25


class Head:
    """A job that is blocked at the head of the queue."""

    def __init__(self, now: float, job: int, queued_at: float, space: Space, next_grant: int) -> None:
        self.job = job
        self.elders: NodeSet = space.unlimited
        self._next_grant = next_grant
        grace = GRACE * (now - queued_at)
        self._grace_ends = now + grace
        self._peers_until = queued_at + grace

    def recount_elders(self, space: Space) -> None:
        older = (grant for grant in space.grants.values() if grant.id < self._next_grant)
        self.elders = sum(grant.placement.held for grant in older) & space.unlimited

    def yields_to(self, now: float, job: JobEntry) -> bool:
        return now < self._grace_ends and job.submitted <= self._peers_until


class Reservation:
    """When the head will start at the latest, and what it will need then."""

    def __init__(self, space: Space, head: Shape) -> None:
        self._head = head
        self.starts = inf
        self.spare = 0  # How many more nodes will be free by then than it needs.
        self.nodes: NodeSet = 0  # The very nodes, if not any will do.
        self._spare_memory = inf
        free, released = space.free, list[Grant]()
        for ends, grant_id in space.endings:
            released.append(grant := space.grants[grant_id])
            free |= grant.placement.held & space.unpromised
            spare = free.bit_count() - head.size
            if spare < 0:
                continue
            if not space.takes_any_nodes(head):
                placement = space.best(head, free, space.rooms(head, released))
                if placement is None:
                    continue
                self.nodes = placement.held
                if head.memory:
                    self._spare_memory = space.spare_memory(head, placement, released)
            self.starts, self.spare = ends, spare
            return

    def ends_in_time(self, now: float, timeout: float | None) -> bool:
        return timeout is not None and now + timeout <= self.starts < inf

    def leaves_room(self, shape: Shape) -> bool:
        return shape.size <= self.spare and not self._would_take_supplies(shape)

    def _would_take_supplies(self, shape: Shape) -> bool:
        """Might a job leave the head too little memory, or GPUs, on whichever machine it goes to?"""
        return bool(shape.gpus and self._head.gpus) or shape.ranks * shape.memory > self._spare_memory
