"""Messages, broadcasts and faults on a torus-cube and a tree-cube, and hex-cells on the latter."""

import itertools
from collections import Counter

import networkx as nx
import pytest

import hcrt
from hcrt.schedule.records import Traffic
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.topology.network import parse_network
from tests.helpers.cubes import by_value
from tests.helpers.net import are_disjoint, cast, through_faults

by_value(__name__)


def graph(spec):
    network = parse_network(spec, None)
    return nx.Graph({network.name(n): list(map(network.name, network.neighbours(n))) for n in network.nodes})


@pytest.mark.parametrize(
    ("spec", "source", "target"), [("torus-cube:3x2x2", "0000", "1011"), ("tree-cube:3", "000", "111")]
)
def test_disjoint_paths_broadcasts_and_faults(spec, source, target, tmp_path):
    links = graph(spec)
    with hcrt.Cube(topology=spec) as cube:
        for a, b in itertools.combinations(links, 2):
            paths = cube.ping(a, b, mode="redundant")["paths"]
            assert all(nx.is_path(links, path) for path in paths)
            assert are_disjoint(paths) and len(paths) == nx.node_connectivity(links, a, b)
        for root, steps in nx.eccentricity(links).items():
            assert {"reached": len(links), "steps": steps}.items() <= cube.ping(root).items()

        spared, *doomed = cube.ping(source, target, mode="redundant")["paths"]
        broken = [path[1:3] for path in doomed]
        faults = [(*link, number % 2 == 0) for number, link in enumerate(broken)]
        through_faults(cube, tmp_path, source, target, "redundant", faults)
        cube.fault(*spared[1:3])
        links.remove_edges_from([*broken, spared[1:3]])
        through_faults(cube, tmp_path, source, target, "single", [])
        assert nx.is_path(links, cube.ping(source, target)["paths"][0])
        assert all(cube.options(ranks=len(links)).submit(cast, 1).rank_results())


def test_each_exchange_between_hex_neighbours_crosses_one_link(tmp_path):
    size = 100_000

    def job():
        me, hexes = hcrt.here(), hcrt.net.embed("hex")
        assert hexes.comm.neighbor_allgather(me.rank) == hexes.neighbours
        level, index = hexes.place
        assert me.node == f"{index:0{level}b}"
        for neighbour in hexes.neighbours:
            hcrt.net.send((me.node, bytes(size)), neighbour)
        return [(hcrt.net.recv()[0], me.node) for _ in hexes.neighbours]

    with hcrt.Cube(topology="tree-cube:3", dir=tmp_path) as cube:
        sides = [side for sides in cube.options(ranks=14).submit(job).rank_results() for side in sides]
    name, carried = parse_network("tree-cube:3", None).name, Counter()
    for record in JournalReader(RunDirectory(tmp_path)).read():
        if isinstance(record, Traffic):
            carried.update({(name(record.node), name(to)): count for to, count in record.sent.items()})
    assert len(sides) == 32
    assert +Counter({link: count // size for link, count in carried.items()}) == Counter(sides)
