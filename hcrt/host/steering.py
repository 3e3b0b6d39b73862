"""The requests with which a user moves jobs, and tries out the fabric."""

import itertools
import time
from functools import partial
from typing import TYPE_CHECKING

from hcrt.errors import Refused
from hcrt.host.moves import Migration
from hcrt.host.sessions import Session
from hcrt.schedule.state import JobEntry
from hcrt.wire.control import Inject, Probe, Probed
from hcrt.wire.requests import Compact, Drain, Fault, Heal, Migrate, Ping, Request

if TYPE_CHECKING:
    from hcrt.host.host import Host

# A job that has just started, or is between two loops, is given this long to show that it can move.
_SETTLING, _RETRY = 3.0, 0.02
_LARGEST_PING = 1 << 30


class Steering:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self._network = host.roster.network
        self._serials = itertools.count(1)
        self._probes: dict[int, tuple[Session, int, set[int]]] = {}  # With the nodes that owe an answer.

    def serve(self, session: Session, ticket: int, request: Request) -> None:
        network = self._network
        match request:
            case Migrate():
                self._migrate(session, ticket, request, time.monotonic() + _SETTLING)
            case Compact():
                self._compact(session, ticket, list(self._host.run_state.running.values()))
            case Drain(undo=True):
                self._host.scheduler.undrain(time.time(), network.parse_node(request.node))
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
                    self._host.order(end, Inject(serial, ends, request.corrupt))
            case Heal():
                serial = self._await_answers(session, ticket, list(network.nodes))
                for node in network.nodes:
                    self._host.order(node, Inject(serial, [], False))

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
        owing = set(filter(self._host.watch.is_up, nodes))
        if not owing:
            raise Refused(f"node {self._network.name(nodes[0])} is down; `hcrt nodes` shows which are not")
        serial = next(self._serials)
        self._probes[serial] = session, ticket, owing
        return serial

    def _ping(self, session: Session, ticket: int, ping: Ping) -> None:
        source = self._network.parse_node(ping.source)
        target = None if ping.target is None else self._network.parse_node(ping.target)
        if not 0 <= ping.size <= _LARGEST_PING:
            raise Refused(f"a ping carries from 0 to {_LARGEST_PING} bytes, not {ping.size}")
        serial = self._await_answers(session, ticket, [source])
        self._host.order(source, Probe(serial, target, ping.mode, ping.route, ping.size, ping.tree))

    def _migrate(self, session: Session, ticket: int, request: Migrate, give_up: float) -> None:
        host = self._host
        job = host.run_state.jobs.get(request.job)
        unsettled = (
            job
            and job.ended is None
            and (job.state != "running" or job.id not in host.scheduler.mover.mobile)
        )
        again = partial(self._migrate, session, ticket, request, give_up)
        if unsettled and time.monotonic() < give_up:
            host.loop.after(_RETRY, again)
            return

        def answer(why: str) -> None:
            assert job
            if why:
                session.refuse(ticket, f"job {job.id} stays where it is: {why}")
            else:
                session.reply(ticket, [self._network.name(node) for node in job.nodes])

        try:
            Migration(host, host.scheduler.migrate(time.time(), request.job, request.to), answer)
        except Refused as error:
            if self._is_clearing_up() and time.monotonic() < give_up:
                host.loop.after(_RETRY, again)
            else:
                session.refuse(ticket, str(error))

    def _is_clearing_up(self) -> bool:
        """Whether some nodes that are shown as free are still held, while an ended job's workers go."""
        return any(not run.grant.jobs for run in self._host.runs.values())

    def _compact(self, session: Session, ticket: int, running: list[JobEntry]) -> None:
        scheduler, now = self._host.scheduler, time.time()
        new = [job for job in running if job.state == "running" and now < (job.started or 0) + _SETTLING]
        if any(job.id not in scheduler.mover.mobile for job in new):
            self._host.loop.after(_RETRY, lambda: self._compact(session, ticket, new))
            return
        moves = {move.id: move for move in scheduler.compact(now)}
        moved: list[int] = []

        def on_end(move: int, why: str) -> None:
            transfers = moves.pop(move).transfers
            moved.extend(transfer.job for transfer in transfers if not why)
            if not moves:
                session.reply(ticket, sorted(moved))

        if not moves:
            session.reply(ticket, [])
        for move in list(moves.values()):
            Migration(self._host, move, partial(on_end, move.id))

    def _drain(self, session: Session, ticket: int, node: int) -> None:
        host = self._host
        host.scheduler.drain(time.time(), node)

        def answer_when_still() -> None:
            job = host.run_state.holders.get(node)
            if job and host.run_state.jobs[job].state == "moving":
                host.loop.after(_RETRY, answer_when_still)
            else:
                session.reply(ticket, job)

        host.loop.after(_RETRY, answer_when_still)  # By then the scheduler has planned the move, if it can.
