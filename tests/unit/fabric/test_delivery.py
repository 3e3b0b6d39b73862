"""The delivery code under seeded loss, delay and faults, without MPI."""

import json
from itertools import pairwise, permutations

import networkx
import pytest

from hcrt.errors import Unreachable
from hcrt.fabric import router
from hcrt.fabric.frames import CHUNK, INLINE
from hcrt.fabric.outside import TICK_SECONDS
from hcrt.fabric.sender import CUT_OFF_TICKS, STALLED_TICKS
from hcrt.topology.faults import Faults, link
from tests.helpers.fabric_simulation import Simulation
from tests.helpers.paths import DATA

NETWORKS = [("hypercube", 16), ("hypercube", 11), ("torus-cube:3x3x2", None), ("tree-cube:3", None)]
WAYS = ["single", "redundant", "kini"]
SIZES = [0, 1, INLINE, INLINE + 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + INLINE + 1]
KINI = json.loads((DATA / "vectors/kini_torus_hypercube.json").read_text())
DISCOVERY = (router.SILENT_TICKS + 2) * TICK_SECONDS


def break_some(simulation, count):
    """Break nodes and links at random, and return the graph that is left."""
    network, random = simulation.network, simulation.random
    graph = networkx.Graph((node, other) for node in network.nodes for other in network.neighbours(node))
    for _ in range(count):
        if random.random() < 0.5:
            graph.remove_node(place := random.choice(list(graph)))
        else:
            graph.remove_edge(*(place := link(*random.choice(list(graph.edges)))))
        simulation.broken[place] = random.random() < 0.5
    return graph


def test_the_default_route_is_the_papers():
    simulation = Simulation("hypercube", 16)
    simulation.send(0b1010, 0b0001)
    simulation.run()
    assert simulation.outcomes[0b1010, 0b0001][0].paths == [[0b1010, 0b0010, 0b0011, 0b0001]]


@pytest.mark.parametrize("row", KINI["table1"] + KINI["table2"])
def test_messages_by_kinis_route_take_the_paths_of_the_papers_tables(row):
    simulation = Simulation("torus-cube:2x2x8")
    parse = simulation.network.parse_node
    simulation.broken = dict.fromkeys(map(parse, row["faulty"]), False)
    simulation.wait(DISCOVERY)
    ends = parse(row["source"]), parse(row["destination"])
    simulation.send(*ends, way="kini")
    simulation.run()
    [outcome] = simulation.outcomes[ends]
    if row["path"] is None:
        assert isinstance(outcome, Unreachable)
    else:
        assert outcome.paths == [list(map(parse, row["path"]))]


@pytest.mark.parametrize("way", WAYS)
def test_every_size_arrives_intact(way):
    simulation = Simulation("hypercube", 8)
    for size in SIZES:
        simulation.send(0, 7, size, way)
    simulation.run()
    assert simulation.all_arrived()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("spec", "size"), NETWORKS)
def test_messages_arrive_once_and_in_order_exactly_when_a_path_is_left(spec, size, seed):
    simulation = Simulation(spec, size, seed=seed, loss=0.02)
    random, nodes = simulation.random, simulation.network.nodes
    sources = random.sample(nodes, 4)

    def traffic():
        for _ in range(40):
            source, length = random.choice(sources), random.choice([1, 300, 9000] * 6 + [2 * CHUNK + 5])
            others = [node for node in nodes if node != source]
            if random.random() < 0.1:
                simulation.broadcast(source, random.sample(others, 5), length)
            else:
                simulation.send(source, random.choice(others), length, random.choice(WAYS))

    traffic()
    simulation.wait(0.01)
    graph = break_some(simulation, 2 * seed)
    traffic()
    simulation.run()

    for pair, sent in simulation.sent.items():
        received = simulation.received[pair]
        assert len(simulation.outcomes[pair]) == len(sent)
        if all(end in graph for end in pair) and networkx.has_path(graph, *pair):
            assert received == sent
            assert pair not in simulation.failures()
        else:
            assert received == sent[: len(received)]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_1024_nodes_with_loss_delay_and_faults(seed):
    simulation = Simulation("hypercube", 1024, seed=seed, loss=0.002)
    graph = break_some(simulation, 9 if seed else 2)
    random, nodes = simulation.random, list(graph)
    for _ in range(100):
        source, target = random.sample(nodes, 2)
        for size in (1, 9000, 70):
            simulation.send(source, target, size, random.choice(WAYS))
    simulation.send(*random.sample(nodes, 2), 5 * CHUNK)
    simulation.broadcast(nodes[0], nodes, 5000, "yoon")
    simulation.run()
    assert simulation.all_arrived()


def test_a_run_repeats_with_its_seed():
    def run():
        simulation = Simulation("hypercube", 16, seed=1, loss=0.05)
        simulation.broadcast(3, range(16))
        simulation.send(3, 12, way="redundant")
        simulation.run()
        return simulation.outcomes

    assert run() == run()


@pytest.mark.parametrize("seed", range(10))
def test_unknown_faults_cost_a_redundant_message_no_wait(seed):
    simulation = Simulation("hypercube", 16, seed=seed)
    source, target = simulation.random.sample(list(break_some(simulation, 3)), 2)
    simulation.send(source, target, 10 * CHUNK, "redundant")
    simulation.run(seconds=TICK_SECONDS)
    assert simulation.all_arrived()


def test_the_wait_for_all_copies_is_bounded():
    simulation = Simulation("hypercube", 16)
    simulation.broken[1] = False
    simulation.send(0, 3, way="redundant", all_copies=True)
    simulation.run(seconds=DISCOVERY)
    [receipt] = simulation.outcomes[0, 3]
    assert sorted(path[1] for path in receipt.paths) == [2, 4, 8]
    assert receipt.seconds < TICK_SECONDS


@pytest.mark.parametrize("corrupt", [False, True])
def test_all_nodes_learn_of_faults_and_of_their_healing(corrupt):
    simulation = Simulation("hypercube", 32, loss=0.01)
    simulation.broken = {5: corrupt, (0, 8): corrupt}
    expected = Faults(frozenset({5}), frozenset({(0, 8)}))
    views = {node: endpoint.health for node, endpoint in simulation.endpoints.items()}
    simulation.run(lambda: all(v.faults == expected for n, v in views.items() if n != 5), 2 * DISCOVERY)
    simulation.send(0, 8)
    simulation.run()
    assert len(simulation.outcomes[0, 8][0].paths[0]) == 4

    simulation.broken = {}
    simulation.run(lambda: not any(view.faults for view in views.values()), DISCOVERY)


@pytest.mark.parametrize("way", WAYS)
def test_a_cut_gives_an_error_in_bounded_time_and_later_messages_flow(way):
    simulation = Simulation("hypercube", 8)
    simulation.send(0, 7, 20 * CHUNK, way)
    simulation.wait(0.03)
    simulation.broken = {3: False, 5: True, 6: False}
    simulation.send(0, 7, 1, way)
    simulation.run(seconds=DISCOVERY + CUT_OFF_TICKS * TICK_SECONDS)
    assert [str(error) for error in simulation.outcomes[0, 7]] == [
        "node 000 cannot send to node 111: faults cut every path"
    ] * 2

    simulation.wait(DISCOVERY)
    simulation.broken = {}
    simulation.send(0, 7, 2 * CHUNK, way)
    simulation.run()
    assert simulation.received[0, 7] == simulation.sent[0, 7][2:]


def test_a_fault_that_spares_the_beats_gives_an_error_too():
    simulation = Simulation("hypercube", 2)
    carry = simulation.carry
    simulation.carry = lambda node, other, frame, body: carry(node, other, frame, body and bytes(len(body)))
    simulation.send(0, 1, 9000)
    simulation.run(seconds=(STALLED_TICKS + 2) * TICK_SECONDS)
    assert "nothing has got through" in str(simulation.outcomes[0, 1][0])
    assert not simulation.received


def test_a_message_without_room_fails_and_the_next_arrives():
    simulation = Simulation("hypercube", 4)
    simulation.room = CHUNK
    simulation.send(0, 3, 2 * CHUNK)
    simulation.run()
    simulation.send(0, 3, CHUNK)
    simulation.run()
    assert isinstance(simulation.outcomes[0, 3][0], Unreachable)
    assert simulation.received[0, 3] == simulation.sent[0, 3][1:]


@pytest.mark.parametrize(("sleepers", "seconds"), [([7], 9), ([3, 5, 6], 9), ([0], 60), (range(8), 3600)])
def test_starved_nodes_and_a_suspended_run_fail_no_send(sleepers, seconds):
    simulation = Simulation("hypercube", 8)
    simulation.send(0, 7, 12 * CHUNK)
    simulation.broadcast(0, range(8))
    for node in sleepers:
        simulation.asleep_until[node] = seconds
    simulation.run(seconds=seconds + 30)
    assert simulation.all_arrived()


def test_a_slow_path_causes_no_resending():
    simulation = Simulation("hypercube", 2, latency=0.25)
    simulation.send(0, 1, 20 * CHUNK)
    simulation.run()
    assert simulation.all_arrived()
    assert simulation.body_bytes == 20 * CHUNK


def test_a_chunk_stuck_half_way_cannot_spoil_the_delivered_blob():
    simulation = Simulation("hypercube", 4)
    target, places = simulation.endpoints[1], []
    receive_body = target.receive_body

    def stick(neighbour, body):
        if neighbour == 0 and len(places) < 1:
            places.append(body)
            simulation.broken[0, 1] = False
        elif neighbour != 0:
            receive_body(neighbour, body)
            places[0][:] = bytes(CHUNK)  # The stuck transfer writes rubbish, late.

    target.receive_body = stick
    simulation.send(0, 1, 3 * CHUNK)
    simulation.run()
    assert simulation.all_arrived()


@pytest.mark.parametrize("kind", ["yoon", "binomial"])
def test_a_broadcast_takes_n_steps_and_each_byte_crosses_one_link_for_each_node(kind):
    simulation = Simulation("hypercube", 16)
    simulation.broadcast(9, range(16), 10 * CHUNK, kind)
    simulation.run()
    assert simulation.all_arrived()
    assert simulation.body_bytes == 15 * 10 * CHUNK
    for (root, member), [receipt] in simulation.outcomes.items():
        assert len(receipt.paths[0]) - 1 == (root ^ member).bit_count()


def test_a_dead_member_does_not_hold_up_the_others():
    simulation = Simulation("hypercube", 8)
    simulation.broken[4] = False
    simulation.broadcast(0, range(8), 12 * CHUNK)
    simulation.broadcast(0, range(8))
    simulation.run(lambda: simulation.open == 2, seconds=2 * DISCOVERY)
    simulation.run()
    assert simulation.failures() == {(0, 4)}
    assert all(simulation.received[pair] == sent for pair, sent in simulation.sent.items() if pair != (0, 4))


def saturate(simulation, way):
    """Fill every lane, and return the most that a relay held."""
    for source, target in permutations(simulation.network.nodes, 2):
        for _ in range(6):
            simulation.send(source, target, 1, way)
    peak = 0

    def finished():
        nonlocal peak
        peak = max(peak, *(endpoint.router.relaying for endpoint in simulation.endpoints.values()))
        return not simulation.open

    simulation.run(finished, seconds=20)
    return peak


@pytest.fixture
def ring(monkeypatch):
    """A ring, whose routes wait for each other in a circle, with room for two packets in a lane."""
    monkeypatch.setattr(router, "LANE_WINDOW", 32 << 10)
    return Simulation("torus-cube:7x1x1")


@pytest.mark.parametrize("way", WAYS)
def test_the_smallest_buffers_do_not_deadlock(ring, way):
    peak = saturate(ring, way)
    assert ring.all_arrived()
    lanes_each_way = 6
    assert 0 < peak <= 2 * lanes_each_way * 2 * router.LANE_WINDOW


def test_they_would_with_one_lane(ring, monkeypatch):
    monkeypatch.setattr(router._Port, "__missing__", lambda port, _: port.setdefault(0, router._Lane(port)))
    with pytest.raises(AssertionError, match="stuck"):
        saturate(ring, "single")


def test_detours_do_not_deadlock_and_default_routes_need_one_lane(monkeypatch):
    monkeypatch.setattr(router, "LANE_WINDOW", 32 << 10)
    simulation = Simulation("hypercube", 8)

    def lanes():
        return {n for s in simulation.endpoints.values() for port in s.router._ports.values() for n in port}

    saturate(simulation, "single")
    assert lanes() == {0}
    simulation.broken = dict.fromkeys([(0, 1), (2, 3), (4, 6), (5, 7)], False)
    simulation.wait(DISCOVERY)
    saturate(simulation, "single")
    assert len(lanes()) > 1
    assert simulation.all_arrived()
    hops = {link(*hop) for results in simulation.outcomes.values() for hop in pairwise(results[-1].paths[0])}
    assert hops.isdisjoint(simulation.broken)
