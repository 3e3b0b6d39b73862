"""A short job of 4 ranks, as a sweep has hundreds of."""

import sys

import numpy as np
from mpi4py import MPI

case = int(sys.argv[1])
data = np.full(1000, case)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, data)
if MPI.COMM_WORLD.size != 4 or (data != 4 * case).any():
    sys.exit("wrong answer")
