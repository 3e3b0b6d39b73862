"""Meertens' families of networks, which hcrt measures and draws but does not run on."""

from collections import Counter
from typing import NamedTuple

from hcrt.errors import Refused
from hcrt.topology.faults import link
from hcrt.topology.network import KINDS, Network, check_dimension, numbers, parse_network
from hcrt.topology.permutation import rotate

MAX_LISTED_NODES = 1 << 14
MAX_OFFSETS = 16


class Listed(NamedTuple):
    """A network of the nodes 0..size-1 that is given by a list of its links."""

    spec: str
    size: int
    links: list[tuple[int, int]]
    diameter: int
    shifts: int  # Enough for any permutation.
    width: int = 0  # The bits of an address, if nodes have addresses and not just numbers.

    def name(self, node: int) -> str:
        return f"{node:0{self.width}b}" if self.width else str(node)


def parse_any(spec: str, size: int | None) -> Network | Listed:
    """Build a network that hcrt runs on, or `shuffle-exchange:D`, or `recurrent:OFFSETS:D`."""
    kind, *fields = spec.split(":")
    match kind, [numbers(field, ",") for field in fields]:
        case "shuffle-exchange", [[dimension]] if dimension:
            return _shuffle_exchange(spec, check_dimension(spec, dimension))
        case "recurrent", [offsets, [depth]] if 2 <= len(offsets) <= MAX_OFFSETS and min(offsets) == 1:
            return _recurrent(spec, sorted(offsets), check_dimension(spec, depth))
        case "shuffle-exchange", _:
            raise Refused(f"{spec!r} needs a dimension of 1 or more, as in shuffle-exchange:4")
        case "recurrent", _:
            raise Refused(
                f"{spec!r} needs 2 to {MAX_OFFSETS} offsets, the smallest of them 1, and then a depth, "
                "as in recurrent:1,2:8"
            )
    if kind not in ("hypercube", "torus-cube", "tree-cube"):
        raise Refused(f"unknown topology {spec!r}; write {KINDS}, shuffle-exchange:D or recurrent:OFFSETS:D")
    return parse_network(spec, size if spec == "hypercube" else None)


def _check_size(spec: str, size: int) -> int:
    if size > MAX_LISTED_NODES:
        raise Refused(f"{spec} has more than {MAX_LISTED_NODES:,} nodes; choose a smaller D")
    return size


def _shuffle_exchange(spec: str, dimension: int) -> Listed:
    size = _check_size(spec, 1 << dimension)
    lines = ((node, other) for node in range(size) for other in (node ^ 1, rotate(node, 1, dimension)))
    links = sorted({link(a, b) for a, b in lines if a != b})
    return Listed(spec, size, links, diameter=2 * dimension - 1, shifts=4 * dimension - 3, width=dimension)


def _recurrent(spec: str, offsets: list[int], depth: int) -> Listed:
    import networkx

    size = _check_size(spec, recurrent_sizes(offsets, depth)[-1])
    if size == 1:
        return Listed(spec, 1, [], diameter=0, shifts=0)
    links = recurrent_links(offsets, depth)
    diameter = networkx.diameter(networkx.Graph(links), usebounds=True)
    # Swaps along a spanning tree carry out any permutation in fewer than three rounds for each node.
    return Listed(spec, size, links, diameter, shifts=3 * size - 1)


def recurrent_sizes(offsets: list[int], depth: int) -> list[int]:
    """Return the sizes of a family's members 0..depth."""
    sizes = [1]
    for level in range(1, depth + 1):
        sizes.append(sum(sizes[level - offset] for offset in offsets if offset <= level))
    return sizes


def recurrent_links(offsets: list[int], depth: int) -> list[tuple[int, int]]:
    """Build each member from one copy of an earlier member for each offset, joined in a ring.

    The offsets leave the new links open. They go to the nodes with the fewest, so that the degree stays
    bounded: that is the case in which Meertens proves permutations slow.
    """
    sizes = recurrent_sizes(offsets, depth)
    members: list[list[tuple[int, int]]] = [[]]
    for level in range(1, depth + 1):
        links: list[tuple[int, int]] = []
        ports = []
        first = 0
        for earlier in (level - offset for offset in offsets if offset <= level):
            links += [(first + a, first + b) for a, b in members[earlier]]
            degrees = Counter(end for ends in members[earlier] for end in ends)
            fewest = min(degrees.values(), default=0)
            spare = [first + node for node in range(sizes[earlier]) if degrees[node] == fewest]
            ports.append((spare[0], spare[-1]))
            first += sizes[earlier]
        joints = range(0 if len(ports) > 2 else 1, len(ports))  # A ring of two has one link.
        members.append(links + [link(ports[at - 1][1], ports[at][0]) for at in joints])
    return members[-1]
