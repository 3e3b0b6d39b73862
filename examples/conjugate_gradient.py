"""Conjugate gradients, which step `until` the residual is small, and are moved on the way."""

import time
from typing import NamedTuple

import numpy as np

import hcrt

RANKS, SIZE = 2, 200
MATRIX = 2 * np.eye(SIZE) - np.eye(SIZE, k=1) - np.eye(SIZE, k=-1)
RIGHT_SIDE = np.random.default_rng(1).normal(size=SIZE)


class State(NamedTuple):
    x: np.ndarray
    residual: np.ndarray
    direction: np.ndarray
    error: float  # The whole residual's square.


def solve():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    rows, b = np.split(MATRIX, RANKS)[comm.rank], np.split(RIGHT_SIDE, RANKS)[comm.rank]

    def step(state, _):
        time.sleep(0.008)  # A real solver's step would take long enough by itself.
        product = rows @ np.concatenate(comm.allgather(state.direction))
        length = state.error / comm.allreduce(state.direction @ product)
        residual = state.residual - length * product
        error = comm.allreduce(residual @ residual)
        direction = residual + error / state.error * state.direction
        return State(state.x + length * state.direction, residual, direction, error)

    start = State(np.zeros_like(b), b, b, RIGHT_SIDE @ RIGHT_SIDE)
    return hcrt.iterate(step, start, until=lambda state: state.error < 1e-20).x


with hcrt.Cube(4) as cube:
    job = cube.options(ranks=RANKS).submit(solve)
    print("moved to", *cube.migrate(job))
    x = np.concatenate(job.rank_results())

residual = abs(MATRIX @ x - RIGHT_SIDE).max()
print(f"largest residual: {residual:.1e}")
assert residual < 1e-8
