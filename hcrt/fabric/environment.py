"""What MPICH must be told before `mpi4py.MPI` is imported in the host or a node."""

import shutil

MPI_ENVIRONMENT: dict[str, str] = {
    # Otherwise MPI_Finalize waits for ranks that have died.
    "MPIR_CVAR_NO_COLLECTIVE_FINALIZE": "1",
    # A rank has one pool of 16 KiB cells for all its sends on a machine, and only the receiver frees a
    # cell. A dead or stopped peer keeps two for each credit of its pipe and, where the kernel forbids
    # cross-memory attach, 65 more for the piece that it was receiving. This pool outlasts five such peers.
    "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS": "512",
    "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_CELL_SIZE": "16384",
    # A second pool for other NUMA domains would double the 8 MiB of /dev/shm that each rank takes.
    "MPIR_CVAR_CH4_SHM_POSIX_TOPO_ENABLE": "0",
}


def mpi_environment(local_ranks: int) -> dict[str, str]:
    """Where /dev/shm is small, as in a container, a smaller pool leaves room for the jobs' own MPI."""
    if shutil.disk_usage("/dev/shm").total >= local_ranks * (32 << 20):
        return MPI_ENVIRONMENT
    return MPI_ENVIRONMENT | {"MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS": "64"}
