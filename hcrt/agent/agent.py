"""An agent's life: it takes part in one MPI world after another, while its workers run on."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

from hcrt.agent.agenda import Agenda
from hcrt.agent.follower import PATIENCE, Follower
from hcrt.agent.leader import Leader
from hcrt.agent.ownership import Ownership
from hcrt.agent.recruiter import Recruiter
from hcrt.agent.rendezvous import Rendezvous, RendezvousMeeting, WorldFailed, machine_of
from hcrt.agent.residents import Residents
from hcrt.agent.resizer import Resizer
from hcrt.agent.spawner import Spawner
from hcrt.agent.starter import Starter
from hcrt.agent.template import Template
from hcrt.agent.workers import Workers
from hcrt.ranks.meeting import Meeting
from hcrt.wire import descendants, inheritance, system
from hcrt.wire.agent import HOST_LOST, READY, STOPPED, Leave, Preload, Suspend, Verdict
from hcrt.wire.blob import Blob
from hcrt.wire.environment import own_environment, with_job_defaults
from hcrt.wire.loop import Loop
from hcrt.wire.requests import Message, Resize, Stop
from hcrt.wire.roster import Place

log = logging.getLogger(__name__)

_EXIT_TIMEOUT = 5.0  # For killed workers to go.
_CHANGES = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
_FENCE = (
    0.75  # An agent that is cut off stops its workers after this share of the time that it is waited for.
)
# The launch is given up after this many worlds in a row that have not lasted, or hosts that have failed.
_MOST_BRIEF_WORLDS, _BRIEF, _MOST_FAILURES = 20, 1.0, 3


class Agent:
    def __init__(
        self, meeting: Meeting, rendezvous: Rendezvous, agenda: Agenda, ownership: Ownership | None
    ) -> None:
        """`meeting` serves if the agents have no rendezvous. The first agent has the `ownership`."""
        settings = agenda.settings
        self._meeting = meeting
        self._rendezvous = rendezvous
        self._ownership = ownership
        self._settings = settings
        self._loop = loop = Loop()
        self._verdict = self._stopping = ""
        self._was_ready = self._is_suspended = self._is_watching = False
        self._brief_worlds = self._failures = 0
        self._launch_env, self._env = dict(os.environb), own_environment()
        preload = Preload(settings.preload, settings.path, agenda.generation.world)
        self._template = Template(loop, with_job_defaults(self._env), preload)
        inheritance.allow_all_descriptors()
        self._spawner = Spawner()
        self._workers = Workers(loop, self._template, self._own_children, self._send)
        self._recruiter = Recruiter(settings, self._env)
        self._residents: Residents | None = None  # The latest.
        self._left: dict[Place, bytes] = {}  # What nodes have left for their successors.
        self._leader = self._resizer = None
        if ownership:
            self._leader = Leader(rendezvous, agenda, self._recruiter)
            self._resizer = Resizer(self._leader, self._recruiter, rendezvous, self._open, self._tell_host)
        self._role = self._leader or (Follower(rendezvous, agenda) if rendezvous.is_open else None)
        self._agenda = agenda

    def run(self) -> str:
        """Return the last verdict on the launch, once nothing of it is left on this machine."""
        system.adopt_orphans()
        self._loop.on_signals([signal.SIGCHLD, signal.SIGTERM, signal.SIGINT], self._on_signal)
        if self._ownership:
            self._loop.watch(self._ownership.owner.socket.fileno(), self._hear_owner)
        if self._rendezvous.is_open:
            self._open()
        elif not self._agenda.generation.can_end:
            self._loop.every(self._settings.beat, self._check_meeting)
        try:
            if not (self._role and self._agenda.generation.can_end):
                self._take_part(self._agenda, self._meeting)
                return self._verdict or HOST_LOST
            while not self._verdict and (agenda := self._role.next_world(self._wait)):
                self._take_part(agenda, self._meeting_for(agenda))
            return self._verdict or STOPPED
        finally:
            self._end_everything()

    def _meeting_for(self, agenda: Agenda) -> Meeting:
        if len(agenda.agents) == 1:
            return Meeting()
        timeout, owner = self._settings.silence, []
        if not self._was_ready:  # A preload may take long, and the owner may not want to wait.
            timeout, owner = timeout * PATIENCE, [self._ownership.owner.socket] if self._ownership else []
        return RendezvousMeeting(self._rendezvous, agenda.generation.number, agenda.agents, timeout, owner)

    def _wait(self, condition: Callable[[], object]) -> bool:
        self._rendezvous.is_urgent = True
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._loop.run(until=lambda: self._verdict or condition())
        self._rendezvous.is_urgent = False
        return not self._verdict

    def _take_part(self, agenda: Agenda, meeting: Meeting) -> None:
        """Return once this machine's ranks have left the world, or the launch has its verdict."""
        os.environb.clear()
        os.environb.update(self._launch_env)
        machine, began, last = machine_of(self._rendezvous.own), time.monotonic(), self._residents
        with contextlib.suppress(WorldFailed):
            self._residents = residents = Residents(
                self._loop, agenda, meeting, machine, self._workers, self._left, self._handle
            )
            starter = Starter(
                residents.roster,
                self._settings,
                self._env,
                self._template,
                self._spawner,
                self._workers.places.path,
            )
            residents.take_workers(starter, last)
            residents.start(self._preload_error(), self._ownership)
            self._loop.run(until=lambda: self._verdict or residents.is_over or self._is_called())
        if self._residents is not last and self._residents and not self._verdict:
            self._verdict = self._residents.verdict
            if not self._verdict and agenda.generation.can_end:
                self._residents.leave(lambda: self._verdict)
                self._verdict = self._verdict or self._residents.verdict
                self._await(lambda: self._workers.are_all_detached)
        if self._leader and not self._verdict:
            self._review(self._leader, self._residents if self._residents is not last else None, began)

    def _is_called(self) -> bool:
        if self._resizer and (self._resizer.search or self._resizer.planned) and self._leader:
            return self._leader.is_broken
        return bool(self._role and self._role.is_called)

    def _review(self, leader: Leader, residents: Residents | None, began: float) -> None:
        """Decide whether another world is worth trying, and without which machines."""
        assert self._resizer
        self._resizer.forget()
        is_formed = bool(residents and residents.is_formed)
        leader.unreachable = residents.silent if residents and is_formed else leader.newest
        self._brief_worlds = self._brief_worlds + 1 if time.monotonic() - began < _BRIEF else 0
        self._failures += bool(residents and residents.has_failed)
        if (
            not self._was_ready
            or self._brief_worlds >= _MOST_BRIEF_WORLDS
            or self._failures >= _MOST_FAILURES
        ):
            self._verdict = HOST_LOST
        else:
            log.info("the cube's MPI world is formed anew, and its jobs run on")

    def _preload_error(self) -> str:
        template = self._template
        if self._was_ready or not self._settings.preload:
            return ""
        self._loop.run(until=lambda: template.preloaded or self._verdict)
        return template.preloaded.error if template.preloaded else HOST_LOST

    def _handle(self, message: Verdict | Stop | Suspend | Resize | Leave) -> None:
        """Take what a rank has to say that outlasts its world."""
        match message:
            case Verdict():
                if self._ownership and not self._was_ready:
                    with contextlib.suppress(OSError):
                        self._ownership.owner.send(Verdict(READY))
                self._was_ready = True
                self._suspend(False)
                if self._stopping:
                    self._tell_host(Stop(self._stopping))
            case Stop():
                self._stopping = self._stopping or message.reason
            case Suspend():
                self._suspend(message.suspended)
            case Resize() if self._resizer and self._residents:
                self._resizer.ask(message, self._residents.roster)
            case Leave() if self._resizer:
                self._resizer.carry_out()
                self._brief_worlds = 0

    def _send(self, node: int, message: Message, blobs: Sequence[Blob]) -> None:
        if self._residents:
            self._residents.send(node, message, blobs)

    def _tell_host(self, message: Message) -> None:
        if self._residents:
            self._residents.tell_host(message)

    def _stop(self, reason: str) -> None:
        self._stopping = self._stopping or reason
        self._tell_host(Stop(reason))

    def _suspend(self, suspended: bool) -> None:
        if suspended != self._is_suspended:
            self._is_suspended = suspended
            self._workers.signal_all(signal.SIGSTOP if suspended else signal.SIGCONT)

    def _open(self) -> None:
        if not self._rendezvous.is_open:
            self._rendezvous.folder.mkdir(exist_ok=True)
            self._rendezvous.open()
        if not self._is_watching:
            self._is_watching = True
            self._rendezvous.watch(self._loop, self._settings.beat, self._on_poll)
            if self._leader:
                self._loop.every(self._settings.beat, self._on_poll)
            else:
                threading.Thread(target=self._fence, name="hcrt fence", daemon=True).start()

    def _on_poll(self) -> None:
        leader, resizer, residents = self._leader, self._resizer, self._residents
        if not (leader and resizer):
            self._verdict = self._verdict or (STOPPED if self._rendezvous.is_over else "")
        elif residents and residents.is_ready and not residents.is_over:
            with contextlib.suppress(OSError):
                resizer.look(residents.roster)
                if not resizer.search:
                    leader.turn_away_newcomers(resizer.planned)
            for machine in leader.machines:
                self._recruiter.found(machine)
            for machine in () if self._stopping else leader.missing:
                self._recruiter.seek(machine)

    def _fence(self) -> None:
        """Between worlds only the rendezvous ties an agent to its run, and its loop may hang on that."""
        while True:
            time.sleep(self._settings.beat)
            if self._residents and self._residents.is_over:
                unheard = (time.monotonic() - self._rendezvous.reached) / self._settings.silence
                self._suspend(unheard > _FENCE)
                if unheard > PATIENCE:
                    os._exit(1)  # The kernel kills its workers.

    def _own_children(self) -> list[int]:
        return [
            *(self._residents.ranks.pids if self._residents else ()),
            self._template.pid,
            *self._recruiter.pids,
        ]

    def _on_signal(self, number: int) -> None:
        if number != signal.SIGCHLD:
            self._stop(signal.Signals(number).name)
            if not self._leader and (not self._residents or self._residents.is_over):
                self._verdict = self._verdict or STOPPED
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
        elif self._residents and pid in self._residents.ranks.pids:
            self._residents.changed(pid, status)
        elif os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._recruiter.pids.pop(pid, None)
            self._workers.reaped(pid, tag, os.waitstatus_to_exitcode(status), usage)

    def _check_meeting(self) -> None:
        if self._meeting.is_over():
            self._verdict = self._verdict or HOST_LOST

    def _hear_owner(self) -> None:
        assert self._ownership
        owner = self._ownership.owner
        try:
            self._stop(owner.receive()[0].reason)
        except EOFError:
            self._loop.unwatch(owner.socket.fileno())
            self._stop("its client has gone")
            if not self._was_ready:
                self._verdict = HOST_LOST

    def _await(self, condition: Callable[[], object]) -> None:
        deadline, timer = time.monotonic() + _EXIT_TIMEOUT, self._loop.after(_EXIT_TIMEOUT, lambda: None)
        self._loop.run(until=lambda: condition() or time.monotonic() >= deadline)
        timer.cancel()

    def _end_everything(self) -> None:
        if self._residents:
            self._residents.kill()
        if self._leader and self._rendezvous.is_open:
            self._rendezvous.close()
            for pid, machine in self._recruiter.pids.items():
                if machine in self._leader.missing:
                    self._recruiter.end(pid)
        self._workers.abandon_all()
        self._await(lambda: not (self._workers or self._recruiter.pids))
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while (left := descendants.children()) and time.monotonic() < deadline:
            descendants.kill(left)
            while descendants.children() and os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.001)
        if self._rendezvous.is_open and not self._leader:
            with contextlib.suppress(OSError):  # Nobody need wait for this agent now.
                self._rendezvous.withdraw()
