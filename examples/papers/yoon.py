"""Yoon's node-disjoint paths from 0000 to 1111, with and without faults, and his broadcast, on 16 nodes."""

import json
from pathlib import Path

import hcrt

PAPER = json.loads((Path(__file__).parents[2] / "tests/data/vectors/yoon_1993.json").read_text())


def disjoint_paths(cube):
    """A copy goes down each path. Until the nodes have noticed a fault, the copies that meet it are lost."""
    for _ in range(10):
        if len(paths := cube.ping("0000", "1111", mode="redundant")["paths"]) == 4:
            break
    return sorted(paths)


with hcrt.Cube(16) as cube:
    for example in [PAPER["fig_3_3_spgm"], *PAPER["q4_examples"]]:
        faulty = example.get("faulty_nodes", [])
        for node in faulty:
            cube.fault(node)
        paths = disjoint_paths(cube)
        print("faulty:", " ".join(faulty) or "none")
        for theirs, ours in zip(example["paths"], paths, strict=True):
            print(f"  paper: {' '.join(theirs)}   hcrt: {' '.join(ours)}")
        assert paths == example["paths"]
        cube.heal()
    cast = cube.ping("0000", tree="yoon")

print(f"broadcast  paper: 16 nodes in 4 steps   hcrt: {cast['reached']} nodes in {cast['steps']} steps")
assert (cast["reached"], cast["steps"]) == (16, 4)
