"""Keeps a client's further jobs in the queue while it has too many results that it has not taken.

Results are counted for each stream: one `map`, or all the other jobs of a client. Only the jobs behind the
first such result are held, so the one that the client waits for can always run.
"""

from dataclasses import dataclass, field
from heapq import heappop, heappush

from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import StreamId
from hcrt.wire.budget import Budget


@dataclass
class _Count:
    weight: int = 0
    most: int = 0
    results: list[tuple[int, int]] = field(default_factory=list)  # A heap of jobs, with their weights.
    limit: int | None = None  # The last job that may start.


class UnreadResults:
    def __init__(self, scheduler: Scheduler, budget: Budget) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._counts: dict[StreamId, _Count] = {}

    def add(self, stream: StreamId, job: int, weight: int) -> None:
        count = self._counts.setdefault(stream, _Count())
        count.weight += weight
        heappush(count.results, (job, weight))
        # Results so large that the budget has no room for one from each node must not leave nodes idle.
        count.most = max(self._budget.size, weight * self._scheduler.network.size)
        self._review(stream, count)

    def remove(self, stream: StreamId, weight: int) -> None:
        count = self._counts.setdefault(stream, _Count())
        weight = min(weight, count.weight)  # The rest is of results that an earlier host has sent.
        count.weight -= weight
        while weight:  # A map's results are taken in order. For other jobs the order does not matter.
            job, whole = heappop(count.results)
            if whole > weight:
                heappush(count.results, (job, whole - weight))
            weight -= min(whole, weight)
        self._review(stream, count)
        if not count.weight:
            del self._counts[stream]

    def leave(self, client: int) -> None:
        for stream, count in list(self._counts.items()):
            if stream[0] == client:
                self.remove(stream, count.weight)

    def _review(self, stream: StreamId, count: _Count) -> None:
        if (limit := count.results[0][0] if count.weight > count.most else None) != count.limit:
            count.limit = limit
            self._scheduler.hold_back(stream, limit)
