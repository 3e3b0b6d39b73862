"""One route between two nodes."""

from heapq import heappop, heappush

from hcrt.errors import Unreachable
from hcrt.topology.faults import Faults
from hcrt.topology.network import Network


def route(network: Network, source: int, target: int, faults: Faults) -> list[int]:
    """Return the default route if it is clear, or else a shortest detour; both ends included.

    Raises:
        Unreachable: An end is down, or faults separate the two.
    """
    path = [source]
    while path[-1] != target:
        path.append(network.next_hop(path[-1], target))
    if not faults or faults.spare(path):
        return path
    for end in (source, target):
        if end in faults.nodes:
            raise Unreachable(f"node {network.name(end)} is down")
    return _detour(network, source, target, faults)


def _detour(network: Network, source: int, target: int, faults: Faults) -> list[int]:
    """Search by A*. Among equal estimates the nearest to the target goes first, so few nodes are seen."""
    previous: dict[int, int] = {}
    frontier = [(0, network.distance(source, target), source, source)]
    while frontier:
        estimate, left, node, before = heappop(frontier)
        if node in previous:
            continue
        previous[node] = before
        if node == target:
            path = [target]
            while path[-1] != source:
                path.append(previous[path[-1]])
            return path[::-1]
        for neighbour in network.neighbours(node):
            if neighbour not in previous and faults.allow(node, neighbour):
                then_left = network.distance(neighbour, target)
                heappush(frontier, (estimate - left + 1 + then_left, then_left, neighbour, node))
    raise Unreachable(f"faults cut every path from {network.name(source)} to {network.name(target)}")
