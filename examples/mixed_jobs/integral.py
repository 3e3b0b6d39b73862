"""Integrate sin from 0 to pi by the midpoint rule. An ordinary mpi4py script, which knows nothing of hcrt."""

import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
intervals = int(sys.argv[1])
width = np.pi / intervals
midpoints = (np.arange(comm.rank, intervals, comm.size) + 0.5) * width
integral = comm.reduce(np.sin(midpoints).sum() * width)

if comm.rank == 0:
    print(f"the integral is {integral:.12f}, from {comm.size} ranks")
    if not abs(integral - 2) < width**2:
        sys.exit("wrong: it should be 2")
