"""Qatawneh's Example 2: three hex-cells in tree-cube:3, with a real message along each side."""

import json
from pathlib import Path

import hcrt

PAPER = json.loads((Path(__file__).parents[2] / "tests/data/vectors/qatawneh_hex_cells.json").read_text())


def greet_neighbours():
    place, hexes = hcrt.here(), hcrt.net.embed("hex")
    for neighbour in hexes.neighbours:
        hcrt.net.send(place.node, neighbour)
    sides = [(hcrt.net.recv(), place.node) for _ in hexes.neighbours]
    cells = [[place.nodes[rank] for rank in cell] for cell in hexes.cells]
    return sides, cells, hexes.congestion, hexes.expansion


with hcrt.Cube(topology="tree-cube:3") as cube:
    results = cube.options(ranks=15).submit(greet_neighbours).rank_results()
    hops = [len(cube.ping(*side)["paths"][0]) - 1 for sides, *_ in results for side in sides]

_, cells, congestion, expansion = results[0]
expected = [cell["labels"] for cell in PAPER["examples"][1]["cells"]]
for theirs, ours in zip(expected, cells, strict=True):
    print(f"cell        paper: {' '.join(theirs):22} hcrt: {' '.join(ours)}")
for measure, ours in {"dilation": max(hops), "congestion": congestion, "expansion": expansion}.items():
    print(f"{measure:11} paper: {PAPER['claimed'][measure]:<22} hcrt: {ours:.4g}")
print(f"All {len(hops)} messages took {max(hops)} hop. Only the root is unused, so the expansion is 15/14.")
assert cells == expected and hops == [1] * 32 and congestion == 1 and expansion == 15 / 14
