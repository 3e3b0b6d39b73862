"""Cannon's matrix product on a 2 x 2 torus of ranks. Any square number of ranks works."""

import math
import sys

import numpy as np

import hcrt

SIDE = 2


def cannon(a, b):
    """Return this rank's block of `a @ b`."""
    from mpi4py import MPI

    side = math.isqrt(MPI.COMM_WORLD.size)
    torus = MPI.COMM_WORLD.Create_cart([side, side], periods=[True, True])
    row, column = torus.coords

    def block(matrix, i, j):
        return np.hsplit(np.vsplit(matrix, side)[i], side)[j].copy()

    def shift(data, axis):
        source, target = torus.Shift(axis, -1)
        torus.Sendrecv_replace(data, target, source=source)

    # With this skew, the two blocks that a rank holds always belong together.
    inner = (row + column) % side
    left, right = block(a, row, inner), block(b, inner, column)
    product = left @ right
    for _ in range(side - 1):
        shift(left, axis=1)
        shift(right, axis=0)
        product += left @ right
    torus.Free()
    return product


a, b = np.random.default_rng(0).random((2, 240, 240))
with hcrt.Cube(SIDE**2) as cube:
    blocks = cube.options(ranks=SIDE**2).submit(cannon, a, b).rank_results()

product = np.block([blocks[row * SIDE : (row + 1) * SIDE] for row in range(SIDE)])
error = np.abs(product - a @ b).max()
print(f"a {len(a)} x {len(a)} product on {SIDE**2} ranks; the largest error is {error:.1e}")
if not error < 1e-10:
    sys.exit("wrong: the result differs from numpy's")
