"""An agent's life: it meets the others, forks its ranks, serves them, and ends whatever is left of them."""

import contextlib
import itertools
import logging
import os
import shutil
import signal
import socket
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from hcrt.agent import openmpi
from hcrt.agent.cube import LocalRanks
from hcrt.agent.members import gather_members
from hcrt.agent.shares import ShareStore
from hcrt.agent.starter import Starter
from hcrt.agent.template import Template
from hcrt.agent.workers import Workers
from hcrt.agent.world import choose_protocol
from hcrt.errors import Refused
from hcrt.ranks.meeting import Meeting, Seat
from hcrt.store.rundir import RunDirectory
from hcrt.topology.network import parse_network
from hcrt.wire import descendants, inheritance, system
from hcrt.wire.agent import (
    HOST_LOST,
    READY,
    Claim,
    Fetch,
    Keep,
    Measure,
    Preload,
    RankDown,
    Rejoin,
    Signal,
    Verdict,
)
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel, encode
from hcrt.wire.control import BarrierOut, Detach, Drop, Forget, Spawn, Terminate
from hcrt.wire.environment import GPU_VARIABLES, own_environment, ties_to_launch, with_job_defaults
from hcrt.wire.loop import Loop
from hcrt.wire.mpi import mpi_library
from hcrt.wire.pmi import new_world_name
from hcrt.wire.requests import Message, Settings, Stop
from hcrt.wire.roster import HOST, Roster

log = logging.getLogger(__name__)

_EXIT_TIMEOUT = 5.0  # For killed workers to go.
_CHANGES = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
_MEETING_CHECK_PERIOD = 1.0
_UNKNOWN_LAUNCHER = (
    "the launcher has started separate processes, and told them nothing of each other: "
    "name the mpiexec of MPICH or of Open MPI in HCRT_MPIEXEC, or leave that unset"
)
_NO_OWNER = (
    "hcrt: the launcher's first process is on {}, and finds no client there: "
    "name the client's machine first, or start hcrt on the first machine of the allocation, as sbatch does"
)


class _Agenda(msgspec.Struct):
    """What the first agent tells the others."""

    settings: Settings
    seats: list[Seat]
    world: str
    env: dict[bytes, bytes]  # What the launcher has not passed on.


def run(meeting: Meeting, address: str) -> None:
    owner = _reach_owner(address) if meeting.rank == 0 else None
    agenda = convene(meeting, owner)
    verdict = ""
    if agenda:
        os.environb.update(agenda.env)
        _start_logging(agenda.settings, is_first=owner is not None)
        try:
            if not (meeting.has_launcher or address.isdecimal()):
                raise Refused(_UNKNOWN_LAUNCHER)
            verdict = Agent(meeting, owner, agenda).run()
        except Refused as error:
            verdict = str(error)
        except Exception:
            log.exception("the agent has failed")
            verdict = HOST_LOST
    if owner:
        try:
            owner.send(Verdict(verdict))
            is_read = verdict == HOST_LOST  # The owner quotes the log, and then deletes the run itself.
        except OSError:
            is_read = False
        if agenda and agenda.settings.temporary and not is_read:
            shutil.rmtree(agenda.settings.dir, ignore_errors=True)
        if meeting.has_launcher and address.isdecimal():  # The user's own, which may end the owner too.
            with contextlib.suppress(EOFError):
                owner.receive()
    meeting.close(in_order=verdict != HOST_LOST)


def _reach_owner(address: str) -> Channel | None:
    if address.isdecimal():
        return Channel(socket.socket(fileno=int(address)), Settings)
    sock = socket.socket(socket.AF_UNIX)
    try:
        with RunDirectory(os.path.dirname(address)).socket_address(os.path.basename(address)) as short:
            sock.connect(short)
    except OSError:
        logging.error(_NO_OWNER.format(socket.gethostname()))
        return None
    return Channel(sock, Settings)


def convene(meeting: Meeting, owner: Channel | None) -> _Agenda | None:
    """Return what the launch is to be, or None if its owner has given up."""
    agenda = None
    if owner:
        with contextlib.suppress(EOFError):
            settings = owner.receive()[0]
            seats = meeting.seats(settings.size + 1)
            seats += [
                seat for seat, ranks in zip(seats, settings.ranks, strict=False) for _ in range(ranks - 1)
            ]
            agenda = _Agenda(settings, seats, new_world_name(), _unforwarded_environment())
    if meeting.rank == 0:
        firsts = (
            {seat.machine: rank for rank, seat in reversed(list(enumerate(agenda.seats)))} if agenda else {}
        )
        meeting.appoint(sorted(firsts.values()) or [0])
    return msgspec.msgpack.decode(meeting.allgather(encode(agenda))[0], type=_Agenda | None)


def _unforwarded_environment() -> dict[bytes, bytes]:
    """Unlike other launchers, Open MPI's starts processes on other machines without the user's variables."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return {}
    env = own_environment().items()
    return {os.fsencode(name): os.fsencode(value) for name, value in env if name not in GPU_VARIABLES}


def _start_logging(settings: Settings, is_first: bool) -> None:
    """The other machines may not see the run directory, so their lines go through the launcher."""
    logging.basicConfig(
        filename=RunDirectory(settings.dir).launch_log if is_first else None,
        level=settings.log_level,
        format=f"%(asctime)s {socket.gethostname()} %(process)d %(levelname)s %(name)s: %(message)s",
        errors="backslashreplace",
    )
    logging.raiseExceptions = False  # A full disk is reported once, by the host.


class Agent:
    def __init__(self, meeting: Meeting, owner: Channel | None, agenda: _Agenda) -> None:
        settings, seats = agenda.settings, agenda.seats
        self._meeting = meeting
        self._owner = owner
        self._agenda = agenda
        self._loop = loop = Loop()
        self._verdict = ""
        self._is_ready = False
        self._env = own_environment()
        preload = Preload(settings.preload, settings.path, agenda.world)
        self._template = Template(loop, with_job_defaults(self._env), preload)
        if len(seats) - 1 != settings.size:
            raise Refused(
                f"the launcher has started {len(seats)} ranks for {settings.size} nodes: leave out -n"
            )
        members = gather_members(meeting, seats)
        self._roster = roster = Roster(parse_network(settings.topology, settings.size), members, meeting.rank)
        self._local = [rank for rank, seat in enumerate(seats) if seat.machine == seats[meeting.rank].machine]
        self._nodes = {roster.nodes[rank] for rank in self._local if rank != HOST}  # Those that live.
        numbers = dict(zip(dict.fromkeys(seat.machine for seat in seats), itertools.count()))
        machines = [numbers[seat.machine] for seat in seats]
        self._ranks = LocalRanks(loop, meeting, agenda.world, machines, self._handle, self._on_stopped)
        self._shares = ShareStore(self._send)
        inheritance.allow_all_descriptors()
        starter = Starter(roster, settings, self._env, self._template)
        self._workers = Workers(
            loop, starter, self._template, self._nodes, roster.cpus, self._own_children, self._send
        )

    def run(self) -> str:
        """Return the last verdict on the launch, once nothing of it is left on this machine."""
        system.adopt_orphans()
        self._loop.on_signals([signal.SIGCHLD, signal.SIGTERM, signal.SIGINT], self._on_signal)
        if self._owner:
            self._loop.watch(self._owner.socket.fileno(), self._on_owner_gone)
        if len(self._local) < len(self._agenda.seats):
            self._loop.every(_MEETING_CHECK_PERIOD, self._check_meeting)
        try:
            self._fork_ranks()
            self._loop.run(until=lambda: self._verdict or not self._ranks.pids)
        finally:
            self._end_everything()
        return self._verdict

    def _fork_ranks(self) -> None:
        agenda, error, library = self._agenda, "", ""
        try:
            from hcrt.ranks import start

            self._prepare_environment()
            start.load_mpi(len(self._local), len(agenda.seats))
            library = mpi_library().name
        except Refused as refusal:
            error = str(refusal)
        if agenda.settings.preload:
            self._loop.run(until=lambda: self._template.preloaded or self._verdict)
            error = error or (self._template.preloaded.error if self._template.preloaded else HOST_LOST)
        answers = self._meeting.allgather(encode((error.encode(errors="replace"), library)))
        errors, libraries = zip(*map(msgspec.msgpack.decode, answers), strict=True)
        if any(errors):
            raise Refused(max(errors).decode())
        if len(set(libraries)) > 1:
            found = " and ".join(sorted(set(libraries)))
            raise Refused(f"the machines load different MPIs, {found}: name one for all in MPI4PY_LIBMPI")
        for rank in self._local:
            live = partial(start.live, self._roster, rank, agenda.settings, agenda.world)
            try:
                self._ranks.fork(rank, self._roster.members[rank].cpus, live)
            except OSError as failure:
                log.error("cannot fork %d ranks: %s; see `ulimit -u`", len(self._local), failure.strerror)
                raise Refused(HOST_LOST) from None
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def _prepare_environment(self) -> None:
        """The cube's ranks form a world of the agent's making, which must not see the launcher's."""
        env, seats = os.environ, self._agenda.seats
        for name in [name for name in env if ties_to_launch(name, env[name])]:
            del env[name]
        choose_protocol(env)
        # Its messages pass through the same transports whatever GPUs the jobs have.
        own = {**env, "CUDA_VISIBLE_DEVICES": ""}
        env.update(openmpi.tuning(own, len(self._local) == len(seats), oversubscribed=False, uses_mpi=False))

    def _handle(self, rank: int, message: Any, blobs: Sequence[Blob]) -> None:
        node = self._roster.nodes.get(rank, -1)
        match message:
            case Spawn():
                self._workers.spawn(node, message)
            case Terminate():
                self._workers.terminate(node, message)
            case Detach():
                self._workers.detach(node, message)
            case Claim():
                self._workers.claim(node, message)
            case Forget():
                self._workers.forget(message)
            case Measure():
                self._workers.measure(node, message.crew)
            case Signal():
                self._workers.signal(node, message.crew, message.number)
            case BarrierOut():
                self._workers.release(node, message)
            case Rejoin():
                self._workers.evicted.discard(node)
            case Keep():
                self._shares.keep(message.share, blobs[0])
            case Fetch():
                self._shares.fetch(node, message.share)
            case Drop():
                self._shares.drop(message.share)
            case Verdict(text) if text != READY:
                self._verdict = text
            case Verdict() if not self._is_ready and (rank == HOST or not self._owner):  # All have MPI.
                self._is_ready = True
                system.unlink_mpi_memory(self._agenda.world)  # MPICH would only in MPI_Finalize.
                if self._owner:
                    with contextlib.suppress(OSError):
                        self._owner.send(message)

    def _send(self, node: int, message: Message, blobs: Sequence[Blob]) -> None:
        self._ranks.send(self._roster.ranks[node], message, blobs)

    def _tell_host(self, message: Message) -> None:
        if HOST in self._ranks.pids.values():
            self._ranks.send(HOST, message)

    def _own_children(self) -> list[int]:
        return [*self._ranks.pids, self._template.pid]

    def _on_signal(self, number: int) -> None:
        if number != signal.SIGCHLD:
            self._tell_host(Stop(signal.Signals(number).name))
            return
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | _CHANGES):
                tag = descendants.tag_of(child.si_pid)  # It tells whose orphan this is.
                pid, status, usage = os.wait4(child.si_pid, _CHANGES)
                if pid:
                    self._on_child(pid, status, tag, system.usage_of(usage))

    def _on_child(self, pid: int, status: int, tag: int, usage: tuple[float, int]) -> None:
        if pid == self._template.pid:
            self._template.catch_up()  # To know the workers that it leaves.
        elif pid not in self._ranks.pids:
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                self._workers.reaped(pid, tag, os.waitstatus_to_exitcode(status), usage)
        elif (rank := self._ranks.changed(pid, status)) is None:
            return
        elif rank == HOST or not self._is_ready:  # The others cannot get through MPI_Init without it.
            self._verdict = self._verdict or HOST_LOST
        else:
            self._nodes.remove(node := self._roster.nodes[rank])
            self._workers.evict(node)
            self._tell_host(RankDown(rank, dead=True))

    def _on_stopped(self, rank: int) -> None:
        """A stopped node's workers must not run beside their jobs' next attempts."""
        if rank != HOST and HOST in self._local:
            self._workers.evict(self._roster.nodes[rank])
            self._tell_host(RankDown(rank, dead=False))

    def _check_meeting(self) -> None:
        if self._meeting.is_over():
            self._verdict = self._verdict or HOST_LOST

    def _on_owner_gone(self) -> None:
        assert self._owner
        self._loop.unwatch(self._owner.socket.fileno())
        if self._is_ready:
            self._tell_host(Stop("its client has gone"))
        else:
            self._verdict = HOST_LOST

    def _end_everything(self) -> None:
        descendants.kill(self._ranks.pids)
        while self._ranks.pids:
            os.waitpid(self._ranks.pids.popitem()[0], 0)
        system.unlink_mpi_memory(self._agenda.world)
        self._ranks.world.close()
        for node in self._nodes:
            self._workers.evict(node)
        deadline = time.monotonic() + _EXIT_TIMEOUT
        self._loop.after(_EXIT_TIMEOUT, lambda: None)
        self._loop.run(until=lambda: not self._workers or time.monotonic() >= deadline)
        while (left := descendants.children()) and time.monotonic() < deadline:
            descendants.kill(left)
            while descendants.children() and os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.001)
