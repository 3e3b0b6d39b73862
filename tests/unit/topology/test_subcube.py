import random
from collections import Counter
from itertools import combinations, pairwise, product

import pytest

from hcrt.topology.faults import Faults
from hcrt.topology.routes import route
from hcrt.topology.subcube import Subcube, cover, gray, moving_distance, node_mapping, position
from tests.helpers.topology import cube, nodes, random_subcube, subcube, vectors

PAPER = vectors("chen_shin_1990")
COUNTER = PAPER["derived_counterexamples"]
MOVES = [
    *PAPER["fig7_migration"]["tasks"],
    *COUNTER["wrap_task_moves_a_module_up"]["tasks"],
    *COUNTER["no_downward_only_compaction"]["a1_with_wrap_task_last"],
    *COUNTER["two_tasks_meet_on_a_node"]["tasks"],
]


def sdf(source, target):
    return route(cube(8), source, target, Faults())


def move_paths(task):
    mapping = node_mapping(subcube(task["source"]), subcube(task["destination"]))
    return [sdf(*ends) for ends in mapping.items()]


def test_gray_code_is_the_papers_and_position_inverts_it():
    assert [gray(at) for at in range(8)] == nodes(PAPER["fig2_gray_codes"][0]["code"])
    assert all(position(gray(at)) == at for at in [*range(2000), 2**21 - 1, 2**70 + 5])


def test_a_subcube_lists_and_contains_its_nodes():
    piece = Subcube(0b0100, 0b1001)
    assert (piece.dimension, piece.size, piece.nodes) == (2, 4, (0b0100, 0b0101, 0b1100, 0b1101))
    assert tuple(node for node in range(32) if node in piece) == piece.nodes


@pytest.mark.parametrize("example", PAPER["node_mapping_examples"] + PAPER["derived_node_mapping_general"])
def test_node_mapping_examples(example):
    source, target = subcube(example["source"]), subcube(example["destination"])
    mapping = node_mapping(source, target)
    assert mapping == dict(map(nodes, example["mapping"].items()))
    assert moving_distance(source, target) == example["moving_distance"]
    assert sum((a ^ b).bit_count() for a, b in mapping.items()) == example["total_steps"]


def test_node_mapping_keeps_distances_and_no_node_could_travel_less_on_average():
    rng = random.Random(1)
    for _ in range(300):
        dimension = rng.randint(0, 4)
        source, target = (random_subcube(rng, 7, dimension) for _ in range(2))
        mapping = node_mapping(source, target)
        assert sorted(mapping.values()) == list(target.nodes)
        assert {(a ^ b).bit_count() for a, b in mapping.items()} == {moving_distance(source, target)}
        assert all(
            (a ^ b).bit_count() == (mapping[a] ^ mapping[b]).bit_count() for a, b in combinations(mapping, 2)
        )
        ones = [[sum(node >> at & 1 for node in side.nodes) for at in range(7)] for side in (source, target)]
        assert moving_distance(source, target) * source.size == sum(
            abs(a - b) for a, b in zip(*ones, strict=True)
        )


@pytest.mark.parametrize("path", [*PAPER["a2_paths"], *PAPER["derived_a2_paths"].values()])
def test_sdf_examples(path):
    assert sdf(int(path[0], 2), int(path[-1], 2)) == nodes(path)


def test_sdf_routes_are_shortest_and_monotone_in_position():
    for source, target in product(range(64), repeat=2):
        positions = [position(node) for node in sdf(source, target)]
        assert len(positions) - 1 == (source ^ target).bit_count()
        assert all((a < b) == (positions[0] < positions[-1]) for a, b in pairwise(positions))


@pytest.mark.parametrize("task", MOVES, ids=lambda task: f"{task['source']}-{task['destination']}")
def test_moves_take_the_paths_of_figure_7_and_of_the_counterexamples(task):
    source, target = subcube(task["source"]), subcube(task["destination"])
    assert move_paths(task) == [nodes(path) for path in task["paths"]]
    assert moving_distance(source, target) == task["moving_distance"]
    assert set(map(position, source.nodes)) == set(task["source_positions"])
    assert set(map(position, target.nodes)) == set(task["destination_positions"])


def test_modules_can_meet_on_a_node():
    figure, meeting = PAPER["fig7_migration"], COUNTER["two_tasks_meet_on_a_node"]
    general = COUNTER["general_subcubes_not_stepwise_disjoint"]
    collision = figure["derived_cross_task_collision"]
    colliding = [figure["tasks"][number - 1] for number in collision["tasks"]]
    assert move_paths(general) == [nodes(path) for path in general["paths"]]
    for tasks, where in [(colliding, collision), (meeting["tasks"], meeting), ([general], general)]:
        present = Counter(path[where["step"]] for task in tasks for path in move_paths(task))
        assert present[int(where["node"], 2)] == 2


def test_cover_is_exact_and_disjoint():
    rng = random.Random(2)
    for _ in range(200):
        chosen = rng.sample(range(64), rng.randint(0, 64))
        assert sorted(node for piece in cover(chosen) for node in piece.nodes) == sorted(chosen)


def test_cover_finds_one_subcube_or_two():
    rng = random.Random(3)
    for _ in range(500):
        a, b = (random_subcube(rng, 6, rng.randint(0, 4)) for _ in range(2))
        assert cover(a.nodes) == [a]
        if set(a.nodes).isdisjoint(b.nodes):
            assert len(cover(a.nodes + b.nodes)) <= 2


def test_an_incomplete_cube_is_one_subcube_for_each_bit_of_its_size():
    assert all(len(cover(map(gray, range(size)))) == size.bit_count() for size in range(130))
