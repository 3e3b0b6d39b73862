"""A rank's way from its fork, through MPI_Init, to the loop of the host or of a node."""

import contextlib
import gc
import importlib
import logging
import logging.handlers
import os
import queue
import signal
import socket
from collections.abc import Iterator
from typing import Any, NoReturn

import mpi4py

from hcrt.errors import Refused
from hcrt.fabric.environment import mpi_environment
from hcrt.wire import system
from hcrt.wire.agent import READY, STOPPED, RankDown, Verdict
from hcrt.wire.channel import Channel, LoopChannel
from hcrt.wire.environment import network_settings
from hcrt.wire.loop import Loop
from hcrt.wire.mpi import mpi_library
from hcrt.wire.pmi import public_name
from hcrt.wire.requests import Settings, Stop
from hcrt.wire.roster import HOST, Roster

log = logging.getLogger(__name__)


def load_mpi(local_ranks: int, size: int) -> None:
    """Load MPI and all that the ranks run, without initialising anything, so that they can be forked."""
    library, env = mpi_library(), os.environ
    env.update(network_settings(env, local_ranks == size, library), PMI_SIZE=str(size))
    for name, value in mpi_environment(local_ranks, library.description).items():
        env.setdefault(name, value)
    mpi4py.rc(initialize=False, finalize=False)
    for module in ("hcrt.host.host", "hcrt.node.node"):
        importlib.import_module(module)


def live(roster: Roster, rank: int, settings: Settings, world: str, agent: socket.socket) -> NoReturn:
    """Be the host or a node until the launch ends. No rank finalises MPI, which would wait for the dead."""
    try:
        _take_part(roster, rank, settings, world, agent)
    except SystemExit as error:
        log.warning("%s", error)
    except BaseException:
        log.exception("rank %d has failed", rank)
        os._exit(1)
    os._exit(0)


def _take_part(roster: Roster, rank: int, settings: Settings, world: str, agent: socket.socket) -> None:
    from mpi4py import MPI

    from hcrt.fabric.links import Links
    from hcrt.node.node import Node

    loop, roster.rank = Loop(), rank
    MPI.Init_thread(MPI.THREAD_FUNNELED)
    if MPI.COMM_WORLD.size != len(roster.members):
        raise RuntimeError(
            f"{mpi_library().name} speaks neither PMI-1 nor PMIx: name another in MPI4PY_LIBMPI"
        )
    for member, pid in zip(roster.members, MPI.COMM_WORLD.gather(os.getpid()) or (), strict=False):
        member.pid = pid
    links = Links(loop, MPI.COMM_WORLD, [member.machine for member in roster.members], public_name(world))
    if rank == HOST:
        verdict = _be_host(loop, links, roster, settings, agent)
        agent.setblocking(True)
        Channel(agent, None).send(Verdict(verdict))
        return
    if not roster.nearby(HOST):
        Channel(agent, None).send(Verdict(READY))
    system.die_with_parent(False)  # From here on it sees the agent go, and cleans up after it.
    Node(loop, links, roster, agent).run()


@contextlib.contextmanager
def _logging_in_a_thread() -> Iterator[None]:
    """The launch's log is in the run directory, which may be slow."""
    root, lines = logging.getLogger(), queue.SimpleQueue[logging.LogRecord]()
    handlers, root.handlers = root.handlers, [logging.handlers.QueueHandler(lines)]
    (listener := logging.handlers.QueueListener(lines, *handlers)).start()
    try:
        yield
    finally:
        listener.stop()
        root.handlers = handlers


def _be_host(loop: Loop, links: Any, roster: Roster, settings: Settings, agent: socket.socket) -> str:
    from hcrt.host.host import Host, cannot_go_on, dismiss_nodes
    from hcrt.host.recorder import Recorder
    from hcrt.store.rundir import RunDirectory

    def handle(message: Stop | RankDown, _: object) -> None:
        if isinstance(message, Stop):
            host.stop(message.reason)
        else:
            host.watch.rank_down(message.rank, message.dead)

    try:
        with (
            _logging_in_a_thread(),
            contextlib.closing(
                Recorder(loop, RunDirectory(settings.dir), not settings.temporary)
            ) as recorder,
        ):
            host = Host(loop, links, roster, settings, recorder)
            loop.on_signals(
                [signal.SIGTERM, signal.SIGINT], lambda number: host.stop(signal.Signals(number).name)
            )
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            LoopChannel(loop, agent, Stop | RankDown, handle, lambda: None).send(Verdict(READY))
            gc.freeze()
            gc.set_threshold(20_000)  # Nearly all that the host allocates is freed by counting.
            host.run()
    except OSError as error:
        return cannot_go_on(error)
    except Refused as error:
        return str(error)
    finally:
        dismiss_nodes(loop, links, roster)
    return STOPPED
