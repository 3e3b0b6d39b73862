"""Estimate pi with an ensemble of jobs of 1 to 4 ranks, which share 4 nodes."""

import math
import sys

import numpy as np

import hcrt

DARTS = 200_000  # For each rank.


def count_hits(seed):
    """Throw darts at the unit square, and return how many of the whole job's land in the quarter circle."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    x, y = np.random.default_rng([seed, comm.rank]).random((2, DARTS))
    return comm.allreduce(int(np.count_nonzero(x * x + y * y < 1)))


sizes = [4, 2, 1, 1, 3, 1, 2, 2]
with hcrt.Cube(4) as cube:
    jobs = [cube.options(ranks=size).submit(count_hits, seed) for seed, size in enumerate(sizes)]
    hits = sum(job.result() for job in jobs)

darts = DARTS * sum(sizes)
estimate = 4 * hits / darts
deviation = math.sqrt(math.pi * (4 - math.pi) / darts)
print(f"pi is about {estimate:.4f} +/- {deviation:.4f}, from {darts:,} darts in {len(jobs)} jobs")
if abs(estimate - math.pi) > 4 * deviation:
    sys.exit("wrong: that is more than four standard deviations from pi")
