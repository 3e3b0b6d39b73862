"""Keeps a client's further jobs in the queue while it has too many results that it has not taken.

Results are counted for each stream: one `map`, or all the other jobs of a client. Only the jobs behind those
results are held, so the one that the client waits for can always run.
"""

from dataclasses import dataclass

from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import StreamId
from hcrt.wire.budget import Budget


@dataclass
class _Count:
    weight: int = 0
    most: int = 0
    last: int = 0  # The latest job among them.
    is_held: bool = False


class UnreadResults:
    def __init__(self, scheduler: Scheduler, budget: Budget) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._counts: dict[StreamId, _Count] = {}

    def add(self, stream: StreamId, job: int, weight: int) -> None:
        count = self._counts.setdefault(stream, _Count())
        count.weight += weight
        count.last = max(count.last, job)
        # Results so large that the budget has no room for one from each node must not leave nodes idle.
        count.most = max(self._budget.size, weight * self._scheduler.network.size)
        if count.weight > count.most:
            count.is_held = True
            self._scheduler.hold_back(stream, count.last)

    def remove(self, stream: StreamId, weight: int) -> None:
        count = self._counts[stream]
        count.weight -= weight
        if count.is_held and count.weight <= count.most:
            count.is_held = False
            self._scheduler.hold_back(stream, None)
        if not count.weight:
            del self._counts[stream]

    def leave(self, client: int) -> None:
        for stream, count in list(self._counts.items()):
            if stream[0] == client:
                self.remove(stream, count.weight)
