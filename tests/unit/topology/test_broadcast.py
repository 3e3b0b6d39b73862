import random

import networkx as nx
import pytest

from hcrt.errors import Refused
from hcrt.topology.broadcast import broadcast_tree
from hcrt.topology.faults import Faults
from hcrt.topology.network import parse_network
from tests.helpers.topology import cube, every_network, faulty_cases, nodes, random_subcube, vectors

THESIS = vectors("yoon_1993")["broadcast"]


def whole_tree(dimension, kind):
    return broadcast_tree(cube(dimension), 0, range(2**dimension), Faults(), kind)


def below(tree, node):
    return [node, *(other for child in tree[node] for other in below(tree, child))]


def depths(tree, root):
    assert sorted(below(tree, root)) == sorted(tree)  # Each node receives exactly once.
    return nx.shortest_path_length(nx.DiGraph(tree), root)


def one_port_steps(tree, node=0):
    slowest_first = sorted((one_port_steps(tree, child) for child in tree[node]), reverse=True)
    return max((turn + steps for turn, steps in enumerate(slowest_first, start=1)), default=0)


@pytest.mark.parametrize(("dimension", "parents"), THESIS["derived_parent"].items())
def test_parents_in_yoons_tree(dimension, parents):
    tree = whole_tree(int(dimension), "yoon")
    assert {child: node for node in tree for child in tree[node]} == dict(map(nodes, parents.items()))


def test_the_division_of_the_6_cube():
    tree = whole_tree(6, "yoon")
    assert [set(below(tree, 1 << row)) - {63} for row in range(6)] == [
        set(nodes(row)) for row in THESIS["q6_nodes_by_row"]
    ]
    assert 63 in below(tree, 1)


@pytest.mark.parametrize("shape", THESIS["derived_shape"], ids=lambda shape: shape["n"])
def test_shapes_of_both_trees(shape):
    n = shape["n"]
    yoon, binomial = whole_tree(n, "yoon"), whole_tree(n, "binomial")
    assert max(depths(yoon, 0).values()) == max(depths(binomial, 0).values()) == shape["all_port_steps"]
    assert (one_port_steps(yoon), one_port_steps(binomial)) == (shape["one_port_steps"], n)
    assert [len(below(yoon, 1 << row)) for row in range(n)] == shape["root_subtree_sizes"]
    assert len(below(binomial, binomial[0][0])) == shape["binomial_largest_subtree"]


@pytest.mark.parametrize("kind", ["yoon", "binomial"])
def test_a_subcube_is_reached_from_any_root_without_leaving_it(kind):
    rng = random.Random(1)
    for _ in range(100):
        members = random_subcube(rng, 7, rng.randint(0, 6)).nodes
        root = rng.choice(members)
        tree = broadcast_tree(cube(7), root, members, Faults(), kind)
        assert depths(tree, root) == {node: (node ^ root).bit_count() for node in members}
        assert all((node ^ child).bit_count() == 1 for node in tree for child in tree[node])


@every_network
def test_every_connected_member_is_reached_once_by_a_shortest_path(network):
    rng = random.Random(2)
    for root, _, faults, graph in faulty_cases(network, rng, 40):
        members = set(rng.choice([network.nodes, rng.sample(network.nodes, network.size // 3)]))
        tree = broadcast_tree(network, root, members, faults, rng.choice(["yoon", "binomial"]))
        distances = nx.shortest_path_length(graph, root)
        assert members & set(tree) == members & set(distances)
        assert depths(tree, root).items() <= distances.items()
        assert all(graph.has_edge(node, child) for node in tree for child in tree[node])
        assert all(tree[node] for node in set(tree) - members - {root})


def test_addresses_that_only_look_like_a_subcube_get_real_links():
    ring = parse_network("torus-cube:4x1x1", None)
    assert broadcast_tree(ring, 0, range(4), Faults()) == {0: [1, 3], 1: [2], 2: [], 3: []}


def test_an_unknown_tree_is_refused():
    with pytest.raises(Refused, match="yoon or binomial"):
        whole_tree(2, "oak")
