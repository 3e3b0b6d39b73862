"""Which jobs may pass the one at the head of the queue while it waits for nodes.

Where time limits tell when the head will start, this is EASY backfilling: a job may pass if it ends by
then, or takes only nodes that the head will not need. Where they do not, any job of the head's priority may
pass, but only while the head would be blocked anyway by its *elders*: the jobs without a limit that were
running when it came to the head. Elders only get fewer, so the passing stops and the head starts.
"""

from math import inf

from hcrt.schedule.commands import Grant, Shape
from hcrt.schedule.nodeset import NodeSet
from hcrt.schedule.space import Space


class Reservation:
    """When the head will start at the latest, and what it will need then."""

    def __init__(self, space: Space, head: Shape) -> None:
        self._head = head
        self.starts = inf
        self.spare = 0  # How many more nodes will be free by then than it needs.
        self.nodes: NodeSet = 0  # The very nodes, if not any will do.
        free, released = space.free, list[Grant]()
        for ends, grant_id in space.endings:
            released.append(grant := space.grants[grant_id])
            free |= grant.placement.held & space.unpromised
            spare = free.bit_count() - head.size
            if spare < 0:
                continue
            if not space.takes_any_nodes(head):
                placement = space.best(head, free, space.free_gpus(released) if head.gpus else ())
                if placement is None:
                    continue
                self.nodes = placement.held
            self.starts, self.spare = ends, spare
            return

    def ends_in_time(self, now: float, timeout: float | None) -> bool:
        return timeout is not None and now + timeout <= self.starts < inf

    def leaves_room(self, shape: Shape) -> bool:
        return shape.size <= self.spare and not (shape.gpus and self._head.gpus)
