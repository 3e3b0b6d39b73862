"""The host's handles on crews: starting them, keeping them warm, and ending them."""

import itertools
import signal
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from hcrt.host.spawns import spawn_commands, worker_nodes
from hcrt.schedule.records import Command
from hcrt.schedule.state import JobEntry
from hcrt.wire.blob import Blob
from hcrt.wire.control import BarrierIn, BarrierOut, Failed, Gone, ModuleMessage, Output, Terminate

if TYPE_CHECKING:
    from hcrt.host.host import Host

WARM_CREWS_PER_NODE = 8

# Jobs can share a crew if they agree in all that a process takes in as it starts.
Key = tuple[tuple[int, ...], int, int, tuple[tuple[str, str], ...], tuple[tuple[str, ...], ...]]


class Employer(Protocol):
    def handle(self, crew: "Crew", rank: int, event: ModuleMessage, blobs: Sequence[Blob]) -> None: ...


class Crew:
    def __init__(self, host: "Host", id: int, nodes: Sequence[int], key: Key | None) -> None:
        self.id = id
        self.nodes = nodes  # By rank.
        self.key = key  # None if it serves only once.
        self.employer: Employer | None = None
        self.used = False
        self.dismissed = False
        self.present = {host.roster.ranks[node]: rank for rank, node in enumerate(nodes)}  # By launch rank.
        self.shares: list[int] = []  # The large arguments of its batch.
        self.fenced: dict[int, dict[str, str]] = {}  # What the ranks at the PMI barrier have put.
        self._send = host.control.send

    def order(self, order: ModuleMessage) -> None:
        for receiver in self.present:
            self._send(receiver, order)

    def dismiss(self, number: int = signal.SIGTERM) -> None:
        if not self.dismissed:
            self.dismissed = True
            self.order(Terminate(self.id, number))


class Crews:
    def __init__(self, host: "Host") -> None:
        self.all: dict[int, Crew] = {}
        self._host = host
        self._ids = itertools.count(1)
        self._warm: dict[Key, Crew] = {}
        self._warm_on: defaultdict[int, dict[Key, Crew]] = defaultdict(dict)  # By node, oldest first.
        self._warm_grants: Counter[tuple[int, ...]] = Counter()

    def engage(
        self, job: JobEntry, nodes: tuple[int, ...], gpus: tuple[tuple[str, ...], ...], resumes: bool
    ) -> Crew:
        """Return a crew for a job on these nodes: a warm one if there is one, and otherwise a new one."""
        options = job.options
        key = None
        if not (options.fresh or options.stdin or isinstance(job.task, Command)):
            key = nodes, options.threads, job.context, options.env, gpus
            if crew := self._warm.get(key):
                self._unshelve(crew)
                return crew
        return self._hire(job, nodes, gpus, resumes, key)

    def lay_off(self, crew: Crew, keep: bool) -> None:
        """Keep an idle crew warm, or let it go."""
        self.leave(crew)
        if not (keep and crew.key) or crew.key in self._warm:
            crew.dismiss(0)
            return
        crew.used = True
        self._warm[crew.key] = crew
        self._warm_grants[crew.key[0]] += 1
        self._host.scheduler.warm.add(crew.key[0])
        for node in crew.nodes:
            self._warm_on[node][crew.key] = crew
        for node in crew.nodes:
            if len(self._warm_on[node]) > WARM_CREWS_PER_NODE:
                self._retire(next(iter(self._warm_on[node].values())))

    def leave(self, crew: Crew) -> None:
        crew.employer = None
        while crew.shares:
            self._host.shares.drop(crew.shares.pop())

    def retire_warm(self) -> None:
        for crew in list(self._warm.values()):
            self._retire(crew)

    def handle(self, sender: int, event: ModuleMessage, blobs: Sequence[Blob]) -> None:
        crew = self.all.get(event.crew)
        if crew is None or (rank := crew.present.get(sender)) is None:
            return  # From a node that was given up for a while.
        match event:
            case Output() if event.job:
                self._host.recorder.log(event.job, event.lines)
            case BarrierIn():
                crew.fenced[rank] = event.values
                if len(crew.fenced) == len(crew.nodes):
                    values = {key: value for put in crew.fenced.values() for key, value in put.items()}
                    crew.order(BarrierOut(crew.id, values))
                    crew.fenced.clear()
            case Gone():
                del crew.present[sender]
                if not crew.present:
                    del self.all[crew.id]
        if crew.employer:
            crew.employer.handle(crew, rank, event, blobs)
        elif isinstance(event, Failed | Gone):
            self._retire(crew)

    def lose(self, node: int) -> None:
        """End every crew that has a worker on a node which will not answer."""
        sender = self._host.roster.ranks[node]
        for crew in [crew for crew in self.all.values() if sender in crew.present]:
            if crew.employer:
                crew.dismiss()
            self.handle(sender, Gone(crew.id, True), ())
            self._host.control.send(sender, Terminate(crew.id, signal.SIGKILL))  # For when it wakes.

    def _retire(self, crew: Crew) -> None:
        if crew.key and self._warm.get(crew.key) is crew:
            self._unshelve(crew)
        crew.dismiss(0)

    def _unshelve(self, crew: Crew) -> None:
        assert crew.key
        del self._warm[crew.key]
        for node in crew.nodes:
            del self._warm_on[node][crew.key]
        nodes = crew.key[0]
        self._warm_grants[nodes] -= 1
        if not self._warm_grants[nodes]:
            del self._warm_grants[nodes]
            self._host.scheduler.warm.discard(nodes)

    def _hire(
        self,
        job: JobEntry,
        granted: tuple[int, ...],
        gpus: tuple[tuple[str, ...], ...],
        resumes: bool,
        key: Key | None,
    ) -> Crew:
        host, nodes = self._host, worker_nodes(job.options, granted)
        on_one_machine = len({host.roster.member(node).machine for node in nodes}) == 1
        crew = Crew(host, next(self._ids), nodes, key if on_one_machine else None)
        self.all[crew.id] = crew
        context, reusable = host.context_of(job), crew.key is not None
        for node, spawn in spawn_commands(
            host.roster, crew.id, job, context, granted, gpus, resumes, reusable
        ):
            host.order(node, spawn)
        return crew
