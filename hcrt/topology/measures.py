"""A network's figures, among them Meertens' measures.

A *shift* moves every item across at most one link, and the *shift depth* is the most shifts that any
permutation needs. The networks that hcrt runs on are measured by formula, so their size costs nothing.
"""

from itertools import accumulate
from typing import NamedTuple

from hcrt.topology.families import Listed
from hcrt.topology.network import Hypercube, Network, TorusCube, TreeCube


class Figures(NamedTuple):
    nodes: int
    links: int
    degree: int  # The highest.
    diameter: int
    connectivity: int  # The fewest nodes whose loss cuts the network.
    cut_bound: int  # The shift depth is at least this (Lemma 2), by the best cut that was tried,
    constructive_bound: int  # and at most this.

    @property
    def lines_per_node(self) -> float:
        """Meertens' Gamma. His lines are directed, so a link counts twice."""
        return 2 * self.links / self.nodes


def measure(network: Network | Listed) -> Figures:
    if network.size == 1:
        return Figures(1, 0, 0, 0, 0, 0, 0)
    if isinstance(network, Hypercube):
        return _hypercube(network)
    if isinstance(network, TorusCube):
        return _torus_cube(network)
    if isinstance(network, TreeCube):
        return _tree_cube(network)
    assert isinstance(network, Listed)
    return _listed(network)


def _product_shifts(factors: list[int]) -> int:
    """Return the shifts that suffice on a product of networks, given those that suffice on each.

    As in Benes' scheme, items cross each factor on the way out and on the way back, and one only once.
    A path of n nodes takes n shifts, by odd-even transposition.
    """
    return 2 * sum(factors) - max(factors)


def _hypercube(cube: Hypercube) -> Figures:
    # An incomplete cube has the shape of the addresses below its size: a link for each of their one bits.
    size, dimension = cube.size, cube.dimension
    links = sum((size >> (at + 1) << at) + max(size % (2 << at) - (1 << at), 0) for at in range(dimension))
    whole_bits = (size & -size).bit_length() - 1
    odd_part = size >> whole_bits  # Its Gray positions are a path.
    shifts = _product_shifts([1] * whole_bits + [odd_part if odd_part > 1 else 0])
    return Figures(size, links, dimension, dimension, (size - 1).bit_count(), 1, shifts)


def _torus_cube(torus: TorusCube) -> Figures:
    rings = [2] * torus.dimension + [torus.rows, torus.columns]
    degree = sum(min(ring - 1, 2) for ring in rings)
    diameter = sum(ring // 2 for ring in rings)
    cut_bound = (max(rings) // 2 + 1) // 2  # Half the longest ring's items leave by its two ends.
    shifts = _product_shifts([ring if ring > 3 else min(ring - 1, 1) for ring in rings])
    return Figures(torus.size, torus.size * degree // 2, degree, diameter, degree, cut_bound, shifts)


def _tree_cube(tree: TreeCube) -> Figures:
    links = tree.size - 1 + sum(level << level >> 1 for level in range(tree.depth + 1))
    degree = max(len(tree.neighbours(1 << level)) for level in range(tree.depth + 1))
    # One path leads through all nodes, level by level in Gray order.
    return Figures(tree.size, links, degree, tree.depth, 2, 1, tree.size)


def _listed(network: Listed) -> Figures:
    import networkx

    graph = networkx.Graph(network.links)
    degree = max(degree for _, degree in graph.degree)
    # In both families two links at most lead out of some part.
    connectivity = 2 if network.size > 2 and networkx.is_biconnected(graph) else 1
    by_number = list(range(network.size))
    cut_bound = max(_best_cut(network, order) for order in (by_number, sorted(by_number, key=int.bit_count)))
    return Figures(
        network.size, len(network.links), degree, network.diameter, connectivity, cut_bound, network.shifts
    )


def _best_cut(network: Listed, order: list[int]) -> int:
    """Return the best bound among the cuts that part the first nodes of an order from the others."""
    index = {node: at for at, node in enumerate(order)}
    changes = [0] * network.size
    for a, b in network.links:
        changes[min(index[a], index[b])] += 1
        changes[max(index[a], index[b])] -= 1
    cuts = enumerate(accumulate(changes[:-1]), start=1)
    return max(-(-min(inside, network.size - inside) // crossing) for inside, crossing in cuts)
