import random
from itertools import permutations

import pytest

from hcrt.errors import Refused
from hcrt.topology.families import parse_any
from hcrt.topology.faults import link
from hcrt.topology.permutation import benes_rounds, shuffle_exchange_shifts
from tests.helpers.topology import nodes, vectors

PAPER = vectors("meertens_1979")


def after_rounds(rounds, size):
    """Return where each item ends."""
    places = list(range(size))
    for bit, swapping in rounds:
        assert all(place ^ 1 << bit in swapping for place in swapping)
        places = [place ^ 1 << bit if place in swapping else place for place in places]
    return places


def check_both_networks(dimension, cases):
    size, links = 2**dimension, set(parse_any(f"shuffle-exchange:{dimension}", None).links)
    legal = set()
    for permutation in cases:
        rounds, shifts = benes_rounds(permutation), shuffle_exchange_shifts(permutation)
        assert (len(rounds), len(shifts)) == (2 * dimension - 1, 4 * dimension - 3)
        places = range(size)
        for shift in shifts:
            places = [shift[place] for place in places]
        assert after_rounds(rounds, size) == places == list(permutation)
        legal.update(map(tuple, shifts))
    for shift in legal:
        assert sorted(shift) == list(range(size))
        assert all(a == b or link(a, b) in links for a, b in enumerate(shift))


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_every_permutation_of_a_small_cube(dimension):
    check_both_networks(dimension, permutations(range(2**dimension)))


@pytest.mark.parametrize("dimension", range(4, 10))
def test_random_permutations(dimension):
    rng = random.Random(dimension)
    check_both_networks(dimension, [rng.sample(range(2**dimension), 2**dimension) for _ in range(10)])


def test_the_bounds_are_the_tabled_ones():
    for dimension, shifts in PAPER["schwartz_bound_4D_minus_3"].items():
        identity = range(2 ** int(dimension))
        assert len(shuffle_exchange_shifts(identity)) == shifts
        assert len(benes_rounds(identity)) == PAPER["derived_benes_steps_2D_minus_1"][dimension]


def test_bit_reversal():
    example = PAPER["derived_benes_example"]
    permutation = nodes(example["permutation"].values())
    schedule = [(step["bit"], set(nodes(step["swapping_nodes"]))) for step in example["one_valid_schedule"]]
    rounds = benes_rounds(permutation)
    assert after_rounds(rounds, 8) == after_rounds(schedule, 8) == permutation
    assert [bit for bit, _ in rounds] == [bit for bit, _ in schedule]


def test_items_that_stay_are_not_sent():
    assert benes_rounds([0]) == shuffle_exchange_shifts([0]) == []
    assert not any(swapping for _, swapping in benes_rounds(range(16)))


@pytest.mark.parametrize(
    ("permutation", "complaint"),
    [([], "power of two"), ([0, 1, 2], "power of two"), ([0, 0], "no item goes to 1"), ([1, 2], "goes to 0")],
)
def test_what_is_no_permutation_of_a_cube_is_refused(permutation, complaint):
    with pytest.raises(Refused, match=complaint):
        benes_rounds(permutation)
