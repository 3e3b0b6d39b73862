"""As many node-disjoint paths as exist: Yoon's where they apply, completed by max-flow.

The flow network is never built. Each node has two *sides*, its entrance `2 * node` and its exit
`2 * node + 1`, with room for one path between them; the paths found so far say which arcs are left.
"""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import pairwise

from hcrt.topology.faults import Faults
from hcrt.topology.network import Hypercube, Network
from hcrt.topology.yoon import yoon_paths

Hop = tuple[int, int]


def disjoint_paths(network: Network, source: int, target: int, faults: Faults) -> list[list[int]]:
    """Return the most paths that avoid the faults and share only their ends, shortest first."""
    if source in faults.nodes or target in faults.nodes:
        return []
    if source == target:
        return [[source]]

    def exits(node: int) -> list[int]:
        return [neighbour for neighbour in network.neighbours(node) if faults.allow(node, neighbour)]

    paths = yoon_paths(network, source, target, faults) if isinstance(network, Hypercube) else []
    possible = min(len(exits(source)), len(exits(target)))
    if len(paths) < possible:
        flow = {hop for path in paths for hop in pairwise(path)}
        for _ in range(possible - len(paths)):
            if not _augment(flow, source, target, exits, network.distance):
                break
        paths = _paths(flow, source, target)
    return sorted(paths, key=len)


def _paths(flow: set[Hop], source: int, target: int) -> list[list[int]]:
    following = dict(flow)
    paths = sorted([source, second] for first, second in flow if first == source)
    for path in paths:
        while path[-1] != target:
            path.append(following[path[-1]])
    return paths


def _augment(
    flow: set[Hop],
    source: int,
    target: int,
    exits: Callable[[int], list[int]],
    distance: Callable[[int, int], int],
) -> bool:
    """Make room for one more path in the flow, if there is any.

    A search starts from each end, and both make for one unused neighbour of the target, so they soon
    meet. When there is no room, the one on the small side of the cut soon runs out.
    """
    unused = [node for node in exits(target) if (node, target) not in flow]
    goal = min(unused, key=lambda node: distance(source, node))

    def search(start: int, hops: set[Hop], trail: dict[int, int]) -> Iterator[list[int]]:
        """Yield the new sides that each step reaches, and note in `trail` where they were reached from."""
        before = {b: a for a, b in hops}
        frontier = [(0, 0, 2 * start + 1)]
        while frontier:
            _, length, side = heappop(frontier)
            node = side >> 1
            if side & 1:
                sides = [2 * other for other in exits(node) if (node, other) not in hops and other != start]
                if node in before:
                    sides.append(side - 1)
            else:  # A node that a path holds can only be left backward along that path.
                sides = [2 * before.get(node, node) + 1]
            sides = [new for new in sides if new not in trail]
            for new in sides:
                trail[new] = side
                heappush(frontier, (distance(new >> 1, goal), length + 1, new))
            yield sides

    # The search from the target runs on the reversed flow, where entrances and exits change places.
    forward, backward = {2 * source + 1: -1}, {2 * target + 1: -1}
    searches = search(source, flow, forward), search(target, {(b, a) for a, b in flow}, backward)
    for ahead, behind in zip(*searches, strict=False):
        meetings = [side for side in ahead if side ^ 1 in backward]
        meetings += [side ^ 1 for side in behind if side ^ 1 in forward]
        if meetings:
            walks = [_retrace(forward, side)[::-1] + _retrace(backward, side ^ 1)[1:] for side in meetings]
            shortest = min(walks, key=len)
            for a, b in pairwise(shortest):
                if (b, a) in flow:
                    flow.remove((b, a))
                elif a != b:
                    flow.add((a, b))
            return True
    return False


def _retrace(trail: dict[int, int], side: int) -> list[int]:
    """Return the nodes from a side back to the start of its search."""
    nodes = []
    while side >= 0:
        nodes.append(side >> 1)
        side = trail[side]
    return nodes
