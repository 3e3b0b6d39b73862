import random
from itertools import combinations, pairwise

import networkx as nx
import pytest

from hcrt.topology.disjoint import disjoint_paths
from hcrt.topology.faults import Faults
from hcrt.topology.network import Hypercube
from tests.helpers.topology import assert_disjoint, cube, every_network, faulty_cases


@every_network
def test_the_number_of_paths_is_the_maximum(network):
    for source, target, faults, graph in faulty_cases(network, random.Random(1), 80):
        paths = disjoint_paths(network, source, target, faults)
        assert len(paths) == nx.node_connectivity(graph, source, target)
        assert all(nx.is_path(graph, path) for path in paths)
        assert_disjoint(paths, source, target, faults)


@pytest.mark.parametrize("dimension", range(1, 6))
def test_a_healthy_cube_has_k_paths_of_k_hops_and_the_others_take_two_more(dimension):
    for source, target in combinations(range(2**dimension), 2):
        k = (source ^ target).bit_count()
        paths = disjoint_paths(cube(dimension), source, target, Faults())
        assert [len(path) - 1 for path in paths] == [k] * k + [k + 2] * (dimension - k)
        assert_disjoint(paths, source, target, Faults())


def test_the_ends_themselves():
    down = Faults(frozenset({1}))
    assert disjoint_paths(cube(3), 1, 2, down) == disjoint_paths(cube(3), 2, 1, down) == []
    assert disjoint_paths(cube(3), 2, 2, down) == [[2]]


class CountingCube(Hypercube):
    visits = 0

    def neighbours(self, node):
        self.visits += 1
        return super().neighbours(node)


def around(node, indexes):
    return {node ^ 1 << at for at in indexes}


# Each leaves the end's neighbours, or the ends themselves, few ways out.
HARD_FAULTS = {
    "beside both ends": lambda s, t, order: around(s, order[:9]) | around(t, order[9:19]),
    "target's neighbour walled in": lambda s, t, order: around(t ^ 1 << order[0], order[1:]),
    "source's neighbour walled in": lambda s, t, order: around(s ^ 1 << order[0], order[1:]),
    "one way out of a neighbour": lambda s, t, order: around(t ^ 1 << order[0], order[2:]),
    "two hops from the target": lambda s, t, order: {t ^ 1 << a ^ 1 << b for a, b in pairwise(order)},
}


@pytest.mark.parametrize("name", HARD_FAULTS)
def test_19_faults_in_a_20_cube_are_passed_with_little_search(name):
    rng = random.Random(2)
    for k in range(1, 21):
        network, source = CountingCube(2**20), rng.getrandbits(20)
        target = source ^ sum(1 << at for at in rng.sample(range(20), k))
        down = frozenset(HARD_FAULTS[name](source, target, rng.sample(range(20), 20)) - {source, target})
        paths = disjoint_paths(network, source, target, Faults(down))
        assert network.visits < 1000
        assert_disjoint(paths, source, target, Faults(down))
        assert all((a ^ b).bit_count() == 1 for path in paths for a, b in pairwise(path))

        def ways_out(end, other, down=down):
            alive = set(around(end, range(20))) - down
            return sum(node == other or bool(around(node, range(20)) - down - {end}) for node in alive)

        assert len(paths) == min(ways_out(source, target), ways_out(target, source))
