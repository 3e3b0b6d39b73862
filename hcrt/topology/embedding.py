"""Rings, tori and Qatawneh's hex-cells, laid on a job's ranks.

A rank's place depends on the number of ranks alone, never on their nodes. A rank keeps its state when
its job moves or resumes elsewhere, so a new place would silently change the job's answer.

Neighbours are one hop apart because of the order in which ranks take their nodes: the largest subcube
first, and each by ascending address. A move by `node_mapping` keeps the distances within a subcube.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from hcrt.errors import Refused
from hcrt.topology.faults import Faults, link
from hcrt.topology.network import Network, numbers
from hcrt.topology.routes import route

Place = tuple[int, ...]


class Embedding(NamedTuple):
    places: list[Place | None]  # By rank: coordinates, or a hex corner's level and index. None if unused.
    neighbours: list[list[int]]  # By rank. On a ring or torus, as in MPI: before and after on each axis.
    dims: tuple[int, ...] | None  # Of a ring or torus. Sorting ranks by place gives MPI's Cartesian order.
    cells: list[tuple[int, ...]]  # The ranks at corners 1 to 6 of each hex-cell.
    routes: list[list[int]]  # The nodes along each of the guest's links.
    dilation: int  # The most hops between two neighbours.
    congestion: int  # The most of the guest's links that cross one link of the network.
    expansion: float  # The job's ranks for each that has a place.


def embed(network: Network, nodes: Sequence[int], guest: str) -> Embedding:
    """Lay `ring`, `torus:AxB`, `torus:AxBxC` or `hex` on a job whose nodes are given in rank order."""
    count = len(nodes)
    dims = _dims(guest, count)
    ranks = _torus_ranks(dims, count) if dims else _hex_ranks(count)
    places: list[Place | None] = [None] * count
    for place, rank in ranks.items():
        places[rank] = place

    cells = [] if dims else _hex_cells(ranks)
    neighbours: list[list[int]] = [[] for _ in nodes]
    if dims:
        for place, rank in ranks.items():
            neighbours[rank] = [ranks[other] for other in _around(place, dims)]
    for a, b in sorted({link(*side) for cell in cells for side in pairwise((*cell, cell[0]))}):
        neighbours[a].append(b)
        neighbours[b].append(a)

    links = sorted({(a, b) for a, others in enumerate(neighbours) for b in others if a < b})
    routes = [route(network, nodes[a], nodes[b], Faults()) for a, b in links]
    loads = Counter(link(*hop) for path in routes for hop in pairwise(path))
    dilation = max((len(path) - 1 for path in routes), default=0)
    congestion = max(loads.values(), default=0)
    return Embedding(places, neighbours, dims, cells, routes, dilation, congestion, count / len(ranks))


def _dims(guest: str, count: int) -> tuple[int, ...] | None:
    kind, _, shape = guest.partition(":")
    dims = tuple(numbers(shape, "x"))
    if guest == "ring":
        return (count,)
    if guest == "hex":
        dims, needed = (), 6
    elif kind == "torus" and len(dims) in (2, 3) and all(dims):
        needed = prod(dims)
    else:
        raise Refused(f"unknown guest {guest!r}; write ring, torus:AxB, torus:AxBxC or hex")
    if count < needed:
        raise Refused(f"{guest} needs {needed} ranks, but there are {count}; ask for more ranks")
    return dims or None


def _gray_cycle(length: int) -> list[int]:
    """Order 0..length-1 so that each differs from the next in one bit. An odd cycle closes in two."""
    if length == 1:
        return [0]
    if length % 2:
        cycle, extra = _gray_cycle(length - 1), length - 1
        after = cycle.index(extra & (extra - 1)) + 1
        return [*cycle[after:], *cycle[:after], extra]
    half = _gray_cycle(length // 2)
    return [2 * code for code in half] + [2 * code + 1 for code in reversed(half)]


def _torus_ranks(dims: tuple[int, ...], count: int) -> dict[Place, int]:
    """Write each coordinate's Gray code as one digit of the rank, in bits of its own if there is room."""
    axes = sorted(range(len(dims)), key=lambda axis: dims[axis].bit_count() == 1)  # Whole bits go lowest.
    cycles = [_gray_cycle(side) for side in dims]

    def rank(place: Place, radixes: Sequence[int]) -> int:
        value = 0
        for axis in axes:
            value = value * radixes[axis] + cycles[axis][place[axis]]
        return value

    places = list(product(*map(range, dims)))
    padded = [1 << (side - 1).bit_length() for side in dims]
    radixes = padded if all(rank(place, padded) < count for place in places) else dims
    return {place: rank(place, radixes) for place in places}


def _around(place: Place, dims: tuple[int, ...]) -> list[Place]:
    return [
        (*place[:axis], (place[axis] + step) % side, *place[axis + 1 :])
        for axis, side in enumerate(dims)
        for step in (-1, 1)
    ]


def _hex_ranks(count: int) -> dict[Place, int]:
    """Number the levels of the deepest tree-hypercube that fits, lowest first, and without its root."""
    depth = (count + 2).bit_length() - 2
    corners = [(level, index) for level in range(depth, 0, -1) for index in range(1 << level)]
    return {corner: rank for rank, corner in enumerate(corners)}


def _hex_cells(ranks: dict[Place, int]) -> list[tuple[int, ...]]:
    """Make a hexagon of each pair of siblings and their four children."""
    return [
        (ranks[level, a], ranks[level, a + 1], *(ranks[level + 1, 2 * a + child] for child in (3, 2, 0, 1)))
        for level, a in sorted(ranks)
        if a % 2 == 0 and (level + 1, 0) in ranks
    ]
