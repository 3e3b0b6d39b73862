"""Closes what MPICH and its launcher leave open."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterator

from hcrt.node.pmi import HARDWARE_KEY, fields
from hcrt.wire import system


@contextlib.contextmanager
def launch_memory_removed() -> Iterator[None]:
    """Around MPI_Init: MPICH would remove the launch's shared-memory file only in MPI_Finalize."""
    with contextlib.ExitStack() as stack:
        if "MPI_LOCALRANKID" in os.environ:  # Only Hydra names the world before MPI_Init has greeted it.
            stack.enter_context(_swept_after_death(_ask_hydra("get_my_kvsname")["kvsname"]))
        yield
        with open("/proc/self/maps") as maps:
            for path in {line.split()[-1] for line in maps}:
                if path.startswith("/dev/shm/mpich_shm_"):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(path)


@contextlib.contextmanager
def hardware_file_kept() -> Iterator[str]:
    """Around MPI_Init: take over Hydra's description of this machine, and yield a path to it, if any.

    It spares each job's MPI_Init a survey of every core and device. A killed Hydra would leave it in /tmp.
    """
    path = None
    if "MPI_LOCALRANKID" in os.environ:
        world = _ask_hydra("get_my_kvsname")["kvsname"]
        path = _ask_hydra(f"get kvsname={world} key={HARDWARE_KEY}").get("value")
    if not (path and os.path.isfile(path)):
        yield ""
        return
    yield f"/proc/{os.getpid()}/fd/{os.open(path, os.O_RDONLY)}"
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _ask_hydra(command: str) -> dict[str, str]:
    pmi = int(os.environ["PMI_FD"])
    os.write(pmi, f"cmd={command}\n".encode())
    return fields(os.read(pmi, 4096))


@contextlib.contextmanager
def _swept_after_death(world: str) -> Iterator[None]:
    """A start that is interrupted kills the ranks' process groups, which this sweeper has left."""
    theirs, ours = os.pipe()
    if not (sweeper := os.fork()):
        os.dup2(theirs, 0)
        os.closerange(1, os.sysconf("SC_OPEN_MAX"))
        os.read(0, 1)
        system.unlink_world_memory(world)
        os._exit(0)
    os.setpgid(sweeper, sweeper)
    yield
    os.kill(sweeper, signal.SIGKILL)
    os.waitpid(sweeper, 0)
    os.close(theirs)
    os.close(ours)


def confine_launcher() -> None:
    """Hydra listens on every interface for as long as it runs, and lets its ranks inherit that socket.

    A launch on one machine has no use for it, and a stray connection would end the launch.
    """
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It is no socket, or the kernel is older than 5.7.
            sock = socket.socket(fileno=int(name))
            try:
                if sock.family == socket.AF_INET and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            finally:
                sock.detach()
