import random
from collections import Counter

import networkx as nx
import pytest

from hcrt.errors import Refused
from hcrt.topology.embedding import embed
from hcrt.topology.measures import measure
from hcrt.topology.network import parse_network
from hcrt.topology.subcube import node_mapping
from tests.helpers.topology import cube, every_network, random_subcube, reference_graph, vectors

PAPER = vectors("qatawneh_hex_cells")


def on_whole(spec, guest):
    network = parse_network(spec, None)
    nodes = network.rank_order(network.nodes)
    return network, nodes, embed(network, nodes, guest)


def guest_graph(embedding):
    return nx.Graph((a, b) for a, others in enumerate(embedding.neighbours) for b in others if a != b)


@pytest.mark.parametrize("example", PAPER["examples"], ids=lambda example: example["d"])
def test_hex_cells_are_those_of_the_papers_examples(example):
    network, nodes, embedding = on_whole(f"tree-cube:{example['d']}", "hex")
    for cell, printed in zip(embedding.cells, example["cells"], strict=True):
        assert [list(embedding.places[rank]) for rank in cell] == printed["nodes"]
        assert [network.name(nodes[rank]) for rank in cell] == printed["labels"]
    assert (embedding.places[-1], embedding.neighbours[-1], network.name(nodes[-1])) == (None, [], "root")
    assert embedding.dims is None


def lies_flat(cells):
    """Lay each hexagon against the earlier one that shares its first side, and see if corners meet."""
    sides = [(1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)]
    spots, centres = {cells[0][0]: (0, 0), cells[0][1]: (1, 0)}, {}
    for cell in cells:
        (x, y), (next_x, next_y) = spots[cell[0]], spots[cell[1]]
        heading = sides.index((next_x - x, next_y - y))
        either = {
            (x + sides[(heading + turn) % 6][0], y + sides[(heading + turn) % 6][1]): turn for turn in (1, -1)
        }
        either.pop(centres.get(cell[0]), None)  # The earlier hexagon lies on that side.
        centre, turn = either.popitem()
        for at, corner in enumerate(cell):
            spots[corner], centres[corner] = (x, y), centre
            step = sides[(heading + turn * at) % 6]
            x, y = x + step[0], y + step[1]
    return len(set(spots.values())) == len(spots)


@pytest.mark.parametrize("row", PAPER["derived_metrics"]["rows"], ids=lambda row: row[0])
def test_measures_of_the_hex_cells(row):
    network, _, embedding = on_whole(f"tree-cube:{row[0]}", "hex")
    guest, host = guest_graph(embedding), measure(network)
    counts = [len(embedding.cells), len(guest), guest.number_of_edges(), host.nodes, host.links]
    measures = [embedding.dilation, embedding.congestion, round(embedding.expansion, 4)]
    assert [*counts, *measures, lies_flat(embedding.cells)] == row[1:]
    claimed = PAPER["claimed"]
    assert measures[:2] == [claimed["dilation"], claimed["congestion"]]
    assert embedding.expansion != claimed["expansion"]


@pytest.mark.parametrize(
    ("guest", "dimension"),
    [
        ("ring", 1),
        ("ring", 2),
        ("ring", 5),
        ("torus:4x4", 4),
        ("torus:2x8", 5),
        ("torus:4x2x4", 5),
        ("torus:6x4", 5),
        ("torus:6x6", 6),
    ],
)
def test_neighbours_in_a_subcube_are_one_hop_apart_however_often_it_moves(guest, dimension):
    rng = random.Random(1)
    here = random_subcube(rng, 8, dimension)
    nodes = cube(8).rank_order(here.nodes)
    for _ in range(20):
        embedding = embed(cube(8), nodes, guest)
        assert all((nodes[a] ^ nodes[b]).bit_count() == 1 for a, b in guest_graph(embedding).edges)
        assert (embedding.dilation, embedding.congestion) == (1, 1)
        there = random_subcube(rng, 8, dimension)
        mapping = node_mapping(here, there)
        here, nodes = there, [mapping[node] for node in nodes]


@pytest.mark.parametrize("dims", [(3, 3), (4, 4), (5, 3), (3, 4), (6, 2), (1, 7), (3, 3, 2), (2, 3, 4)])
@pytest.mark.parametrize("spare", [0, 3, 40])
def test_a_torus_has_the_neighbours_of_a_cartesian_communicator(dims, spare):
    grid = sorted(nx.grid_graph(dims[::-1]))
    embedding = embed(cube(6), range(len(grid) + spare), "torus:" + "x".join(map(str, dims)))
    assert sorted(filter(None, embedding.places)) == grid
    assert (embedding.dims, embedding.expansion) == (dims, (len(grid) + spare) / len(grid))
    for place, others in zip(embedding.places, embedding.neighbours, strict=True):
        assert len(others) == (2 * len(dims) if place else 0)
        for at, other in enumerate(others):
            expected = list(place)
            expected[at // 2] = (place[at // 2] + (1 if at % 2 else -1)) % dims[at // 2]
            assert list(embedding.places[other]) == expected


def test_a_ring_of_any_length_closes_in_one_hop_or_if_odd_in_two():
    for count in range(2, 65):
        embedding = embed(cube(6), range(count), "ring")
        assert sorted(embedding.places) == [(at,) for at in range(count)]
        assert embedding.dilation == 1 + count % 2


def test_a_torus_fits_the_torus_cube_of_its_shape():
    assert on_whole("torus-cube:3x3x2", "torus:3x3x2")[2].dilation == 1


@every_network
def test_on_any_nodes_places_stay_and_measures_are_true(network):
    graph, rng = reference_graph(network), random.Random(2)
    for guest in ["ring", "hex", "torus:2x3"] if network.size >= 6 else ["ring"]:
        nodes = rng.sample(network.nodes, network.size)
        embedding, elsewhere = embed(network, nodes, guest), embed(cube(6), range(network.size), guest)
        assert (embedding.places, embedding.neighbours) == (elsewhere.places, elsewhere.neighbours)
        links = guest_graph(embedding).edges
        hops = [nx.shortest_path_length(graph, nodes[a], nodes[b]) for a, b in links]
        assert embedding.dilation == max(hops, default=0)
        loads = Counter(frozenset(hop) for path in embedding.routes for hop in nx.path_graph(path).edges)
        assert (loads.total(), max(loads.values(), default=0)) == (sum(hops), embedding.congestion)


@pytest.mark.parametrize(
    ("guest", "complaint"),
    [
        ("hex", "needs 6 ranks, but there are 4"),
        ("torus:3x2", "needs 6 ranks"),
        ("torus:99999999x99999999", "needs 9999999800000001 ranks"),
        *(
            (guest, "unknown guest")
            for guest in ["", "star", "ring:4", "torus:4", "torus:0x2", "torus:1x1x1x1"]
        ),
    ],
)
def test_bad_guests_are_refused(guest, complaint):
    with pytest.raises(Refused, match=complaint):
        embed(cube(2), range(4), guest)
