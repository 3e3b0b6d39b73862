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
from typing import Any, NamedTuple, NoReturn

import mpi4py
import msgspec

from hcrt.errors import Refused
from hcrt.fabric.environment import mpi_environment
from hcrt.ranks.crashes import outlive_mpi
from hcrt.wire import system
from hcrt.wire.agent import STOPPED, Formed, Generation, Left, Verdict
from hcrt.wire.channel import Channel
from hcrt.wire.environment import network_settings
from hcrt.wire.loop import Loop
from hcrt.wire.mpi import mpi_library
from hcrt.wire.pmi import public_name
from hcrt.wire.requests import Settings
from hcrt.wire.roster import Roster
from hcrt.wire.transcript import Transcript, Transcripts, encode_with_blobs

log = logging.getLogger(__name__)

_opened_by_libraries: set[int] = set()


class Held(NamedTuple):
    """What the first agent lends each host."""

    lock: int
    listener: socket.socket


def load_mpi(local_ranks: int, size: int) -> set[int]:
    """Load MPI and all that the ranks run, without initialising anything, so that they can be forked.

    Return the descriptors that they need.
    """
    before = system.open_descriptors()
    library, env = mpi_library(), os.environ
    env.update(network_settings(env, local_ranks == size, library), PMI_SIZE=str(size))
    for name, value in mpi_environment(local_ranks, library.description).items():
        env.setdefault(name, value)
    mpi4py.rc(initialize=False, finalize=False)
    for module in ("hcrt.host.host", "hcrt.node.node"):
        importlib.import_module(module)
    _opened_by_libraries.update(system.open_descriptors() - before)
    logs = (each.stream for each in logging.root.handlers if isinstance(each, logging.FileHandler))
    return _opened_by_libraries | {stream.fileno() for stream in logs if stream}


def live(
    roster: Roster,
    rank: int,
    settings: Settings,
    generation: Generation,
    given: Held | Left | None,
    agent: socket.socket,
) -> NoReturn:
    """Be the host or a node until the world ends. No rank finalises MPI, which would wait for the dead."""
    try:
        roster.rank = rank
        _take_part(roster, settings, generation, given, agent)
    except SystemExit as error:
        log.warning("%s", error)
    except BaseException:
        log.exception("rank %d has failed", rank)
        os._exit(1)
    os._exit(0)


def _take_part(
    roster: Roster,
    settings: Settings,
    generation: Generation,
    given: Held | Left | None,
    agent: socket.socket,
) -> None:
    from mpi4py import MPI

    from hcrt.fabric.links import Links
    from hcrt.node.node import Node
    from hcrt.node.records import unpack

    loop = Loop()
    MPI.Init_thread(MPI.THREAD_FUNNELED)
    if MPI.COMM_WORLD.size != len(roster.members):
        raise RuntimeError(
            f"{mpi_library().name} speaks neither PMI-1 nor PMIx: name another in MPI4PY_LIBMPI"
        )
    transcripts, records = unpack(given) if isinstance(given, Left) else (None, {})
    gathered = MPI.COMM_WORLD.gather((os.getpid(), encode_with_blobs(transcripts))) or []
    machines = [member.machine for member in roster.members]
    links = Links(loop, MPI.COMM_WORLD, machines, public_name(generation.world))
    Channel(agent, None).send(Formed())
    if isinstance(given, Held):
        for member, (pid, _) in zip(roster.members, gathered, strict=True):
            member.pid = pid
        decode = msgspec.msgpack.Decoder(list[Transcript] | None).decode
        found = {node: decode(gathered[rank][1]) for node, rank in roster.ranks.items()}
        gathered.clear()
        _be_host(loop, links, roster, settings, given, agent, generation, found)
        return
    system.die_with_parent(False)  # From here on it sees the agent go, and cleans up after it.
    node = Node(loop, links, roster, agent, generation, settings.beat, transcripts or [], records)
    del transcripts, records
    if generation.can_end and links.spans_machines:
        outlive_mpi(loop, node.break_off, node.run)
    node.run()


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


def _be_host(
    loop: Loop,
    links: Any,
    roster: Roster,
    settings: Settings,
    held: Held,
    agent: socket.socket,
    generation: Generation,
    transcripts: Transcripts,
) -> None:
    from hcrt.host.host import Host, cannot_go_on, stop_nodes
    from hcrt.host.recorder import Recorder
    from hcrt.store.rundir import RunDirectory

    def tell_verdict() -> None:
        agent.setblocking(True)
        Channel(agent, None).send(Verdict(verdict))

    verdict = ""
    try:
        with (
            _logging_in_a_thread(),
            contextlib.closing(
                Recorder(loop, RunDirectory(settings.dir), not settings.temporary, held.lock)
            ) as recorder,
        ):
            host = Host(
                loop, links, roster, settings, recorder, held.listener, agent, generation, transcripts
            )
            transcripts.clear()
            loop.on_signals(
                [signal.SIGTERM, signal.SIGINT], lambda number: host.stop(signal.Signals(number).name)
            )
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            if generation.can_end and links.spans_machines:
                outlive_mpi(loop, host.break_off, lambda: tell_verdict() if verdict else host.leave())
            gc.freeze()
            gc.set_threshold(20_000)  # Nearly all that the host allocates is freed by counting.
            if not host.run():
                return
        verdict = STOPPED
    except OSError as error:
        verdict = cannot_go_on(error)
    except Refused as error:
        verdict = str(error)
    stop_nodes(loop, links, roster)
    tell_verdict()
