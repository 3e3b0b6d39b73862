"""What MPICH must be told before `mpi4py.MPI` is imported in the host or a node."""

import os
import re
import shutil
from pathlib import Path

_CELLS, _CELL_SIZE = "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS", "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_CELL_SIZE"
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def mpi_environment(local_ranks: int, library: str) -> dict[str, str]:
    """Return the variables for ranks of which so many share a machine, given the library's description.

    A rank has one pool of cells for all its sends on a machine, and only the receiver frees a cell. A dead or
    stopped peer keeps two for each credit of its pipe and, without cross-memory attach, 65 more for the piece
    that it was receiving. The pool must outlast several such peers, but MPICH touches all of it as it starts.
    """
    if shutil.disk_usage("/dev/shm").total < local_ranks * (32 << 20):  # Leave room for the jobs' own MPI.
        cells, size = 64, 16384
    elif _has_cross_memory_attach(library):
        cells, size = 288, 8704  # Eight peers. A cell holds the longest message that is sent in one go.
    else:
        cells, size = 512, 16384  # Five peers.
    return {
        _CELLS: str(cells),
        _CELL_SIZE: str(size),
        "MPIR_CVAR_CH4_SHM_POSIX_TOPO_ENABLE": "0",  # It would make a second pool for other NUMA domains.
        "MPIR_CVAR_NO_COLLECTIVE_FINALIZE": "1",  # Otherwise MPI_Finalize waits for ranks that have died.
    }


def _has_cross_memory_attach(library: str) -> bool:
    version = re.match(r"MPICH Version:\s*(\d+)", library)
    allowed = not _PTRACE_SCOPE.exists() or _PTRACE_SCOPE.read_text().strip() == "0"
    wanted = os.environ.get("MPIR_CVAR_CH4_CMA_ENABLE", "1") == "1"
    return bool(version and int(version[1]) >= 5 and allowed and wanted)
