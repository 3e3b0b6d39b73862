"""How a process that a launcher has started learns its place, and joins the others."""

import contextlib
import os
import socket
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from hcrt.ranks.folder_meeting import FolderMeeting
from hcrt.ranks.meeting import Meeting, PmiMeeting
from hcrt.wire import system

# Together they tell one launch from any other, and are the same on all its machines.
_OPEN_MPI_LAUNCH = ("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri")
_SLURM_LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT")


class Slot(NamedTuple):
    rank: int
    size: int
    on_one_machine: bool
    pmi: tuple[int, ...] = ()  # The descriptor of the launcher's PMI-1, if it serves that.
    launch: tuple[str, ...] = ()  # Otherwise, the variables that identify the launch.


def launcher_place() -> Slot | None:
    """Return this process's place among a launcher's. An mpirun may run inside a step, so it comes first."""
    env = os.environ
    if size := env.get("OMPI_COMM_WORLD_SIZE"):
        on_one_machine = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == size
        return Slot(int(env["OMPI_COMM_WORLD_RANK"]), int(size), on_one_machine, launch=_OPEN_MPI_LAUNCH)
    if "PMI_FD" in env:
        on_one_machine = env.get("MPI_LOCALNRANKS") == env["PMI_SIZE"]
        return Slot(int(env["PMI_RANK"]), int(env["PMI_SIZE"]), on_one_machine, (int(env["PMI_FD"]),))
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        on_one_machine = env.get("SLURM_STEP_NUM_NODES") == "1"
        return Slot(int(env["SLURM_PROCID"]), tasks, on_one_machine, launch=_SLURM_LAUNCH)
    return None


def is_alone() -> bool:
    """Whether any launcher's variables are only inherited: from a job, or from the shell of `srun --pty`."""
    if "HCRT_JOB" in os.environ:
        return True
    if "SLURM_PTY_PORT" not in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return False
    terminal = system.process_status(os.getpid())[1][4]
    return terminal != b"0"  # The ranks of a launch that was typed there have none.


def open_meeting(keep: Iterable[int]) -> Meeting:
    """Join the launcher's processes, if there is one, and close the descriptors that it has left open."""
    place = launcher_place()
    keep = {*keep, *(place.pmi if place else ())}
    for fd in system.open_descriptors() - {0, 1, 2}:
        os.set_inheritable(fd, False)
        if fd not in keep:
            if place and place.on_one_machine:
                _confine(fd)
            os.close(fd)
    if place is None:
        return Meeting()
    if place.pmi:
        return PmiMeeting(*place.pmi)
    launch = b" ".join(os.environb.get(name.encode(), b"") for name in place.launch)
    return FolderMeeting(f"{zlib.crc32(launch):08x}", place.rank, place.size, place.on_one_machine)


def _confine(fd: int) -> None:
    """Hydra listens on every interface for as long as it runs, and lets its processes inherit that socket.

    A launch on one machine has no use for it, and a stray connection would end the launch.
    """
    with contextlib.suppress(OSError):  # It is no socket, or the kernel is older than 5.7.
        sock = socket.socket(fileno=fd)
        try:
            if sock.family == socket.AF_INET and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        finally:
            sock.detach()
