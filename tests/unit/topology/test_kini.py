import random
from itertools import combinations, product

import msgspec
import networkx as nx
import pytest

from hcrt.errors import Unreachable
from hcrt.topology.faults import Faults
from hcrt.topology.kini import Walk, kini_step, start_walk
from hcrt.topology.network import parse_network
from hcrt.topology.routes import route
from tests.helpers.topology import every_network, faulty_cases, vectors

PAPER = vectors("kini_torus_hypercube")
TORUS = parse_network("torus-cube:{l}x{m}x{N}".format(**PAPER["network"]), None)
ROWS = [*PAPER["table1"], *PAPER["table2"]]
ROWS += [PAPER["derived_rule_is_not_shortest"], PAPER["derived_loops_without_visited_set"]]


def travel(network, source, target, faults):
    """Return every node that the message enters, dead ends included; or None if it finds no way."""
    walk, entered = start_walk(source), [source]
    while entered[-1] != target:
        try:
            walk = kini_step(network, walk, target, lambda neighbour: faults.allow(entered[-1], neighbour))
        except Unreachable:
            return None
        entered.append(walk.trail[-1])
    return entered


@pytest.mark.parametrize("row", ROWS)
def test_tables_1_and_2(row):
    source, target = TORUS.parse_node(row["source"]), TORUS.parse_node(row["destination"])
    faults = Faults(frozenset(map(TORUS.parse_node, row["faulty"])))
    path = travel(TORUS, source, target, faults)
    assert (path and [TORUS.name(node) for node in path]) == row["path"]
    if path:
        assert len(route(TORUS, source, target, faults)) - 1 == row["shortest_hops"]


def test_longer_rings_are_stepped_round():
    example = PAPER["derived_general_route"]
    torus = parse_network("torus-cube:{l}x{m}x{N}".format(**example), None)
    path = [torus.parse_node(f"{row:03b}{column:02b}{corner}") for row, column, corner in example["path"]]
    assert travel(torus, path[0], path[-1], Faults()) == path


def without_dead_ends(entered):
    trail = []
    for node in entered:
        trail = trail[:-1] if trail[-2:-1] == [node] else [*trail, node]
    return trail


def survey(fault_count):
    """Return a row of the exhaustive table: the cases, the lost, the too long, and the most extra hops."""
    extras = []
    for down in combinations(range(1, 32), fault_count):
        faults = Faults(frozenset(down))
        for target in set(range(1, 32)) - faults.nodes:
            path = travel(TORUS, 0, target, faults)
            extras.append(path and len(without_dead_ends(path)) - len(route(TORUS, 0, target, faults)))
    return [
        fault_count,
        len(extras),
        extras.count(None),
        sum(map(bool, extras)),
        max(filter(None, extras), default=0),
    ]


# The last row, of 849,555 cases, takes a minute.
@pytest.mark.parametrize("row", PAPER["derived_exhaustive_from_source_00000"]["rows"][:-1])
def test_how_often_the_rule_is_not_shortest(row):
    assert survey(row[0]) == row


@every_network
def test_without_faults_the_rule_is_shortest(network):
    for source, target in product(network.nodes[:8], network.nodes):
        assert len(travel(network, source, target, Faults())) - 1 == network.distance(source, target)


@every_network
def test_a_message_arrives_whenever_a_path_exists(network):
    for source, target, faults, graph in faulty_cases(network, random.Random(1), 50):
        path = travel(network, source, target, faults)
        assert bool(path) == nx.has_path(graph, source, target)
        assert not path or (nx.is_path(graph, path) and len(path) < 2 * network.size)


def test_a_walk_can_travel_in_a_message():
    walk = kini_step(TORUS, start_walk(0), 31, lambda neighbour: True)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(walk), type=Walk) == walk
