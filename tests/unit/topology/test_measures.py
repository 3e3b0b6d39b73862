from itertools import combinations, permutations
from math import ceil, factorial

import networkx as nx
import pytest

from hcrt.errors import Refused
from hcrt.topology.families import parse_any, recurrent_links, recurrent_sizes
from hcrt.topology.measures import measure
from hcrt.topology.network import Hypercube
from hcrt.topology.permutation import rotate
from tests.helpers.topology import cube, every_network, reference_graph, vectors

MEERTENS = vectors("meertens_1979")
EXACT = MEERTENS["derived_exact_shift_depth"]
LISTED = [f"shuffle-exchange:{dimension}" for dimension in range(1, 7)]
LISTED += [
    f"recurrent:{family}"
    for family in ["1,1:0", "1,1:1", "1,1:4", "2,1:7", "1,1,1:1", "1,1,1:3", "1,1,2:4", "1,2,2,3:5"]
]


def graph_of(network):
    if not hasattr(network, "links"):
        return reference_graph(network)
    graph = nx.empty_graph(network.size)
    graph.add_edges_from(network.links)
    return graph


def assert_true_figures(network):
    graph = graph_of(network)
    degree = max(degree for _, degree in graph.degree)
    connectivity = nx.node_connectivity(graph)
    assert measure(network)[:5] == (
        len(graph),
        graph.number_of_edges(),
        degree,
        nx.diameter(graph),
        connectivity,
    )


@every_network
def test_formulas_agree_with_networkx(network):
    assert_true_figures(network)


def test_formulas_hold_for_every_incomplete_cube():
    for size in range(1, 41):
        assert_true_figures(Hypercube(size))


@pytest.mark.parametrize("spec", LISTED)
def test_figures_of_meertens_families(spec):
    assert_true_figures(parse_any(spec, None))


@pytest.mark.parametrize("row", vectors("kini_torus_hypercube")["derived_networks"]["rows"])
def test_figures_of_torus_cubes(row):
    assert list(measure(parse_any("torus-cube:{}x{}x{}".format(*row), None))[:5]) == row[3:]


def test_the_hypercube_as_a_recurrent_family():
    family = MEERTENS["hypercube_family"]
    earlier_lines = 0
    for dimension, *row in family["rows"]:
        figures = measure(cube(dimension))
        lines = 2 * figures.links
        assert [
            figures.nodes,
            lines - 2 * earlier_lines,
            lines,
            figures.lines_per_node,
            2 * figures.degree,
        ] == row
        assert recurrent_sizes(family["offsets"], dimension)[-1] == figures.nodes
        earlier_lines = lines


@pytest.mark.parametrize(
    "family", MEERTENS["derived_formula2_examples"], ids=lambda family: str(family["offsets"])
)
def test_formula_2_counts_the_lines_that_are_built(family):
    sizes = recurrent_sizes(family["offsets"], 10)
    assert sizes == family["N"]
    for depth, lines in enumerate(family["C"]):
        by_formula = sum(sizes[depth - q] * family["new_lines_c"][q] for q in range(1, depth + 1))
        assert 2 * len(recurrent_links(family["offsets"], depth)) == by_formula == lines


def test_a_recurrent_family_of_bounded_degree_is_slower_than_shuffle_exchange_can_be():
    recurrent, shuffle = (
        measure(parse_any(spec, None)) for spec in ("recurrent:1,1,1:6", "shuffle-exchange:10")
    )
    assert recurrent.degree == shuffle.degree == 3
    assert recurrent.nodes < shuffle.nodes
    assert recurrent.cut_bound > shuffle.constructive_bound


def basic_permutations(size, lines):
    moves = lines | {(node, node) for node in range(size)}
    return [bytes(shift) for shift in permutations(range(size)) if moves.issuperset(enumerate(shift))]


def permutations_by_depth(size, shifts):
    tables = [shift.ljust(256) for shift in shifts]
    layer = seen = {bytes(range(size))}
    counts = [1]
    while len(seen) < factorial(size):
        layer = {state.translate(table) for state in layer for table in tables} - seen
        seen = seen | layer
        counts.append(len(layer))
    return counts


def best_cut_bound(size, lines):
    parts = (set(part) for count in range(1, size) for part in combinations(range(size), count))
    return max(
        ceil(min(len(part), size - len(part)) / sum(a in part and b not in part for a, b in lines))
        for part in parts
    )


def lines_of(network):
    return set(nx.convert_node_labels_to_integers(graph_of(network)).to_directed().edges)


@pytest.mark.parametrize("family", [key for key in EXACT if key != "columns"])
@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_exact_shift_depths_lie_within_the_bounds(family, dimension):
    network = parse_any(f"{'hypercube' if 'hypercube' in family else 'shuffle-exchange'}:{dimension}", None)
    lines = lines_of(network)
    if "one_way" in family:
        lines = {(a, b) for a, b in lines if b in (a ^ 1, rotate(a, 1, dimension))}
    shifts = basic_permutations(network.size, lines)
    if "swaps_only" in family:
        shifts = [shift for shift in shifts if all(shift[to] == at for at, to in enumerate(shift))]
    counts = permutations_by_depth(network.size, shifts)
    figures, depth = measure(network), len(counts) - 1

    assert [dimension, len(lines), len(shifts), depth, counts, figures.cut_bound] == EXACT[family][
        dimension - 1
    ]
    assert best_cut_bound(network.size, lines) == figures.cut_bound <= depth <= figures.constructive_bound


@pytest.mark.parametrize(
    "spec",
    [
        "hypercube",
        "torus-cube:3x1x2",
        "torus-cube:1x7x1",
        "torus-cube:4x1x1",
        "tree-cube:2",
        "recurrent:1,2:4",
    ],
)
def test_the_bounds_hold_on_the_other_networks(spec):
    network = parse_any(spec, 6)
    lines, figures = lines_of(network), measure(network)
    depth = len(permutations_by_depth(network.size, basic_permutations(network.size, lines))) - 1
    assert figures.cut_bound <= best_cut_bound(network.size, lines) <= depth <= figures.constructive_bound


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("star:3", "unknown topology 'star:3'.*shuffle-exchange:D"),
        ("shuffle-exchange", "needs a dimension"),
        ("shuffle-exchange:0", "needs a dimension"),
        ("shuffle-exchange:15", "more than 16,384 nodes"),
        ("shuffle-exchange:9999999999", "too large"),
        ("recurrent:1:4", "2 to 16 offsets"),
        ("recurrent:2,3:4", "the smallest of them 1"),
        ("recurrent:0,1:4", "the smallest of them 1"),
        ("recurrent:1,2", "then a depth"),
        ("recurrent:1,1,1:20", "more than 16,384 nodes"),
        ("recurrent:1,2:9999999999", "too large"),
    ],
)
def test_bad_families_are_refused(spec, complaint):
    with pytest.raises(Refused, match=complaint):
        parse_any(spec, None)
