"""Meertens' example of a recurrent family, the hypercube, measured on 8 real nodes.

It permutes in a number of shifts that grows with D, and pays with D lines for each node. His theorem says
that no recurrent family can be that fast with a fixed number.
"""

import itertools
import json
from pathlib import Path

import hcrt

PAPER = json.loads((Path(__file__).parents[2] / "tests/data/vectors/meertens_1979.json").read_text())


class Item:
    """Notes each node at which it is unpacked."""

    def __init__(self, trail=()):
        self.trail = (*trail, hcrt.here().node)

    def __reduce__(self):
        return Item, (self.trail,)


def reverse_bits():
    return hcrt.net.permute(Item(), int(hcrt.here().node[::-1], 2)).trail


with hcrt.Cube(8) as cube:
    for dimension, size, _, lines, per_node, _ in PAPER["hypercube_family"]["rows"][1:4]:
        pairs = itertools.permutations([f"{node:03b}" for node in range(size)], 2)
        found = sum(len(cube.ping(*pair)["paths"][0]) == 2 for pair in pairs)
        print(f"D = {dimension}  paper: {lines:2} lines, {per_node} for each node", end="  ")
        print(f"hcrt: {found:2} pairs are one hop apart")
        assert found == lines
    trails = cube.options(ranks=8).submit(reverse_bits).rank_results()

print("Bit reversal by hcrt.net.permute:", *(" -> ".join(trail) for trail in sorted(trails)), sep="\n  ")
hops, bound = max(map(len, trails)) - 1, PAPER["schwartz_bound_4D_minus_3"]["3"]
print(f"paper: at most 4D - 3 = {bound} shifts  hcrt: at most 2D - 1 = 5 rounds, and here {hops} hops")
assert all(trail[-1] == trail[0][::-1] for trail in trails) and hops <= 5
