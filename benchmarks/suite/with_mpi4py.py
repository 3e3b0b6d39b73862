"""mpi4py.futures, under `mpiexec -n NODES+1 python -m mpi4py.futures`. Variables choose its settings."""

import functools

from mpi4py.futures import MPIPoolExecutor, get_comm_workers

from suite import jobs, workloads
from suite.trial import serve


@functools.cache
def split(size):
    workers = get_comm_workers()
    return workers.Split(workers.rank // size)


def take_part(sizes, wave, seconds):
    """Do this worker's share of a wave, which names a job and its size for each worker."""
    workers, comms = get_comm_workers(), {size: split(size) for size in sizes}
    workers.Barrier()  # The pool gives a task to any free worker, and none may get two of one wave.
    number, size = wave[workers.rank]
    jobs.compute(seconds)
    return number, comms[size].allreduce(number)


def allreduce(nodes, sizes, seconds=0):
    """The pool knows only tasks of one rank, so jobs are packed by hand, without gaps, largest first."""

    def run(order, seconds):
        largest_first = sorted(enumerate(order), key=lambda job: -job[1])
        seats = [job for job in largest_first for _ in range(job[1])]
        seats += [(-1, min(sizes))] * (-len(seats) % nodes)
        waves = [seats[first : first + nodes] for first in range(0, len(seats), nodes)]
        sums = dict(
            workloads.results([pool.submit(take_part, sizes, wave, seconds) for wave in waves for _ in wave])
        )
        return [sums[number] for number in range(len(order))]

    with MPIPoolExecutor(nodes) as pool:
        return workloads.allreduces(run, sizes, nodes, seconds)


if __name__ == "__main__":
    serve(globals() | workloads.on_pools(MPIPoolExecutor))
