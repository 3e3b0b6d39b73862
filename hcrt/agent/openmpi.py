"""The variables that make Open MPI's ranks behave under hcrt as under `mpirun`, and start faster."""

import os
import re
from collections.abc import Mapping, Sequence

from hcrt.wire.environment import OPEN_MPI_SHORTCUTS, OPEN_MPI_TRANSPORTS
from hcrt.wire.pmi import public_name

_TRANSPORT_CHOICES = (*OPEN_MPI_TRANSPORTS, "OMPI_MCA_mtl")
_SHARED_MEMORY_USERS = ("btl_vader", "btl_sm", "btl_smcuda", "osc_sm", "osc_rdma", "osc_ucx")


def folder_of(world: str, machine: int = 0) -> str:
    """Return where Open MPI keeps a world's files, so that they can be removed however its ranks end."""
    return f"/dev/shm/{public_name(world)}.{machine}"


def singleton_variables(world: str) -> dict[str, str]:
    """Return what a job of one rank needs, which has no PMIx server to clean up after it."""
    return {
        # Version 4 would start a daemon, and race with other jobs for one folder.
        "OMPI_MCA_ess_singleton_isolated": "1",
        "OMPI_MCA_orte_tmpdir_base": folder_of(world),
        # Version 5 would leave 16 MiB in /dev/shm. A System V segment ends with its process.
        "OMPI_MCA_shmem_sysv_priority": "100",
    }


def world_variables(machines: Sequence[int], rank: int, folder: str) -> dict[str, str]:
    """Return what a rank of a world with a PMIx server needs."""
    neighbours = [other for other, machine in enumerate(machines) if machine == machines[rank]]
    return {
        # Otherwise version 4 sees no `mpirun`, and each rank starts a world of its own.
        "OMPI_MCA_schizo": "ompi",
        # hcrt passes data between machines only at fences.
        "OMPI_MCA_pmix_base_async_modex": "0",
        **{f"OMPI_MCA_{component}_backing_directory": folder for component in _SHARED_MEMORY_USERS},
        "OMPI_MCA_orte_tmpdir_base": folder,  # Version 4 would leave folders in TMPDIR.
        # Wrapper scripts read these.
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": str(len(machines)),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(neighbours.index(rank)),
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(len(neighbours)),
    }


def tuning(env: Mapping[str, str], one_machine: bool, oversubscribed: bool, uses_mpi: bool) -> dict[str, str]:
    """Return the settings that suit a world, less those that the user has made in `env` or in a file."""
    chosen = {*env, *_set_in_files(env)}
    # Open MPI would only try that kind, with a file in /dev/shm that stays if the rank is killed meanwhile.
    settings = {"OMPI_MCA_shmem": "^posix"}
    # A GPU job needs its MPI's own choice of transports, and those only work as a set.
    if one_machine and chosen.isdisjoint(_TRANSPORT_CHOICES) and not env.get("CUDA_VISIBLE_DEVICES"):
        settings |= OPEN_MPI_TRANSPORTS | (OPEN_MPI_SHORTCUTS if uses_mpi else {})
    if oversubscribed:  # A rank that spins would keep the one that it waits for from the core.
        settings["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return {name: value for name, value in settings.items() if name not in chosen}


def _set_in_files(env: Mapping[str, str]) -> list[str]:
    """Open MPI lets a variable override the user's own files of parameters, so hcrt must look there."""
    paths = env.get("OMPI_MCA_mca_base_param_files") or f"{env.get('HOME')}/.openmpi/mca-params.conf"
    names = []
    for path in filter(os.path.isfile, re.split("[:,]", paths)):
        with open(path, errors="replace") as file:
            names += [f"OMPI_MCA_{name}" for name in re.findall(r"(?m)^\s*(\w+)\s*=", file.read())]
    return names
