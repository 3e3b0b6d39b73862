"""The heat equation on a rod, with halo exchange. The job is moved half-way, and no bit of it changes."""

import time

import numpy as np

import hcrt

RANKS, CELLS, STEPS = 2, 400, 500
START = np.sin(np.linspace(0, np.pi, CELLS))


def diffuse(u, left, right):
    padded = np.concatenate([[left], u, [right]])
    return u + 0.25 * (padded[:-2] - 2 * u + padded[2:])


def solve():
    from mpi4py import MPI

    rod = MPI.COMM_WORLD.Create_cart([RANKS])  # Before the loop, so that it is made again after a move.
    before, after = rod.Shift(0, 1)

    def step(u, _):
        time.sleep(0.003)  # A real solver's step would take long enough by itself.
        left, right = rod.sendrecv(u[-1], after, source=before), rod.sendrecv(u[0], before, source=after)
        return diffuse(u, left or 0.0, right or 0.0)  # Beyond the ends the temperature is 0.

    return hcrt.iterate(step, lambda: np.split(START, RANKS)[rod.rank], STEPS), hcrt.here().node


with hcrt.Cube(4) as cube:
    job = cube.options(ranks=RANKS, on="0x").submit(solve)
    cube.migrate(job, to="1x")
    parts, nodes = zip(*job.rank_results(), strict=True)

serial = START
for _ in range(STEPS):
    serial = diffuse(serial, 0.0, 0.0)
same = np.array_equal(np.concatenate(parts), serial)
print(f"began on 0*, ended on {' '.join(nodes)}; the same as a serial run, bit for bit: {same}")
assert same and nodes == ("10", "11")
