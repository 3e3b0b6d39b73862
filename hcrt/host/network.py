"""Puts what the nodes say of the fabric in the journal, and tells them of losses, without flooding either."""

import time
from collections import Counter, defaultdict

from hcrt.fabric.control import ToNode
from hcrt.schedule.records import Faulted, Traffic
from hcrt.schedule.scheduler import Scheduler
from hcrt.topology.faults import link
from hcrt.wire.control import Beat, FaultView, NodeNews, Tally
from hcrt.wire.loop import Loop, Timer

_TRAFFIC_PERIOD = 5.0
_FAULTS_DELAY = 0.05  # Each record lists all the faults, so those that are found together should share one.


class NetworkLog:
    def __init__(self, loop: Loop, scheduler: Scheduler, send: ToNode) -> None:
        self._loop = loop
        self._scheduler = scheduler
        self._run_state = scheduler.run_state
        self._send = send
        self._traffic: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._broken: dict[int, set[tuple[int, int]]] = {}  # By the node at one end.
        self._timer: Timer | None = None
        self.untallied: set[int] = set()
        self.news: list[NodeNews] = []

    def tally(self) -> None:
        """Ask for the traffic since the last beats, before the launch stops."""
        self.untallied = set(filter(self._run_state.is_up, self._scheduler.network.nodes))
        for node in self.untallied:
            self._send(node, Tally())

    def handle(self, node: int, event: Beat | FaultView) -> None:
        if isinstance(event, FaultView):
            self._broken[node] = {link(node, neighbour) for neighbour in event.neighbours}
            self._record_soon()
            return
        if event.last:
            self.untallied.discard(node)
        if event.sent:
            if not self._traffic:
                self._loop.after(_TRAFFIC_PERIOD, self.flush)
            self._traffic[node].update(event.sent)

    def lose(self, node: int) -> None:
        self._broken.pop(node, None)
        self.untallied.discard(node)
        self._record_soon()

    def announce(self, node: int, up: bool, for_good: bool = False) -> None:
        """Add to the news for all nodes. Those that go in one round, as a machine's do, share a message."""
        if not self.news or (self.news[-1].up, self.news[-1].for_good) != (up, for_good):
            self.news.append(NodeNews([], up, for_good))
        self.news[-1].nodes.append(node)

    def spread_news(self) -> None:
        for news in self.news:
            for node in self._scheduler.network.nodes:
                if news.up or news.nodes != [node]:
                    self._send(node, news)
        self.news.clear()

    def flush(self) -> None:
        self._record_faults()
        while self._traffic:
            node, sent = self._traffic.popitem()
            self._scheduler.record(Traffic(time.time(), node, dict(sent)))

    def _record_soon(self) -> None:
        self._timer = self._timer or self._loop.after(_FAULTS_DELAY, self._record_faults)

    def _record_faults(self) -> None:
        self._timer = None
        is_up = self._run_state.is_up  # The links of a node that is down are no further faults.
        links = {ends for broken in self._broken.values() for ends in broken if all(map(is_up, ends))}
        if links != self._run_state.faults:
            self._scheduler.record(Faulted(time.time(), tuple(sorted(links))))
