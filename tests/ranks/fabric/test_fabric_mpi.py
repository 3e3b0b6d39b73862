"""The fabric on real ranks: 16 of them, or an incomplete cube of 11."""

import random
import time
from itertools import combinations

import psutil
import pytest
from xxhash import xxh3_64_intdigest

from hcrt.errors import Refused, Unreachable
from hcrt.fabric.frames import CHUNK
from hcrt.fabric.outside import Receipt
from hcrt.fabric.router import LANE_WINDOW
from hcrt.topology.faults import Faults, link
from hcrt.wire.blob import Blob

pytestmark = pytest.mark.mpi(min_size=11)


@pytest.fixture(scope="module")
def shared_node(rank):
    from tests.helpers.fabric_ranks import Node

    return Node(rank, "hypercube")


@pytest.fixture
def node(shared_node, rank):
    shared_node.reset()
    rank.destinations.clear()
    yield shared_node
    assert rank.destinations <= {
        shared_node.ranks[n] for n in shared_node.network.neighbours(shared_node.address)
    }


def body(size):
    return (random.Random(size).randbytes(251) * (size // 251 + 1))[:size]


def expected(sizes):
    return [(b"%d" % index, xxh3_64_intdigest(body(size))) for index, size in enumerate(sizes)]


def all_receipts(node):
    return all(isinstance(outcome, Receipt) for outcome in node.outcomes)


def test_a_message_takes_the_sdf_route(node, rank):
    source, target = (0b1010, 0b0001) if rank.size == 16 else (0b1111, 0b0001)
    if node.address == source:
        node.send(target, b"")
    node.finish()
    if node.address == source:
        [path] = node.outcomes[0].paths
        assert path[1:] == ([0b0010, 0b0011, 0b0001] if rank.size == 16 else [0b0111, 0b0011, 0b0001])
        assert rank.destinations
        assert node.fabric.take_traffic()[path[1]] > 0


def test_a_redundant_message_takes_disjoint_paths_and_arrives_once(node, rank):
    source, target = 0b0100, 0b0111
    if node.address == source:
        node.send(target, b"0", body(9), mode="redundant", all_copies=True)
    node.finish()
    if node.address == source:
        paths = node.outcomes[0].paths
        assert sorted(len(path) - 1 for path in paths) == [2, 2, 4, 4]
        assert all(set(a) & set(b) == {source, target} for a, b in combinations(paths, 2))
    assert node.received == ({source: expected([9])} if node.address == target else {})


def test_a_node_sends_to_itself_and_refuses_nonsense(node):
    kinds = []
    node.on_delivery = lambda delivery: kinds.append(type(delivery.body))
    for index, size in enumerate([CHUNK, 5]):
        node.send(node.address, b"%d" % index, body(size))
    node.finish()
    assert node.received == {node.address: expected([CHUNK, 5])}
    assert kinds == [Blob, bytes]
    with pytest.raises(Refused, match="no node"):
        node.fabric.send(99, b"")
    with pytest.raises(Refused, match="choose mode"):
        node.fabric.send(0, b"", mode="redundant", route="kini")
    with pytest.raises(Refused, match="yoon or binomial"):
        node.fabric.broadcast([0], b"", b"", tree="oak")


def test_a_node_declared_down_is_avoided_until_it_is_up(node):
    source, frozen, target = 0b0000, 0b0001, 0b0011
    for tell in (lambda: node.fabric.node_down(frozen, for_good=False), lambda: node.fabric.node_up(frozen)):
        tell()
        node.rank.meet()
        if node.address == source:
            node.send(target, b"")
        node.finish()
    if node.address == source:
        assert [frozen in receipt.paths[0] for receipt in node.outcomes] == [False, True]


@pytest.mark.parametrize("corrupt", [False, True])
def test_three_silent_faults_in_mid_transfer_lose_nothing(node, corrupt):
    broken, faults = 0b0101, [(0b0101,), (0b0100, 0b0110), (0b0010, 0b0011)]
    healthy = [address for address in node.network.nodes if address != broken]
    sizes = [1, 5000, 2 * CHUNK + 1, 70_000, 3]
    ways = [{}, {"mode": "redundant"}, {"route": "kini"}]
    if node.address != broken:
        for target in healthy:
            for index, size in enumerate(sizes):
                node.send(target, b"%d" % index, body(size), **ways[(node.address + target) % 3])
    # Each node breaks once some chunks have left it, while most are still to come.
    passed = []
    node.fabric.take_traffic()
    node.rank.poll(lambda: passed.extend(node.fabric.take_traffic().values()) or sum(passed) > 3 * CHUNK)
    for ends in faults:
        node.fabric.inject(ends, corrupt)
    node.finish()
    if node.address != broken:
        known = Faults(frozenset({broken}), frozenset(link(*ends) for ends in faults[1:]))
        node.rank.loop.run(lambda: node.faults == known)
    node.rank.meet()

    assert all_receipts(node)
    assert node.received == ({} if node.address == broken else dict.fromkeys(healthy, expected(sizes)))


@pytest.mark.parametrize("tree", ["yoon", "binomial"])
def test_a_broadcast_reaches_each_node_once_in_n_steps(node, tree):
    root, size = 0b0001, 5 * CHUNK + 7
    if node.address == root:
        node.broadcast(node.network.nodes, b"0", body(size), tree=tree)
    node.finish()
    assert node.received == {root: expected([size])}
    if node.address == root:
        assert node.outcomes[0].reached == set(node.network.nodes)
        assert node.outcomes[0].steps == max((root ^ other).bit_count() for other in node.network.nodes)


def test_with_a_node_cut_off_the_rest_are_served_and_its_sender_is_told(node):
    root, lost, sizes = 0b0000, 0b0011, [3 * CHUNK, 1]
    for ends in [*((lost, other) for other in node.network.neighbours(lost)), (root, 0b0100)]:
        node.fabric.inject(ends, corrupt=False)
    node.rank.meet()
    if node.address == root:
        node.broadcast(node.network.nodes, b"0", body(sizes[0]))
        for target in node.network.nodes:
            node.send(target, b"1", body(sizes[1]))
    node.finish()
    received, outcomes = dict(node.received), list(node.outcomes)
    node.reset()
    if node.address == root:
        node.send(lost, b"0", body(7))
    node.finish()

    assert received == ({} if node.address == lost else {root: expected(sizes)})
    assert node.received == ({root: expected([7])} if node.address == lost else {})
    if node.address == root:
        coverage, error = (outcome for outcome in outcomes if not isinstance(outcome, Receipt))
        assert coverage.reached == set(node.network.nodes) - {lost}
        assert isinstance(error, Unreachable)
        assert str(error) == "node 0000 cannot send to node 0011: faults cut every path"


def test_ten_thousand_messages_with_a_slow_receiver_need_bounded_memory(node, rank):
    nodes, slow = node.network.nodes, 0b0110
    sizes = [round(16e6 ** (step / 24)) for step in range(25)]
    bodies = {size: body(size) for size in sizes}
    digests = {size: xxh3_64_intdigest(data) for size, data in bodies.items()}
    count = -(-10_000 // (len(nodes) * (len(nodes) - 1)))

    def plan(source, target):
        return random.Random(source * 16 + target).choices(sizes, [8] * 19 + [1] * 6, k=count)

    process, peak, router = psutil.Process(), {"private": 0, "relaying": 0}, node.fabric._endpoint.router

    def private():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def on_delivery(delivery):
        peak.update(private=max(peak["private"], private()), relaying=max(peak["relaying"], router.relaying))
        if node.address == slow:
            time.sleep(0.003)

    before, node.on_delivery = private(), on_delivery
    others = [other for other in nodes if other != node.address]
    for target in others:
        for index, size in enumerate(plan(node.address, target)):
            node.send(target, b"%d" % index, bodies[size])
    node.finish()

    assert all_receipts(node)
    for source in others:
        sent = enumerate(plan(source, node.address))
        assert node.received[source] == [(b"%d" % index, digests[size]) for index, size in sent]
    lanes = sum(len(port) for port in router._ports.values())
    assert peak["relaying"] <= lanes * (LANE_WINDOW + 2 * CHUNK)
    assert peak["private"] - before < 96 << 20
