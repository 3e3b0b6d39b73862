"""A machine's part of one MPI world: it forks the ranks, does what they ask, and sees them out."""

import itertools
import logging
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from hcrt.agent import openmpi
from hcrt.agent.agenda import Agenda
from hcrt.agent.cube import LocalRanks
from hcrt.agent.members import gather_members
from hcrt.agent.ownership import Ownership
from hcrt.agent.shares import ShareStore
from hcrt.agent.starter import Starter
from hcrt.agent.workers import Workers
from hcrt.agent.world import choose_protocol
from hcrt.errors import Refused
from hcrt.ranks.meeting import Meeting
from hcrt.topology.network import parse_network
from hcrt.wire import system
from hcrt.wire.agent import (
    HOST_LOST,
    READY,
    STOPPED,
    Broken,
    Claim,
    Fetch,
    Formed,
    Keep,
    Leave,
    Left,
    Measure,
    RankDown,
    Rejoin,
    Silent,
    Verdict,
)
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.control import BarrierOut, Detach, Drop, Forget, Spawn, Terminate
from hcrt.wire.environment import ties_to_launch
from hcrt.wire.loop import Loop
from hcrt.wire.mpi import mpi_library
from hcrt.wire.requests import Message
from hcrt.wire.roster import HOST, Place, Roster

log = logging.getLogger(__name__)

# For a rank to leave by itself. One that is stuck inside MPI is then interrupted, and gets as long again.
_LEAVE_TIMEOUT = 10.0
_START_TIMEOUTS = 0.5, 2.0, 8.0  # For the workers that are starting then. Only the last holds for a fork.
_FORMING_SECONDS_PER_RANK = 0.25


class Residents:
    def __init__(
        self,
        loop: Loop,
        agenda: Agenda,
        meeting: Meeting,
        machine: str,
        workers: Workers,
        left: dict[Place, bytes],
        tell_agent: Callable[[Any], object],
    ) -> None:
        """`left` has what the nodes of the last world have left, and gets what these do."""
        settings, seats = agenda.settings, agenda.seats
        if len(seats) - 1 != settings.size:
            raise Refused(
                f"the launcher has started {len(seats)} ranks for {settings.size} nodes: leave out -n"
            )
        self._local = [rank for rank, seat in enumerate(seats) if seat.machine == machine]
        members = gather_members(meeting, seats, machine)
        self.roster = roster = Roster(
            parse_network(settings.topology, settings.size), members, self._local[0]
        )
        self.verdict = ""
        self.is_ready = self.is_over = False
        self.has_failed = False  # By a fault that would come again, rather than by a loss.
        self.silent: list[str] = []  # The machines that the host does not hear.
        self._loop = loop
        self._agenda = agenda
        self._meeting = meeting
        self._workers = workers
        self._left = left
        self._tell_agent = tell_agent
        self._formed: set[int] = set()
        self._nodes = {roster.nodes[rank] for rank in self._local if rank != HOST}  # Those that live.
        self._is_fragile = agenda.generation.can_end and not all(map(roster.nearby, roster.nodes))
        numbers = dict(zip(dict.fromkeys(seat.machine for seat in seats), itertools.count()))
        machines = [numbers[seat.machine] for seat in seats]
        self.ranks = LocalRanks(
            loop, meeting, agenda.generation.world, machines, self._handle, self._on_stopped
        )
        self._shares = ShareStore(self.send)

    @property
    def is_formed(self) -> bool:
        return bool(self._formed)

    def take_workers(self, starter: Starter, last: "Residents | None") -> None:
        """A node follows the one that had its place."""
        nodes = {self.roster.places[node]: node for node in self._nodes}
        places = last.roster.places.items() if last else ()
        successors = {old: nodes[place] for old, place in places if place in nodes and place in self._left}
        for place in self._left.keys() - nodes.keys():
            del self._left[place]
        self._workers.enter_world(starter, self._nodes, self.roster.cpus, successors)

    def start(self, error: str, ownership: Ownership | None) -> None:
        """Fork the ranks, unless this or any other machine has an `error`."""
        agenda, library, kept = self._agenda, "", set[int]()
        try:
            from hcrt.ranks import start

            self._prepare_environment()
            kept = start.load_mpi(len(self._local), len(agenda.seats))
            library = mpi_library().name
        except Refused as refusal:
            error = str(refusal)
        answers = self._meeting.allgather(encode((error.encode(errors="replace"), library)))
        errors, libraries = zip(*map(msgspec.msgpack.decode, answers), strict=True)
        if any(errors):
            raise Refused(max(errors).decode())
        if len(set(libraries)) > 1:
            found = " and ".join(sorted(set(libraries)))
            raise Refused(f"the machines load different MPIs, {found}: name one for all in MPI4PY_LIBMPI")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        for rank in self._local:
            held = start.Held(ownership.lock, ownership.listener) if ownership and rank == HOST else None
            live = partial(
                start.live, self.roster, rank, agenda.settings, agenda.generation, held or self._legacy(rank)
            )
            try:
                own = (held.lock, held.listener.fileno()) if held else ()
                self.ranks.fork(rank, self.roster.members[rank].cpus, {*kept, *own}, live)
            except OSError as failure:
                log.error("cannot fork %d ranks: %s; see `ulimit -u`", len(self._local), failure.strerror)
                raise Refused(HOST_LOST) from None
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if len(agenda.agents) > 1:
            seconds = agenda.settings.silence + _FORMING_SECONDS_PER_RANK * len(agenda.seats)
            self._loop.after(seconds * (1 if agenda.generation.number else 10), self._check_formed)

    def send(self, node: int, message: Message, blobs: Sequence[Blob]) -> None:
        if node in self._nodes:
            self.ranks.send(self.roster.ranks[node], message, blobs)

    def tell_host(self, message: Message) -> None:
        if HOST in self.ranks.pids.values():
            self.ranks.send(HOST, message)

    def changed(self, pid: int, status: int) -> None:
        """Take note of what `waitpid` says of a rank."""
        if (rank := self.ranks.changed(pid, status)) is None:
            return
        if rank == HOST:
            self.has_failed |= os.WIFEXITED(status) and status != 0
            self.is_over = True
            return
        self._nodes.remove(node := self.roster.nodes[rank])
        if self.roster.places[node] in self._left:  # It has left in good order, or had yet to take over.
            self.is_over = True
            return
        self.is_over |= not self.is_ready  # The others cannot get through MPI_Init without it.
        self._workers.evict(node)
        if self._is_fragile and status:
            self.is_over = True
        elif self.ranks.pids:
            self.tell_host(RankDown(rank, dead=True))
        elif not self.is_over:  # The host has stopped them.
            self.verdict, self.is_over = STOPPED, True

    def leave(self, is_given_up: Callable[[], object]) -> None:
        """Have the ranks end, and the nodes leave their workers detached."""
        self.is_over = True
        for rank in self.ranks.pids.values():
            if rank in self._formed and rank not in self.ranks.stopped:
                self.ranks.send(rank, Leave())
            else:
                self.ranks.discard(rank)
        timers = [
            self._loop.after(_LEAVE_TIMEOUT, partial(self.ranks.signal, signal.SIGABRT)),
            self._loop.after(2 * _LEAVE_TIMEOUT, partial(self.ranks.signal, signal.SIGKILL)),
        ]
        for seconds in _START_TIMEOUTS:
            give_up = partial(self._workers.give_up_starts, seconds == _START_TIMEOUTS[-1])
            timers.append(self._loop.after(seconds, give_up))
        self._loop.run(until=lambda: not self.ranks.pids or self.verdict or is_given_up())
        for timer in timers:
            timer.cancel()
        self.kill()

    def kill(self) -> None:
        self.is_over = True
        self.ranks.close()
        system.unlink_mpi_memory(self._agenda.generation.world)

    def _legacy(self, rank: int) -> Left | None:
        node = self.roster.nodes[rank]
        state = self._left.get(self.roster.places[node])
        return None if state is None else Left(state, tuple(self._workers.detached_from(node)))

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
        node = self.roster.nodes.get(rank, -1)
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
            case Formed():
                self._on_formed(rank)
            case Silent():
                self.silent = message.machines
            case Broken():
                self.is_over = True
            case Left():
                self._left[self.roster.places[node]], self.is_over = message.state, True
            case Verdict(text) if text != READY:
                self.verdict, self.is_over = text, True
            case _:
                self.is_ready |= isinstance(message, Verdict)
                self._tell_agent(message)

    def _on_formed(self, rank: int) -> None:
        if not self._formed:
            system.unlink_mpi_memory(self._agenda.generation.world)  # MPICH would only in MPI_Finalize.
        self._formed.add(rank)
        if rank != HOST:  # From now on the node has the only true account of its workers.
            self._left.pop(self.roster.places[self.roster.nodes[rank]], None)
        if HOST not in self._local and not self.is_ready:
            self._handle(rank, Verdict(READY), ())

    def _check_formed(self) -> None:
        if not (self._formed or self.is_over):
            log.warning("the machines do not reach each other through MPI")
            self.is_over = self.has_failed = True

    def _on_stopped(self, rank: int) -> None:
        """A stopped node's workers must not run beside their jobs' next attempts."""
        if rank != HOST and HOST in self._local:
            self._workers.evict(self.roster.nodes[rank])
            self.tell_host(RankDown(rank, dead=False))
