"""The nodes and links that are known to be down."""

from itertools import pairwise
from typing import NamedTuple


def link(a: int, b: int) -> tuple[int, int]:
    """Return the link between two nodes, lower end first."""
    return (a, b) if a < b else (b, a)


class Faults(NamedTuple):
    nodes: frozenset[int] = frozenset()
    links: frozenset[tuple[int, int]] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.nodes or self.links)

    def allow(self, node: int, neighbour: int) -> bool:
        """Tell whether a message at a node can enter its neighbour."""
        return neighbour not in self.nodes and not (self.links and link(node, neighbour) in self.links)

    def spare(self, path: list[int]) -> bool:
        """Tell whether every node and link of a path works."""
        return path[0] not in self.nodes and all(self.allow(a, b) for a, b in pairwise(path))
