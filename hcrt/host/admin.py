"""The requests with which a user moves jobs, and tries out the fabric."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from os.path import basename

from hcrt.errors import Refused
from hcrt.fabric.control import ToNode
from hcrt.host.sessions import Session
from hcrt.schedule.commands import Move
from hcrt.schedule.records import Command
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import JobEntry
from hcrt.wire.control import Inject, Probe, Probed
from hcrt.wire.loop import Loop
from hcrt.wire.requests import LARGEST_PING, Compact, Drain, Fault, Heal, Migrate, Ping, Request

# A job that has just started is given this long to reach its `iterate` loop, and so to move by its state.
_SETTLING, _RETRY = 3.0, 0.02


class AdminRequests:
    def __init__(self, loop: Loop, scheduler: Scheduler, send: ToNode, start: Callable[[Move], None]) -> None:
        self._loop = loop
        self._scheduler = scheduler
        self._run_state = scheduler.run_state
        self._network = scheduler.network
        self._send = send
        self._start = start
        self._moves: dict[int, Callable[[str], None]] = {}  # Who is to be told how each has ended.
        self._serials = itertools.count(1)
        self._probes: dict[int, tuple[Session, int, set[int]]] = {}  # With the nodes that owe an answer.

    def serve(self, session: Session, ticket: int, request: Request) -> None:
        network, give_up = self._network, time.monotonic() + _SETTLING
        match request:
            case Migrate():
                self._migrate(session, ticket, request, give_up)
            case Compact():
                self._compact(session, ticket, list(self._run_state.running.values()), give_up)
            case Drain(undo=True):
                self._scheduler.undrain(time.time(), network.parse_node(request.node))
                session.reply(ticket)
            case Drain():
                self._drain(session, ticket, network.parse_node(request.node))
            case Ping():
                self._ping(session, ticket, request)
            case Fault():
                ends = [network.parse_node(end) for end in request.ends]
                if len(ends) == 2 and ends[1] not in network.neighbours(ends[0]):
                    names = ", ".join(map(network.name, network.neighbours(ends[0])))
                    raise Refused(
                        f"no link joins {' and '.join(request.ends)}; the first has links to {names}"
                    )
                serial = self._await_answers(session, ticket, ends)
                for end in ends:
                    self._send(end, Inject(serial, ends, request.corrupt))
            case Heal():
                serial = self._await_answers(session, ticket, list(network.nodes))
                for node in network.nodes:
                    self._send(node, Inject(serial, [], False))

    def move_ended(self, move: int, why: str) -> None:
        if tell := self._moves.pop(move, None):
            tell(why)

    def probed(self, node: int, answer: Probed) -> None:
        if answer.serial not in self._probes:
            return
        session, ticket, owing = self._probes[answer.serial]
        owing.discard(node)
        if not owing:
            del self._probes[answer.serial]
            if answer.error:
                session.refuse(ticket, answer.error)
            else:
                session.reply(ticket, answer.findings)

    def lose(self, node: int) -> None:
        for serial in [serial for serial, (_, _, owing) in self._probes.items() if node in owing]:
            self.probed(node, Probed(serial, error=f"node {self._network.name(node)} has gone down"))

    def _await_answers(self, session: Session, ticket: int, nodes: list[int]) -> int:
        owing = set(filter(self._run_state.is_up, nodes))
        if not owing:
            raise Refused(f"node {self._network.name(nodes[0])} is down; `hcrt nodes` shows which are not")
        serial = next(self._serials)
        self._probes[serial] = session, ticket, owing
        return serial

    def _ping(self, session: Session, ticket: int, ping: Ping) -> None:
        source = self._network.parse_node(ping.source)
        target = None if ping.target is None else self._network.parse_node(ping.target)
        if not 0 <= ping.size <= LARGEST_PING:
            raise Refused(f"a ping carries from 0 to {LARGEST_PING} bytes, not {ping.size}")
        serial = self._await_answers(session, ticket, [source])
        self._send(source, Probe(serial, target, ping.mode, ping.route, ping.size, ping.tree))

    def _migrate(self, session: Session, ticket: int, request: Migrate, give_up: float) -> None:
        job = self._run_state.jobs.get(request.job)
        again = partial(self._migrate, session, ticket, request, give_up)
        if job and self._may_reach_a_loop(job) and time.monotonic() < give_up:
            self._loop.after(_RETRY, again)
            return

        def answer(why: str) -> None:
            assert job
            if why:
                session.refuse(ticket, f"job {job.id} stays where it is: {why}")
            else:
                session.reply(ticket, [self._network.name(node) for node in job.nodes])

        try:
            self._move(self._scheduler.migrate(time.time(), request.job, request.to), answer)
        except Refused as error:
            if self._scheduler.is_clearing_up and time.monotonic() < give_up:
                self._loop.after(_RETRY, again)
            else:
                session.refuse(ticket, str(error))

    def _may_reach_a_loop(self, job: JobEntry) -> bool:
        """Whether a job is about to start, or is Python code that has just started and is in no loop yet."""
        if job.state != "running":
            return job.ended is None
        if (mobility := self._scheduler.mover.mobile.get(job.id)) is None:
            return True
        words = job.task.argv if isinstance(job.task, Command) else ("python",)
        is_python = basename(words[0]).startswith("python") or words[0].endswith(".py")
        return is_python and not mobility.state and time.time() < (job.started or 0) + _SETTLING

    def _move(self, move: Move, tell: Callable[[str], None]) -> None:
        self._moves[move.id] = tell
        self._start(move)

    def _compact(self, session: Session, ticket: int, jobs: list[JobEntry], give_up: float) -> None:
        if (new := list(filter(self._may_reach_a_loop, jobs))) and time.monotonic() < give_up:
            self._loop.after(_RETRY, partial(self._compact, session, ticket, new, give_up))
            return
        moves = {move.id: move for move in self._scheduler.compact(time.time())}
        moved: list[int] = []

        def on_end(move: int, why: str) -> None:
            transfers = moves.pop(move).transfers
            moved.extend(transfer.job for transfer in transfers if not why)
            if not moves:
                session.reply(ticket, sorted(moved))

        if not moves:
            session.reply(ticket, [])
        for move in list(moves.values()):
            self._move(move, partial(on_end, move.id))

    def _drain(self, session: Session, ticket: int, node: int) -> None:
        self._scheduler.drain(time.time(), node)

        def answer_when_still() -> None:
            job = self._run_state.holders.get(node)
            if job and self._run_state.jobs[job].state == "moving":
                self._loop.after(_RETRY, answer_when_still)
            else:
                session.reply(ticket, job)

        self._loop.after(_RETRY, answer_when_still)  # By then the scheduler has planned the move, if it can.
