import random
import subprocess
import sys
from itertools import product

import networkx as nx
import pytest

from hcrt.errors import Refused, Unreachable
from hcrt.topology.faults import Faults
from hcrt.topology.network import parse_network
from hcrt.topology.routes import route
from hcrt.topology.subcube import Subcube, gray
from tests.helpers.topology import cube, every_network, faulty_cases, reference_graph


@every_network
def test_nodes_and_links_are_those_of_the_definition(network):
    graph = reference_graph(network)
    assert sorted(network.nodes) == sorted(graph) == [n for n in range(-1, 200) if n in network]
    for node in network.nodes:
        assert sorted(network.neighbours(node)) == sorted(graph[node])
        assert [step for axis in network.axes(node) for step in axis] == network.neighbours(node)
        assert [piece for piece in network.cubes if node in piece] == [network.cube_of(node)]


@every_network
def test_default_routes_are_shortest(network):
    graph = reference_graph(network)
    distances = dict(nx.shortest_path_length(graph))
    for source, target in product(network.nodes, repeat=2):
        path = route(network, source, target, Faults())
        assert nx.is_path(graph, path)
        assert (path[0], path[-1]) == (source, target)
        assert len(path) - 1 == network.distance(source, target) == distances[source][target]


@every_network
def test_detours_are_shortest_and_found_whenever_a_path_exists(network):
    for source, target, faults, graph in faulty_cases(network, random.Random(1), 60):
        if not nx.has_path(graph, source, target):
            with pytest.raises(Unreachable, match="faults cut every path"):
                route(network, source, target, faults)
            continue
        path, default = route(network, source, target, faults), route(network, source, target, Faults())
        assert nx.is_path(graph, path)
        assert (path[0], path[-1]) == (source, target)
        assert len(path) - 1 == nx.shortest_path_length(graph, source, target)
        assert (path == default) == nx.is_path(graph, default)


@pytest.mark.parametrize("ends", [(1, 2), (2, 1), (1, 1)])
def test_a_node_that_is_down_has_no_route(ends):
    with pytest.raises(Unreachable, match="node 01 is down"):
        route(cube(2), *ends, Faults(frozenset({1})))


@every_network
def test_names_can_be_read_back(network):
    assert [network.parse_node(network.name(node)) for node in network.nodes] == list(network.nodes)
    graph, rng = reference_graph(network), random.Random(2)
    for count in range(1, network.size + 1):
        chosen = rng.sample(network.nodes, count)
        pieces = [network.parse_subcube(text) for text in network.describe(chosen).split("+")]
        assert [node for piece in pieces for node in piece.nodes] == network.rank_order(chosen)
        assert sorted(network.rank_order(chosen)) == sorted(chosen)
        assert all(2 * graph.subgraph(p.nodes).number_of_edges() == p.size * p.dimension for p in pieces)


def test_addresses_are_written_as_in_the_papers():
    torus, tree = parse_network("torus-cube:3x3x2", None), parse_network("tree-cube:3", 15)
    assert parse_network("hypercube", 11).nodes == tuple(map(gray, range(11)))
    assert cube(4).describe([0, 1, 2, 3, 12, 13]) == "00**+110*"
    assert cube(4).parse_subcube("1xx0") == cube(4).parse_subcube("1**0") == Subcube(8, 6)
    assert torus.name((2 * 3 + 1) << 1 | 1) == "10011"
    assert torus.describe(range(4)) == "0000*+0001*"
    assert [tree.name(node) for node in (1, 2, 7, 8)] == ["root", "0", "11", "000"]


@pytest.mark.parametrize(
    ("spec", "size", "texts"),
    [
        (
            "hypercube",
            11,
            ["", "1000", "000", "00000", "0b01", "0_01", " 001", "-001", "1***", "1**1", "2***"],
        ),
        ("hypercube", 1, ["1", "*"]),
        ("torus-cube:3x3x2", None, ["11000", "00110", "0000", "000*0", "*****"]),
        ("tree-cube:2", None, ["", "000", "***", "*" * 24, "r**t"]),
    ],
)
def test_bad_addresses_are_refused(spec, size, texts):
    network = parse_network(spec, size)
    for text in texts:
        with pytest.raises(Refused, match="is no node"):
            network.parse_node(text)
        with pytest.raises(Refused, match="is no subcube"):
            network.parse_subcube(text)


@pytest.mark.parametrize(
    ("spec", "size", "complaint"),
    [
        ("hypercube", None, "needs a size"),
        ("hypercube", 0, "needs a size"),
        ("hypercube", 10**30, "too large"),
        ("hypercube:", 4, "unknown topology"),
        ("hypercube:3", 9, "has 8 nodes, not 9"),
        ("hypercube:99999999999999", None, "too large"),
        ("mesh", 4, "unknown topology 'mesh'"),
        ("torus-cube:3x3", None, "LxMxN"),
        ("torus-cube:3x3x3", None, "power of two"),
        ("torus-cube:0x3x2", None, "rings of 1 or more"),
        ("torus-cube:99999x99999x2", None, "too large"),
        ("tree-cube:-1", None, "tree-cube:D"),
        ("tree-cube:3", 16, "has 15 nodes, not 16"),
        ("tree-cube:64", None, "too large"),
        pytest.param("tree-cube:" + "9" * 5000, None, "unknown topology", id="endless"),
    ],
)
def test_bad_specifications_are_refused(spec, size, complaint):
    with pytest.raises(Refused, match=complaint):
        parse_network(spec, size)


@pytest.mark.parametrize("spec", ["hypercube:20", "torus-cube:512x512x4", "tree-cube:20"])
def test_a_huge_network_is_used_without_listing_its_nodes(spec):
    network = parse_network(spec, None)
    assert route(network, 5, 2**20 - 1, Faults())[-1] == 2**20 - 1
    for parse in (network.parse_node, network.parse_subcube):
        with pytest.raises(Refused):
            parse("?")
    assert "nodes" not in vars(network)


def test_importing_the_package_loads_no_large_library():
    modules = "hcrt.topology.disjoint, hcrt.topology.embedding, hcrt.topology.measures"
    check = f"import sys, {modules}; sys.exit(bool({{'networkx', 'numpy'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
