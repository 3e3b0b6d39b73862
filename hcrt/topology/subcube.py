"""Gray positions, subcubes, and Chen and Shin's rules for moving between them.

Bits are numbered from 0 at the right. A *mask* is an int that stands for the set of its one bits.
"""

from collections.abc import Iterable
from typing import NamedTuple


def gray(position: int) -> int:
    """Return the node at a position of the reflected Gray code."""
    return position ^ (position >> 1)


def position(node: int) -> int:
    """Return the Gray position of a node: the inverse of `gray`."""
    shift = 1
    while higher := node >> shift:
        node ^= higher
        shift <<= 1
    return node


def bits(mask: int) -> list[int]:
    """Return a mask's one bits, each as a mask of its own, lowest first."""
    return [1 << index for index in range(mask.bit_length()) if mask >> index & 1]


class Subcube(NamedTuple):
    """The nodes that agree with `base` outside the mask `free`. The free bits of `base` are 0."""

    base: int
    free: int

    @property
    def dimension(self) -> int:
        return self.free.bit_count()

    @property
    def size(self) -> int:
        return 1 << self.free.bit_count()

    @property
    def nodes(self) -> tuple[int, ...]:
        """The nodes in ascending order, so that indexes are addresses within the subcube."""
        nodes = [self.base]
        for bit in bits(self.free):
            nodes += [node | bit for node in nodes]
        return tuple(nodes)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, int) and node & ~self.free == self.base


def span(nodes: Iterable[int]) -> Subcube:
    """Return the smallest subcube that holds the nodes, of which there is at least one."""
    first, *others = nodes
    free = 0
    for node in others:
        free |= node ^ first
    return Subcube(first & ~free, free)


def cover(nodes: Iterable[int]) -> list[Subcube]:
    """Return few disjoint subcubes that make up exactly these nodes, largest first.

    If one or two are enough, that is how many there are.
    """
    chosen = set(nodes)
    if not chosen:
        return []
    whole = span(chosen)
    if whole.size == len(chosen):
        return [whole]

    def halves(bit: int) -> list[list[int]]:
        return [[node for node in chosen if node & bit == side] for side in (0, bit)]

    def harm(bit: int) -> int:
        """The cut that parts the fewest neighbours is the least likely to go through a subcube."""
        if all(span(half).size == len(half) for half in halves(bit)):
            return -1
        return sum(node ^ bit in chosen for node in chosen)

    cut = min(reversed(bits(whole.free)), key=harm)
    pieces = [piece for half in halves(cut) for piece in cover(half)]
    return sorted(pieces, key=lambda piece: (-piece.dimension, piece.base))


def moving_distance(source: Subcube, target: Subcube) -> int:
    """Return the hops that each module takes between two subcubes of one size (Theorem 4)."""
    opposite = (source.base ^ target.base) & ~(source.free | target.free)
    return opposite.bit_count() + (source.free & ~target.free).bit_count()


def node_mapping(source: Subcube, target: Subcube) -> dict[int, int]:
    """Map a subcube onto another of its size with the fewest hops in all (Theorem 4).

    Every node is `moving_distance` from its image, and neighbours have neighbouring images.
    """
    pairs = list(zip(bits(target.free & ~source.free), bits(source.free & ~target.free), strict=True))
    mapping = {}
    for node in source.nodes:
        image = target.base | (node & target.free)
        for freed, fixed in pairs:
            if not (node ^ image) & fixed:  # Exactly one bit of each pair flips.
                image ^= freed
        mapping[node] = image
    return mapping


def sdf_hop(node: int, target: int) -> int:
    """Return the next node of the shortest deadlock-free route to another node (algorithm A2).

    The route is monotone in Gray position, so it never leaves an incomplete hypercube.
    """
    differing = node ^ target
    highest = 1 << (differing.bit_length() - 1)
    if differing == highest:
        return target
    second = 1 << ((differing ^ highest).bit_length() - 1)
    between = node & (highest - second)
    return node ^ (highest if between.bit_count() & 1 else second)
