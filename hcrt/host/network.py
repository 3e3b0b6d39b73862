"""Puts what the nodes say of the fabric in the journal, without flooding it."""

import time
from collections import Counter, defaultdict

from hcrt.fabric.control import ToNode
from hcrt.schedule.records import Faulted, Traffic
from hcrt.schedule.scheduler import Scheduler
from hcrt.topology.faults import link
from hcrt.wire.control import Beat, FaultView, Tally
from hcrt.wire.loop import Loop

_TRAFFIC_PERIOD = 5.0


class NetworkLog:
    def __init__(self, loop: Loop, scheduler: Scheduler, send: ToNode) -> None:
        self._loop = loop
        self._scheduler = scheduler
        self._run_state = scheduler.run_state
        self._send = send
        self._traffic: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._broken: dict[int, set[tuple[int, int]]] = {}  # By the node at one end.
        self.untallied: set[int] = set()

    def tally(self) -> None:
        """Ask for the traffic since the last beats, before the launch stops."""
        self.untallied = set(filter(self._run_state.is_up, self._scheduler.network.nodes))
        for node in self.untallied:
            self._send(node, Tally())

    def handle(self, node: int, event: Beat | FaultView) -> None:
        if isinstance(event, FaultView):
            # Only the word of a link's own ends counts: a node that is cut off knows nothing of the others.
            lost = set(event.nodes).intersection(self._scheduler.network.neighbours(node))
            self._broken[node] = {ends for ends in event.links if node in ends} | {
                link(node, n) for n in lost
            }
            self._record_faults()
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
        self._record_faults()

    def flush(self) -> None:
        while self._traffic:
            node, sent = self._traffic.popitem()
            self._scheduler.record(Traffic(time.time(), node, dict(sent)))

    def _record_faults(self) -> None:
        is_up = self._run_state.is_up  # The links of a node that is down are no further faults.
        links = {ends for broken in self._broken.values() for ends in broken if all(map(is_up, ends))}
        if links != self._run_state.faults:
            self._scheduler.record(Faulted(time.time(), tuple(sorted(links))))
