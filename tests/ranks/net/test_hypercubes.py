"""Pings, faults, permutations and embeddings on 16 nodes, and on an incomplete cube of 11."""

import itertools
import json
import random

import networkx as nx
import pytest

import hcrt
from tests.helpers.cubes import by_value
from tests.helpers.net import all_to_all, are_disjoint, cast, through_faults
from tests.helpers.program import Shell

by_value(__name__)


@pytest.fixture(scope="module", params=[16, 11])
def cube(request, tmp_path_factory):
    cube = hcrt.Cube(request.param, dir=tmp_path_factory.mktemp("run"))
    yield cube
    cube.close()


@pytest.fixture
def breakable(cube):
    yield cube
    cube.heal()


@pytest.fixture
def typed(cube, tmp_path):
    return lambda *words, code=0: Shell(tmp_path).hcrt(*words, "--dir", cube.dir, code=code)


only_16 = pytest.mark.parametrize("cube", [16], indirect=True)


def hops(a, b):
    return (int(a, 2) ^ int(b, 2)).bit_count()


def graph(cube):
    pairs = itertools.combinations((node["address"] for node in cube.nodes()), 2)
    return nx.Graph(pair for pair in pairs if hops(*pair) == 1)


@only_16
def test_ping_takes_the_papers_routes(typed):
    assert "1010 -> 0010 -> 0011 -> 0001  (3 hops)" in typed("ping", "1010", "0001").stdout
    paths = json.loads(typed("ping", "1010", "0001", "--mode", "redundant", "--json").stdout)["paths"]
    assert sorted(len(path) - 1 for path in paths) == [3, 3, 3, 5]
    assert "reached 16 nodes in 4 steps" in typed("ping", "0110", "--all", "--tree", "yoon").stdout


def test_every_ping_takes_a_shortest_path_or_all_the_disjoint_ones(cube):
    links = graph(cube)
    for a, b in itertools.combinations(links, 2):
        (path,) = cube.ping(a, b)["paths"]
        paths = cube.ping(a, b, mode="redundant")["paths"]
        assert all(nx.is_path(links, taken) and (taken[0], taken[-1]) == (a, b) for taken in (path, *paths))
        assert len(path) - 1 == hops(a, b)
        assert are_disjoint(paths) and len(paths) == nx.node_connectivity(links, a, b)
        if cube.size == 16:
            assert {len(taken) - 1 for taken in paths} <= {hops(a, b), hops(a, b) + 2}


@pytest.mark.parametrize("tree", ["yoon", "binomial"])
def test_a_broadcast_reaches_every_node_in_the_fewest_steps(cube, tree):
    for root, steps in nx.eccentricity(graph(cube)).items():
        found = cube.ping(root, tree=tree, size=100_000)
        assert (found["reached"], found["steps"]) == (cube.size, steps)


class Item:
    """Notes each node at which it is unpacked."""

    def __init__(self, trail=()):
        self.trail = (*trail, hcrt.here().node)

    def __reduce__(self):
        return Item, (self.trail,)


@only_16
def test_random_permutations_take_at_most_seven_hops_along_links(cube):
    permutations = [random.Random(seed).sample(range(16), 16) for seed in range(20)]

    def job():
        me = hcrt.here()
        targets = [to if number % 2 else to[me.rank] for number, to in enumerate(permutations)]
        return me.node, [hcrt.net.permute(Item(), to).trail for to in targets]

    nodes, trails = zip(*cube.options(ranks=16).submit(job).rank_results(), strict=True)
    for number, permutation in enumerate(permutations):
        for source, target in enumerate(permutation):
            trail = trails[target][number]
            assert (trail[0], trail[-1]) == (nodes[source], nodes[target])
            assert len(trail) - 1 <= 7
            assert all(hops(*hop) == 1 for hop in itertools.pairwise(trail))


@only_16
@pytest.mark.parametrize(
    ("guest", "dims"),
    [("ring", [16]), ("torus:4x4", [4, 4]), ("torus:2x4x2", [2, 4, 2]), ("torus:6x2", [6, 2])],
)
def test_an_embeddings_neighbours_are_linked_and_are_those_of_its_communicator(cube, guest, dims):
    def job():
        me, laid = hcrt.here(), hcrt.net.embed(guest)
        if laid.place is None:
            assert not laid.comm and not laid.neighbours
            return None
        assert (laid.comm.dims, tuple(laid.comm.coords)) == (dims, laid.place)
        assert laid.comm.neighbor_allgather(me.rank) == laid.neighbours
        laid.comm.Free()
        distances = {hops(me.node, me.nodes[rank]) for rank in laid.neighbours}
        return laid.place, (*distances, laid.dilation, laid.congestion, laid.expansion)

    results = dict(filter(None, cube.options(ranks=16).submit(job).rank_results()))
    assert sorted(results) == list(itertools.product(*map(range, dims)))
    assert set(results.values()) == {(1, 1, 1, 16 / len(results))}


@pytest.mark.parametrize("mode", ["redundant", "single"])
def test_a_stream_outlasts_faults_that_begin_as_it_flows(breakable, tmp_path, mode):
    source, target = "0000", {16: "1111", 11: "0111"}[breakable.size]
    route = breakable.ping(source, target)["paths"][0]
    others = [
        path for path in breakable.ping(source, target, mode="redundant")["paths"] if path[1] != route[1]
    ]
    faults = [(*route[1:3], True), (others[0][1], False), (*others[1][-2:], False)][: len(others)]
    through_faults(breakable, tmp_path, source, target, mode, faults)


@pytest.mark.parametrize("cube", [pytest.param(16, marks=pytest.mark.slow), 11], indirect=True)
def test_with_many_faults_everything_still_arrives_where_a_path_is_left(breakable, typed):
    links = graph(breakable)
    tree = nx.bfs_tree(links, "0011").to_undirected()
    for number, link in enumerate(nx.difference(links, tree).edges):
        breakable.fault(*link, corrupt=number % 2 == 1)

    def job():
        return cast(3), all_to_all(2)

    size = breakable.size
    assert breakable.options(ranks=size).submit(job).rank_results() == [(True, [2] * size)] * size
    assert breakable.ping("0000", "1111", size=3 << 20)["paths"] == [nx.shortest_path(tree, "0000", "1111")]
    found = breakable.ping("1111")
    assert (found["reached"], found["steps"]) == (size, nx.eccentricity(tree, "1111"))
    assert {node["state"] for node in json.loads(typed("nodes", "--json").stdout)} == {"free"}


@only_16
def test_fault_and_heal_as_typed(breakable, typed):
    assert typed("fault", "node", "0010").stdout == "node 0010 now drops messages\n"
    assert "corrupts" in typed("fault", "link", "1010", "1011", "--corrupt").stdout
    assert breakable.ping("1010", "0001")["paths"][0][1] == "1000"
    typed("heal")
    assert breakable.ping("1010", "0001")["paths"] == [["1010", "0010", "0011", "0001"]]


@pytest.mark.parametrize("cube", [11], indirect=True)
def test_bad_pings_and_faults_are_refused(cube, typed):
    assert "1010" in typed("ping", "1010", "0001", code=2).stderr  # That node is absent.
    assert "no link joins 0000 and 0011" in typed("fault", "link", "0000", "0011", code=2).stderr
    for how in ({"mode": "redundant", "route": "kini"}, {"mode": "fast"}, {"size": -1}):
        with pytest.raises(hcrt.Refused):
            cube.ping("0000", "0001", **how)
