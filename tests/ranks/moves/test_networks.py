"""Moves on the other networks, and embeddings that survive them."""

import os
import signal
import time
from itertools import pairwise

import pytest

import hcrt
from hcrt.schedule.records import Moved
from hcrt.topology.network import parse_network
from tests.helpers.cubes import by_value, until, world
from tests.helpers.moves import TIMEOUT, Stage

by_value(__name__)


def embedded(guest, folder):
    """Loop until told to end. Return this rank's first and last place, and its links at the end."""
    laid = hcrt.net.embed(guest)

    def step(state, i):
        time.sleep(0.005)
        return state[0], world().bcast((folder / "end").exists())

    first, _ = hcrt.iterate(step, lambda: (laid.place, False), until=lambda state: state[1])
    me = hcrt.here()
    return first, laid.place, [(me.node, me.nodes[rank]) for rank in laid.neighbours], laid.dilation


def embed(stage, on, guest):
    job = stage.submit(on, embedded, guest, stage.folder)
    stage.await_movable(job)
    return job


def assert_still_embedded(stage, job, network):
    for first, last, links, dilation in stage.end(job):
        assert (last, dilation) == (first, 1)
        assert links
        assert all(network.parse_node(b) in network.neighbours(network.parse_node(a)) for a, b in links)


def assert_moved_along_links(stage, job, network):
    [move] = stage.events(job, Moved)
    assert tuple(path[-1] for path in move.paths) == move.nodes
    assert all(b in network.neighbours(a) for path in move.paths for a, b in pairwise(path))


def test_a_ring_is_still_a_ring_on_an_overlapping_subcube(stage):
    job = embed(stage, "0**", "ring")
    stage.cube.migrate(job, "**1")
    assert_still_embedded(stage, job, parse_network("hypercube", 8))


def test_a_split_ring_becomes_a_true_one_when_its_pieces_are_joined(stage):
    pinned = [stage.occupy("010"), stage.occupy("101")]
    job = embed(stage, 4, "ring")
    for other in pinned:
        other.kill()
    stage.cube.migrate(job, "*1*")
    assert_still_embedded(stage, job, parse_network("hypercube", 8))


@pytest.fixture
def launch(tmp_path):
    cubes = []

    def launch(topology):
        cubes.append(hcrt.Cube(topology=topology, dir=tmp_path / "run"))
        return Stage(cubes[0], tmp_path), parse_network(topology, None)

    yield launch
    cubes[0].close()


def test_a_hex_cell_moves_down_a_tree_cube(launch):
    stage, network = launch("tree-cube:3")
    job = embed(stage, 6, "hex")
    assert stage.cube.compact() == []
    assert sorted(map(len, stage.cube.migrate(job))) == [2, 2, 3, 3, 3, 3]
    assert_moved_along_links(stage, job, network)
    assert_still_embedded(stage, job, network)


def test_a_torus_cube_runs_a_mixed_batch_with_a_migration_and_a_dead_node(launch):
    stage, network = launch("torus-cube:3x3x2")
    cube, mover, victim = stage.cube, stage.loop("0000*"), stage.loop(2)

    def batch():
        sums = {
            ranks: stage.submit(ranks, lambda: world().allreduce(1 + world().rank)) for ranks in (1, 2, 3, 6)
        }
        return sums, stage.run(["sh", "-c", "echo $HCRT_SIZE"], ranks=2)

    batches = [batch()]
    dead = stage.record(victim)["nodes"][0]
    os.kill(next(node["pid"] for node in cube.nodes() if node["address"] == dead), signal.SIGKILL)
    until(lambda: stage.record(victim)["attempts"] == 2)
    for sums, command in [*batches, batch()]:
        assert {ranks: job.result(TIMEOUT) for ranks, job in sums.items()} == {1: 1, 2: 3, 3: 6, 6: 21}
        assert command.result(TIMEOUT).stdout == "2\n2\n"

    held = {node[:-1] for job in (mover, victim) for node in stage.record(job)["nodes"]}
    to = min({"0101", "1001"} - held)
    until(lambda: sum(node["state"] == "busy" for node in cube.nodes()) == 4)
    assert cube.migrate(mover, to + "*") == stage.end(mover) == [to + "0", to + "1"]
    assert_moved_along_links(stage, mover, network)
    assert not any(dead in path for path in stage.paths(mover, 5))
    assert dead not in victim.rank_results(TIMEOUT)
