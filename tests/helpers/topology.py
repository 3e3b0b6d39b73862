"""The papers' vectors, and networkx's own version of each network to check hcrt's against."""

import json
from itertools import pairwise

import networkx as nx
import pytest

from hcrt.topology.faults import Faults, link
from hcrt.topology.network import Hypercube, TorusCube, parse_network
from hcrt.topology.subcube import Subcube
from tests.helpers.paths import DATA

SIZES = [1, 2, 3, 6, 8, 11, 16, 21, 27, 32]
TORI = ["1x1x1", "1x2x1", "1x3x4", "2x2x8", "3x3x2", "3x2x4", "5x4x2", "6x7x1"]
NETWORKS = [
    *(parse_network("hypercube", size) for size in SIZES),
    *(parse_network(f"torus-cube:{shape}", None) for shape in TORI),
    *(parse_network(f"tree-cube:{depth}", None) for depth in range(5)),
]
every_network = pytest.mark.parametrize("network", NETWORKS, ids=lambda n: f"{n.spec}-{n.size}")


def vectors(name):
    return json.loads((DATA / "vectors" / f"{name}.json").read_text())


def cube(dimension):
    return Hypercube(1 << dimension)


def nodes(addresses):
    return [int(address, 2) for address in addresses]


def subcube(text):
    return cube(len(text)).parse_subcube(text)


def random_subcube(rng, width, dimension):
    free = sum(1 << at for at in rng.sample(range(width), dimension))
    return Subcube(rng.getrandbits(width) & ~free, free)


def _cube_graph(addresses):
    graph = nx.empty_graph(addresses)
    graph.add_edges_from((a, b) for a in addresses for b in addresses if (a ^ b).bit_count() == 1)
    return graph


def reference_graph(network):
    """Build the network from its definition, without asking hcrt for any neighbours."""
    if isinstance(network, Hypercube):
        return _cube_graph([at ^ at >> 1 for at in range(network.size)])
    if isinstance(network, TorusCube):
        rings = nx.cartesian_product(nx.cycle_graph(network.rows), nx.cycle_graph(network.columns))
        graph = nx.cartesian_product(rings, _cube_graph(range(1 << network.dimension)))
        graph.remove_edges_from(list(nx.selfloop_edges(graph)))
        return nx.convert_node_labels_to_integers(graph, ordering="sorted")
    graph = nx.union_all(_cube_graph(range(1 << level, 2 << level)) for level in range(network.depth + 1))
    graph.add_edges_from((node, node // 2) for node in range(2, network.size + 1))
    return graph


def faulty_cases(network, rng, count):
    """Yield two nodes, faults that spare them, and the graph that is left."""
    whole = reference_graph(network)
    links = sorted(link(*ends) for ends in whole.edges)
    for _ in range(count if network.size > 1 else 0):
        source, target = rng.sample(network.nodes, 2)
        down = frozenset(rng.sample(network.nodes, rng.randint(0, network.size // 3))) - {source, target}
        faults = Faults(down, frozenset(rng.sample(links, rng.randint(0, len(links) // 3 + 1))))
        graph = whole.copy()
        graph.remove_edges_from(faults.links)
        graph.remove_nodes_from(faults.nodes)
        yield source, target, faults, graph


def assert_disjoint(paths, source, target, faults):
    inner = [node for path in paths for node in path[1:-1]]
    assert len(inner) == len(set(inner) - {source, target})
    assert len(set(map(tuple, paths))) == len(paths)
    assert all((path[0], path[-1]) == (source, target) for path in paths)
    assert faults.nodes.isdisjoint(inner)
    assert faults.links.isdisjoint(link(*hop) for path in paths for hop in pairwise(path))
