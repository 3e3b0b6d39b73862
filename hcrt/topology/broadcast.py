"""Trees along which one node's message reaches many, each exactly once."""

from collections.abc import Iterable

from hcrt.errors import Refused
from hcrt.topology.faults import Faults
from hcrt.topology.network import Network
from hcrt.topology.subcube import span


def _yoon_bit(node: int, free: int) -> int:
    """Return the bit that leads to a node's parent when the cube `free` is divided into Yoon's subcubes.

    The node is relative to the root. Each turn strips the bits that lead to the subcube that holds it.
    """
    while node & (node - 1):
        first, last = free & -free, 1 << (free.bit_length() - 1)
        if node == free:
            return last
        if not node & first:
            lowest = node & -node
            node, free = node ^ lowest, free & -(2 * lowest)
        elif not node & last:
            node, free = node ^ first, free ^ first ^ last
        else:
            highest_gap = 1 << ((free ^ node).bit_length() - 1)
            free &= (highest_gap - 1) ^ first
            node &= free
            if not node:
                return first
    return node


def _binomial_bit(node: int, free: int) -> int:
    return node & -node


_PARENT_BITS = {"yoon": _yoon_bit, "binomial": _binomial_bit}


def broadcast_tree(
    network: Network, root: int, members: Iterable[int], faults: Faults, kind: str = "yoon"
) -> dict[int, list[int]]:
    """Return the children of every node of a tree, those with the largest subtrees first.

    If the root and the members are a subcube, this is the tree that `kind` names, unless faults break it.
    Otherwise it is breadth first, passes through other nodes where it must, and leaves out the members
    that cannot be reached. Either way a member is as few hops from the root as it can be.
    """
    if kind not in _PARENT_BITS:
        raise Refused(f"unknown broadcast tree {kind!r}; choose yoon or binomial")
    wanted = {root, *members}
    parents = _named_tree(network, root, wanted, faults, kind) or _breadth_first(
        network, root, wanted, faults
    )

    children: dict[int, list[int]] = {root: []}
    weights = dict.fromkeys([root, *parents], 1)
    for node, parent in reversed(parents.items()):  # Children come before their parents.
        if node in wanted or node in children:
            children.setdefault(node, [])
            children.setdefault(parent, []).append(node)
            weights[parent] += weights[node]
    return {node: sorted(below, key=lambda n: (-weights[n], n)) for node, below in children.items()}


def _named_tree(network: Network, root: int, wanted: set[int], faults: Faults, kind: str) -> dict[int, int]:
    """Return each node's parent, parents first; or nothing if this tree cannot be used."""
    subcube = span(wanted)
    if subcube.size != len(wanted):
        return {}
    parent_bit = _PARENT_BITS[kind]
    parents = {
        root ^ at: root ^ at ^ parent_bit(at, subcube.free) for at in subcube._replace(base=0).nodes[1:]
    }
    usable = all(network.distance(*hop) == 1 and faults.allow(*hop[::-1]) for hop in parents.items())
    return parents if usable else {}


def _breadth_first(network: Network, root: int, wanted: set[int], faults: Faults) -> dict[int, int]:
    """Return each node's parent, parents first, as far out as the last member."""
    parents: dict[int, int] = {}
    missing = wanted - faults.nodes - {root}
    layer = [root]
    while layer and missing:
        following = []
        for node in sorted(layer, key=lambda node: node not in wanted):  # Spare other jobs' nodes.
            for neighbour in network.neighbours(node):
                if neighbour not in parents and neighbour != root and faults.allow(node, neighbour):
                    parents[neighbour] = node
                    following.append(neighbour)
        missing.difference_update(following)
        layer = following
    return parents
