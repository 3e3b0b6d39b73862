"""One node's view of the faults: each node reports the neighbours that it does not hear."""

from collections import Counter
from collections.abc import Callable

from hcrt.errors import Unreachable
from hcrt.fabric.frames import LinkReport
from hcrt.topology.disjoint import disjoint_paths
from hcrt.topology.faults import Faults, link
from hcrt.topology.network import Network
from hcrt.topology.routes import route


class LinkHealth:
    def __init__(self, network: Network, node: int, changed: Callable[[], None]) -> None:
        self.reports: dict[int, LinkReport] = {}
        self.digest = 0  # Equal at two nodes that know the same reports.
        self.declared_down: set[int] = set()
        self.age = 0  # Ticks since the view changed.
        self._network = network
        self._node = node
        self._changed = changed
        self._faults: Faults | None = Faults()
        self._routes: dict[int, list[int] | None] = {}
        self._disjoint: dict[int, list[list[int]]] = {}

    def report(self, silent: frozenset[int]) -> dict[int, LinkReport]:
        """Record this node's own finding, and return it as news if it is new."""
        own = self.reports.get(self._node, LinkReport(0, frozenset()))
        return self.learn({self._node: LinkReport(own.version + 1, silent)}) if silent != own.silent else {}

    def learn(self, reports: dict[int, LinkReport]) -> dict[int, LinkReport]:
        """Take in reports, and return those that were new."""
        news = {}
        for node, report in reports.items():
            known = self.reports.get(node)
            if known is None or known.version < report.version:
                self.digest ^= hash((node, report.version)) ^ (hash((node, known.version)) if known else 0)
                news[node] = self.reports[node] = report
        if news:
            self._invalidate()
        return news

    def declare(self, node: int, down: bool) -> None:
        (self.declared_down.add if down else self.declared_down.discard)(node)
        self._invalidate()

    def _invalidate(self) -> None:
        self.age = 0
        self._faults = None
        self._routes.clear()
        self._disjoint.clear()
        self._changed()

    @property
    def faults(self) -> Faults:
        """A link is down if either end says so, and another node is if all its links are."""
        if self._faults is None:
            links = {link(node, other) for node, report in self.reports.items() for other in report.silent}
            lost = Counter(end for ends in links for end in ends)
            isolated = {node for node, count in lost.items() if count == len(self._network.neighbours(node))}
            nodes = frozenset(isolated | self.declared_down) - {self._node}
            self._faults = Faults(nodes, frozenset(ends for ends in links if nodes.isdisjoint(ends)))
        return self._faults

    def route(self, target: int) -> list[int] | None:
        """Return the best route around the known faults, if there is any."""
        if target not in self._routes:
            try:
                self._routes[target] = route(self._network, self._node, target, self.faults)
            except Unreachable:
                self._routes[target] = None
        return self._routes[target]

    def disjoint_routes(self, target: int) -> list[list[int]]:
        if target not in self._disjoint:
            self._disjoint[target] = disjoint_paths(self._network, self._node, target, self.faults)
        return self._disjoint[target]
