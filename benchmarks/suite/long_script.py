"""Two ranks compute and exchange by turns. Rank 0 prints the seconds of the loop, without the start-up."""

import sys

import numpy as np
from mpi4py import MPI

comm, steps = MPI.COMM_WORLD, int(sys.argv[1])
mine, theirs = np.full(4096, comm.rank + 1.0), np.empty(4096)
comm.Barrier()
started = MPI.Wtime()
for _ in range(steps):
    comm.Sendrecv(mine, 1 - comm.rank, recvbuf=theirs)
    mine = np.sqrt(mine * theirs)
    product = comm.allreduce(float(mine[0]), MPI.PROD)
seconds = MPI.Wtime() - started
if comm.size != 2 or not abs(product - 2) < 1e-9:
    sys.exit("wrong answer")
if comm.rank == 0:
    print(seconds)
