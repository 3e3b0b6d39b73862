"""Heat spreads over three hexagons in a tree-hypercube. Each corner is a rank, and each side a link."""

import numpy as np

import hcrt

CORNERS, STEPS, RATE = 14, 30, 0.25


def diffuse():
    rank, hexes = hcrt.here().rank, hcrt.net.embed("hex")
    heat, heard = float(rank == 0), [[] for _ in range(STEPS)]
    for step in range(STEPS):
        for neighbour in hexes.neighbours:
            hcrt.net.send((step, heat), neighbour)
        while len(heard[step]) < len(hexes.neighbours):
            when, theirs = hcrt.net.recv()  # A neighbour may be a step ahead.
            heard[when].append(theirs)
        heat += RATE * sum(theirs - heat for theirs in heard[step])
    return heat, hexes.neighbours, hexes.dilation


with hcrt.Cube(topology="tree-cube:3") as cube:
    heats, neighbours, dilations = zip(
        *cube.options(ranks=CORNERS).submit(diffuse).rank_results(), strict=True
    )

sides = np.array([[other in around for other in range(CORNERS)] for around in neighbours], float)
one_step = np.eye(CORNERS) + RATE * (sides - np.diag(sides.sum(axis=1)))
error = abs(heats - np.linalg.matrix_power(one_step, STEPS)[:, 0]).max()
print(f"{CORNERS} corners and {sides.sum() / 2:.0f} sides; neighbours are {max(dilations)} hop apart")
print(f"after {STEPS} steps the heat is {min(heats):.4f} to {max(heats):.4f}, and {sum(heats):.4f} in all")
print(f"largest difference from a serial run: {error:.1e}")
assert error < 1e-12 and max(dilations) == 1
