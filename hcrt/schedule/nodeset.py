"""Sets of nodes as ints, in which bit number `node` is set for each member.

One shift and one AND then test every pair of neighbours at once, which is what makes it cheap to search
thousands of nodes for a free subcube.
"""

from collections.abc import Iterable
from functools import cache

from hcrt.topology.subcube import Subcube, bits

NodeSet = int


def node_set(nodes: Iterable[int]) -> NodeSet:
    result = 0
    for node in nodes:
        result |= 1 << node
    return result


def members(nodes: NodeSet) -> list[int]:
    return [node for node, digit in enumerate(reversed(f"{nodes:b}")) if digit == "1"]


def subcube_set(subcube: Subcube) -> NodeSet:
    result = 1
    for bit in bits(subcube.free):
        result |= result << bit
    return result << subcube.base


def union(subcubes: Iterable[Subcube]) -> NodeSet:
    """Return the nodes of disjoint subcubes."""
    return sum(map(subcube_set, subcubes))


def lowest(nodes: NodeSet) -> int:
    return (nodes & -nodes).bit_length() - 1


@cache
def lower_halves(dimension: int) -> dict[int, NodeSet]:
    """Return, for each address bit of a cube, the nodes in which it is 0."""
    every_bit = (1 << dimension) - 1
    return {bit: subcube_set(Subcube(0, every_bit ^ bit)) for bit in bits(every_bit)}
