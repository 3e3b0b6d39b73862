"""Jobs on four ranks that leave something in MPI, and one that would notice."""

import numpy as np

from tests.helpers.cubes import by_value, world

by_value(__name__)

LEFTOVERS = {
    "a message": "comm.rank or comm.send('stale', 1)",
    "a large message": "keep(comm.rank or comm.Isend(np.ones(100_000), 1))",
    "a message on another communicator": "keep(other := comm.Dup()); comm.rank or other.send('stale', 1)",
    "a broadcast": "comm.rank or comm.Bcast(np.full(1, -1.0))",
    "a reduction": "comm.rank == 3 and comm.Reduce(np.full(1, -1.0), None)",
    "a receive": "keep(comm.rank == 1 and comm.irecv())",
    "a receive among many": (
        "requests = [comm.irecv(tag=tag) for tag in range(40)]; keep(comm.irecv(tag=99))\n"
        "for tag in reversed(range(40)): comm.send(0, comm.rank, tag); requests[tag].wait()"
    ),
    "a barrier": "keep(comm.rank or comm.Ibarrier())",
    "a receive from itself": "keep(MPI.COMM_SELF.irecv())",
    "a finalised MPI": "MPI.Finalize()",
}


def leave(source):
    from mpi4py import MPI

    MPI.kept = []  # Freeing a request would be tidying up.
    exec(source, {"MPI": MPI, "comm": world(), "np": np, "keep": MPI.kept.append})


def converse():
    heard = []
    for comm in (world(), world().Dup()):
        value, summed = np.full(1, 7.0 * (comm.rank == 0)), np.zeros(1)
        comm.Bcast(value)
        comm.Reduce(value, summed)
        comm.Ibarrier().Wait()
        letter = comm.sendrecv("new", (comm.rank + 1) % 4, 99)
        heard.append((value[0], comm.bcast(summed[0]), letter))
    return heard
