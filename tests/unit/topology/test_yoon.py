"""The thesis's tables and examples, against hcrt's rows. Bits are given by number here, as there."""

from collections import Counter
from itertools import accumulate, chain, combinations, pairwise, permutations, product
from math import comb, factorial, prod
from operator import xor

import pytest

from hcrt.topology.disjoint import disjoint_paths
from hcrt.topology.faults import Faults, link
from hcrt.topology.subcube import Subcube, bits
from hcrt.topology.yoon import follow, long_rows, relevant, short_rows, yoon_paths
from tests.helpers.topology import assert_disjoint, cube, nodes, vectors

THESIS = vectors("yoon_1993")
COUNTS = THESIS["counts"]


def masks(sequence):
    return [1 << at for at in sequence]


def walk(flips):
    return [0, *accumulate(flips, xor)]


def shifted_paths(sequence):
    return [walk(chain(*row)) for row in short_rows(masks(sequence))]


def ways(row):
    return [tuple(chain(*blocks)) for blocks in product(*map(permutations, row))]


def reach(row):
    """The subcubes in which a row can move."""
    starts = walk(map(sum, row))
    return [Subcube(start & ~sum(block), sum(block)) for start, block in zip(starts, row, strict=False)]


def owned(row):
    return {node for part in reach(row) for node in part.nodes}


def faults_of(example):
    links = frozenset(link(*nodes(ends)) for ends in example.get("faulty_links", ()))
    return Faults(frozenset(nodes(example.get("faulty_nodes", ()))), links)


def test_the_shifted_matrix():
    figure, example = THESIS["fig_3_3_spgm"], THESIS["running_example"]
    assert shifted_paths(figure["sequence"]) == [nodes(path) for path in figure["paths"]]
    assert shifted_paths(figure["sequence"]) == [walk(masks(row)) for row in figure["matrix"]]
    paths = disjoint_paths(cube(example["n"]), 0, int(example["destination"], 2), Faults())
    assert (
        paths[:6] == shifted_paths(example["differing_bits"]) == [walk(masks(row)) for row in example["spgm"]]
    )
    assert [path[1] for path in paths[6:]] == masks(example["equal_bits"])


def test_tables_3_1_to_3_4():
    for k, total, used, unused in THESIS["table_3_1"]["rows"]:
        count = len(set(chain(*shifted_paths(range(k)))))
        assert (cube(k).size, count, total - count) == (total, used, unused)
    for k, total, used, unused in THESIS["table_3_2"]["rows"]:
        count = len({hop for path in shifted_paths(range(k)) for hop in pairwise(path)})
        assert (sum(len(cube(k).neighbours(n)) for n in range(2**k)), count) == (2 * total, used)
        assert total - count == unused
    for k, per_stage in THESIS["table_3_3_nodes_per_stage"].items():
        assert list(Counter(cube(int(k)).distance(0, n) for n in range(2 ** int(k))).values()) == per_stage
        used = [len(set(stage)) for stage in zip(*shifted_paths(range(int(k))), strict=True)]
        assert [a - b for a, b in zip(per_stage, used, strict=True)] == THESIS["table_3_4_unused_per_stage"][
            k
        ]


def test_tables_5_1_to_5_3():
    for n, rows in THESIS["tables_5_1_to_5_3"]["rows_by_n"].items():
        for k, used, possible, never in rows:
            assert len(set(chain(*disjoint_paths(cube(int(n)), 0, 2**k - 1, Faults())))) == used
            detours = long_rows(masks(range(k)), masks(range(k, int(n))))
            assert 2**k + sum(reach(row)[1].size for row in detours) == possible == 2 ** int(n) - never
            if int(n) <= 10:
                assert len(relevant(Faults(frozenset(range(2 ** int(n)))), 0, 2**k - 1).nodes) == possible


@pytest.mark.parametrize("example", THESIS["q4_examples"])
def test_examples_in_the_4_cube(example):
    assert yoon_paths(cube(4), 0, 15, faults_of(example)) == [nodes(path) for path in example["paths"]]


@pytest.mark.parametrize("name", ["node_fault_example", "link_fault_example"])
def test_another_sequence_avoids_the_faults(name):
    example = THESIS[name]
    faults, target = faults_of(example), int(example["destination"], 2)
    hit = shifted_paths(example["sequence_hitting_all"])
    assert faults.nodes <= set(chain(*hit))
    assert faults.links <= {link(*hop) for path in hit for hop in pairwise(path)}
    assert_disjoint(shifted_paths(example["sequence_avoiding_all"]), 0, target, faults)
    paths = yoon_paths(cube(example["n"]), 0, target, faults)
    assert_disjoint(paths, 0, target, faults)
    assert [len(path) - 1 for path in paths] == [6] * 6 + [8] * 4


def test_three_faults_that_need_a_permuted_row():
    example = THESIS["permutation_needed_example"]
    faults, printed = faults_of(example), [nodes(path) for path in example["paths"]]
    works = any(all(map(faults.spare, shifted_paths(order))) for order in permutations(range(5)))
    assert works == example["some_plain_spgm_works"]
    assert [walk(masks(row)) for row in example["matrix"]] == printed

    first = example["matrix"][0]
    rotations = [first[shift:] + first[:shift] for shift in range(5)]
    matrix = {tuple(masks(row)) for row in example["matrix"]}
    allowing = [order for order in rotations if matrix <= set(chain(*map(ways, short_rows(masks(order)))))]
    assert sorted(allowing) == example["derived_sequences_whose_blocks_allow_it"]
    for order in allowing:
        assert_disjoint([follow(row, 0, faults.allow) for row in short_rows(masks(order))], 0, 31, faults)
    assert [len(path) - 1 for path in disjoint_paths(cube(5), 0, 31, faults)] == [5] * 5


@pytest.mark.parametrize(("name", "matrix"), THESIS["node_disjoint_matrices"].items())
def test_printed_matrices_are_disjoint(name, matrix):
    assert_disjoint([walk(masks(row)) for row in matrix], 0, sum(masks(matrix[0])), Faults())
    if name in ("theorem_3_2", "chapter4_not_derivable_from_any_spgm"):
        rows = {tuple(masks(row)) for row in matrix}
        orders = permutations(masks(matrix[0]))
        derivable = any(rows <= set(chain(*map(ways, short_rows(list(order))))) for order in orders)
        assert derivable == (name == "theorem_3_2")


def test_long_paths():
    example = THESIS["long_paths_example"]
    target = int(example["destination"], 2)
    rows = long_rows(bits(target), bits(target ^ (2 ** example["n"] - 1)))
    assert all(
        tuple(masks(printed)) in ways(row) for printed, row in zip(example["matrix"], rows, strict=True)
    )
    assert prod(len(ways(row)) for row in rows) == example["number_of_matrices"]


def test_counts_of_matrices():
    for k, count in COUNTS["spgms_by_k"].items():
        matrices = {frozenset(map(tuple, shifted_paths(order))) for order in permutations(range(int(k)))}
        assert len(matrices) == count
        for weight, avoiding in COUNTS["spgms_avoiding_one_node_by_k_then_weight"].get(k, {}).items():
            assert sum(2 ** int(weight) - 1 not in chain(*matrix) for matrix in matrices) == avoiding
    for k, count in COUNTS["theorem_3_2_matrices_by_k"].items():
        assert (
            prod(factorial(len(block)) for row in short_rows(masks(range(int(k)))) for block in row) == count
        )
    for n, count in COUNTS["subcube_divisions_by_n"].items():
        orders = permutations(masks(range(int(n))))
        assert len({frozenset(frozenset(owned(r)) for r in short_rows(list(o))) for o in orders}) == count


def count_shortest_path_sets(k):
    """Count stage by stage: each path takes one more bit, and no two take the same node."""
    stages = Counter({tuple(masks(range(k))): 1})
    for _ in range(k - 2):
        following = Counter()
        for heads, count in stages.items():
            for steps in product(*([head | bit for bit in bits(head ^ (2**k - 1))] for head in heads)):
                following[tuple(sorted(steps))] += count * (len(set(steps)) == k)
        stages = +following
    return stages.total()


@pytest.mark.parametrize(("k", "counts"), COUNTS["derived_shortest_path_sets_by_k"].items())
def test_the_method_reaches_only_some_sets_of_shortest_paths(k, counts):
    orders = permutations(masks(range(int(k))))
    reached = {frozenset(rows) for order in orders for rows in product(*map(ways, short_rows(list(order))))}
    assert {"all": count_shortest_path_sets(int(k)), "reachable_by_theorem_3_2": len(reached)} == counts


@pytest.mark.parametrize("example", THESIS["theorem_3_3_first_bit_of_owning_row"])
def test_each_inner_node_belongs_to_one_row(example):
    rows = {row[0][0]: owned(row) - {0, 1023} for row in short_rows(masks(example["sequence"]))}
    assert all(a.isdisjoint(b) for a, b in combinations(rows.values(), 2))
    assert sum(map(len, rows.values())) == sum(comb(10, weight) for weight in range(1, 10))
    assert all(int(node, 2) in rows[1 << first] for node, first in example["owner"].items())


@pytest.mark.parametrize("example", THESIS["derived_matrix_method_fails_but_n_paths_exist"])
def test_max_flow_finds_what_the_method_misses(example):
    arguments = cube(example["n"]), *nodes([example["source"], example["destination"]]), faults_of(example)
    paths = disjoint_paths(*arguments)
    assert len(yoon_paths(*arguments)) < len(paths) == example["max_disjoint_paths"]
    assert_disjoint(paths, *arguments[1:])
    assert list(map(len, paths)) == list(map(len, example["one_solution"]))
