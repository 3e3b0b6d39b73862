"""Crews: starting them, keeping them warm between batches, and ending them."""

import itertools
import logging
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from hcrt.host.lifecycle.accounts import Accounts, Counted
from hcrt.host.lifecycle.core import AppendLog, Core, DropArguments, Send, SendBatch, StartCrew
from hcrt.host.lifecycle.gpus import GpuUse, gpu_use, in_the_way
from hcrt.schedule.commands import Gpus, worker_nodes
from hcrt.schedule.records import Command
from hcrt.schedule.state import JobEntry, attempt_of
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.control import (
    BarrierIn,
    BarrierOut,
    Failed,
    Forget,
    Gone,
    ModuleMessage,
    Output,
    Reattached,
    Recall,
    Report,
    Terminate,
    Usage,
)
from hcrt.wire.transcript import Work

WARM_CREWS_PER_NODE, WARM_SECONDS = 8, 60.0
_KILL_SECONDS = 10.0

# Jobs can share a crew if they have the same nodes, and agree in all that a process takes in as it starts.
Key = tuple[tuple[int, ...], Hashable]

_log = logging.getLogger(__name__)


class Crew:
    def __init__(self, core: Core, id: int, nodes: Sequence[int], key: Key | None) -> None:
        self.id = id
        self.nodes = nodes  # By rank.
        self.key = key  # None if it serves only once.
        # The run or the move that gets its messages, with the rank that each is from.
        self.owner: Callable[[Crew, int, ModuleMessage, Sequence[Blob]], None] | None = None
        self.used = False  # It has finished a job.
        self.is_first_batch = True
        self.idle_since = 0.0
        self.terminated = False
        self.present = {node: rank for rank, node in enumerate(nodes)}  # The workers that have not gone.
        self.at_barrier: dict[int, dict[str, str]] = {}  # What the ranks at the PMI barrier have put.
        self.printed: Counter[int] = Counter()  # By rank, the serial of its latest `Output`.
        self.barrier = 0  # The number of that barrier.
        self.unanswered: Counter[int] = Counter()  # The `Recall`s of each node that owes an answer.
        self.is_detached = False
        self.left: dict[
            int, tuple[int, int]
        ] = {}  # By rank, until it is attached again: its move and old node.
        self.counted: Counted = {}
        self.gpu_use: GpuUse = Counter()
        self.holds_gpus = False
        self._core = core

    def send(self, message: ModuleMessage) -> None:
        self._core.commands.append(Send(tuple(self.present), message))

    def recall(self) -> None:
        self.unanswered.update(self.present.keys())
        self.send(Recall(self.id))

    def terminate(self, why: str, number: int = signal.SIGTERM, grace: float | None = None) -> None:
        if not self.terminated:
            self.terminated = True
            _log.log(logging.INFO if self.key else logging.DEBUG, "crew %d is retired: %s", self.id, why)
            self.send(Terminate(self.id, number) if grace is None else Terminate(self.id, number, grace))

    def relocate(self, move: int, nodes: Sequence[int]) -> None:
        self.left = {rank: (move, node) for node, rank in self.present.items() if nodes[rank] != node}
        self.present = {nodes[rank]: rank for rank in self.present.values()}
        self.nodes = nodes
        self.key = None  # Its variables still name the old nodes, which a later job could tell.


class Crews:
    def __init__(self, core: Core) -> None:
        launch = core.scheduler.run_state.launch
        assert launch
        self.all: dict[int, Crew] = {}
        self._core = core
        self.accounts = Accounts(core)
        self._sites = {site.node: site for site in launch.sites}
        self._ids = itertools.count(core.first_id)
        self._killed: list[Crew] = []
        self._killed_at = 0.0
        self._warm: dict[Key, Crew] = {}  # Oldest first.
        self._warm_on: defaultdict[int, dict[Key, Crew]] = defaultdict(dict)  # By node, oldest first.
        self._warm_grants: Counter[tuple[int, ...]] = Counter()
        # By nodes: what the last crew there was for, if it spanned machines and served only one batch.
        self._short_lived: dict[tuple[int, ...], Key] = {}

    def assign(
        self,
        jobs: Sequence[JobEntry],
        nodes: tuple[int, ...],
        gpus: Gpus,
        resumes: bool,
        run: int,
    ) -> tuple[Crew, int]:
        """Give a warm or a new crew a batch of fair size, and return it with its number of jobs."""
        first, crew, key = jobs[0], None, None
        options, is_command = first.options, isinstance(first.task, Command)
        if not (options.fresh or options.stdin or is_command):
            claims = options.threads, options.memory, options.gpus, gpus
            key = nodes, (first.context, options.cwd, options.env, claims)
            if crew := self._warm.get(key):
                self._unshelve(crew)
                crew.counted.clear()
                crew.is_first_batch = not crew.used
        if options.gpus or not crew:
            crew = self._equip(crew, first, nodes, gpus, resumes, key, run)
        if is_command:
            return crew, 1
        if key and self._short_lived.get(nodes) == key and not (options.gpus or self._core.stopping):
            # MPI takes longest to start across machines, so the next job's crew starts while this job runs.
            jobs, spare = jobs[:1], self._start(first, nodes, gpus, False, key, (), run)
            self._shelve(spare, key)
        count = size = 0
        for job in jobs:
            if count and (size >= LARGE or resumes or job.checkpoint is not None or not crew.key):
                break
            count += 1
            size += self._core.call_size(job.id)
        work = self._work(batch := jobs[:count], crew, resumes, gpus)
        self._core.commands.append(SendBatch(crew.id, crew.nodes, batch, run, work))
        return crew, count

    def inherit(self, number: int | None, nodes: Sequence[int]) -> Crew:
        """Return a crew that an earlier host has started."""
        crew = Crew(self._core, number or next(self._ids), nodes, None)
        self.all[crew.id] = crew
        return crew

    def kill(self, crew: Crew, why: str) -> None:
        """End an inherited crew that has no run."""
        crew.terminate(why, signal.SIGKILL)
        self._killed.append(crew)
        self._killed_at = self._core.steady

    @property
    def are_dying(self) -> bool:
        """Whether such a crew may still be running, so that its jobs must not start again yet."""
        if self._killed:
            is_late = self._core.steady > self._killed_at + _KILL_SECONDS
            self._killed = [crew for crew in self._killed if crew.present and not is_late]
        return bool(self._killed)

    def release(self, crew: Crew, unfit: str = "") -> None:
        """Take back a crew that its owner is done with. It stays warm, unless there is a reason why not."""
        crew.owner = None
        self._core.commands.append(DropArguments(crew.id))
        if crew.key and self._short_lived:
            self._short_lived.pop(crew.key[0], None)
        if crew.key and unfit and crew.used and crew.is_first_batch and len(self._machines(crew)) > 1:
            self._short_lived[crew.key[0]] = crew.key
        if crew.terminated or not crew.present:
            return
        if unfit or not crew.key or crew.key in self._warm or self._core.stopping:
            crew.terminate(unfit or "it is not needed again", 0)
        else:
            self._shelve(crew, crew.key)

    def _shelve(self, crew: Crew, key: Key) -> None:
        self._warm[key], crew.idle_since = crew, self._core.steady
        self._warm_grants[key[0]] += 1
        self._core.scheduler.warm.add(key[0])
        for node in crew.nodes:
            self._warm_on[node][key] = crew
        for node in crew.nodes:
            if len(self._warm_on[node]) > WARM_CREWS_PER_NODE:
                self._retire(next(iter(self._warm_on[node].values())), "its node has too many warm crews")

    def retire_warm(self, why: str, idle: float = 0.0, beside: int | None = None) -> None:
        """Retire the crews that have been idle for so long: all, or those on the machine of a node."""
        since = self._core.steady - idle
        for crew in list(itertools.takewhile(lambda crew: crew.idle_since <= since, self._warm.values())):
            if beside is None or self._sites[beside].machine in self._machines(crew):
                self._retire(crew, why)

    def handle(self, node: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None:
        crew = self.all.get(message.crew)
        if crew is None or (rank := crew.present.get(node)) is None:
            return  # It is from a node that was given up for a while.
        match message:
            case Report():
                if message.recalled and crew.unanswered[node] > 1:
                    crew.unanswered[node] -= 1
                elif message.recalled:
                    del crew.unanswered[node]
            case Output() if message.job:
                crew.printed[rank] = message.serial
                self._core.commands.append(
                    AppendLog(message.job, message.lines, node, crew.id, rank, message.serial)
                )
            case Usage():
                self.accounts.add(crew.counted, message.job, rank, message.cpu_seconds, message.peak_memory)
            case BarrierIn():
                if message.number != crew.barrier:
                    crew.at_barrier, crew.barrier = {}, message.number
                crew.at_barrier[rank] = message.values
                self.pass_barrier(crew)
            case Reattached():
                self._clear_old_node(crew, rank)
            case Gone():
                self._clear_old_node(crew, rank)
                del crew.present[node], crew.unanswered[node]
                if not crew.present:
                    del self.all[crew.id]
        if crew.owner:
            crew.owner(crew, rank, message, blobs)
        elif isinstance(message, Failed):
            self._retire(crew, f"while it was idle, rank {rank} {message.cause}")
        elif isinstance(message, Gone):
            self._retire(crew, f"while it was idle, rank {rank} was lost")

    def give_up(self, crew: Crew, node: int) -> None:
        """Stop waiting for a worker whose node does not answer, or cannot end it."""
        self.handle(node, Gone(crew.id, True), ())
        self._core.commands.append(Send([node], Terminate(crew.id, signal.SIGKILL)))  # For when it wakes.

    def pass_barrier(self, crew: Crew) -> None:
        """End the PMI barrier if all ranks are at it. Each machine's agent is told once, by way of a node."""
        if len(crew.at_barrier) == len(crew.nodes) and not crew.is_detached:
            values = {key: value for put in crew.at_barrier.values() for key, value in put.items()}
            firsts = {self._sites[node].machine: node for node in reversed(crew.nodes)}
            self._core.commands.append(Send(list(firsts.values()), BarrierOut(crew.id, values, crew.barrier)))
            crew.at_barrier.clear()

    def _clear_old_node(self, crew: Crew, rank: int) -> None:
        if rank in crew.left:
            move, node = crew.left.pop(rank)
            self._core.commands.append(Send([node], Forget(crew.id, move, rank, kill=True)))

    def _equip(
        self,
        warm: Crew | None,
        job: JobEntry,
        granted: tuple[int, ...],
        gpus: Gpus,
        resumes: bool,
        key: Key | None,
        run: int,
    ) -> Crew:
        """Return the warm crew or a new one, with the job's GPUs free for it."""
        options = job.options
        use = gpu_use(options, [self._sites[node] for node in granted[:: options.threads]], gpus)
        after = self._clear_gpus(use, warm) if options.gpus else []
        if warm and not after:
            return warm
        if warm:
            warm.terminate("only a new crew can wait for its GPUs to be freed", 0)
            after.append(warm.id)
        crew = self._start(job, granted, gpus, resumes, key, after, run)
        crew.gpu_use, crew.holds_gpus = use, bool(options.gpus)
        return crew

    def _start(
        self,
        job: JobEntry,
        granted: tuple[int, ...],
        gpus: Gpus,
        resumes: bool,
        key: Key | None,
        after: Sequence[int],
        run: int,
    ) -> Crew:
        crew = Crew(self._core, next(self._ids), worker_nodes(job.options, granted), key)
        self.all[crew.id] = crew
        work = self._work([job], crew, resumes, gpus) if isinstance(job.task, Command) else None
        start = StartCrew(crew.id, job, granted, gpus, resumes, key is not None, after, run, work)
        self._core.commands.append(start)
        return crew

    def _work(self, jobs: Sequence[JobEntry], crew: Crew, resumes: bool, gpus: Gpus) -> Work:
        ids, attempts = [job.id for job in jobs], list(map(attempt_of, jobs))
        return Work(next(self._core.serials), ids, attempts, len(crew.nodes), resumes, gpus)

    def most_on_a_machine(self, crew: Crew) -> int:
        """Return the largest number of a crew's ranks that share a machine."""
        return max(self._machines(crew).values())

    def _machines(self, crew: Crew) -> Counter[str]:
        return Counter(self._sites[node].machine for node in crew.nodes)

    def _clear_gpus(self, wanted: GpuUse, chosen: Crew | None) -> list[int]:
        """Retire the idle crews that a job's GPUs have no room for, and return all that it must wait for."""
        others = [crew for crew in self.all.values() if crew.gpu_use and crew is not chosen]
        ending = [crew for crew in others if crew.terminated and not crew.owner]
        unused = {crew.id: crew.gpu_use for crew in (*ending, *self._warm.values()) if crew.gpu_use}
        # One that runs and holds no GPU may be using this one, and cannot be helped.
        busy = [crew.gpu_use for crew in others if crew.id not in unused and crew.holds_gpus]
        leaving = in_the_way(wanted, busy, unused)
        for crew in leaving:
            self._retire(self.all[crew], "another job has been granted its GPU")
        return leaving

    def _retire(self, crew: Crew, why: str) -> None:
        if crew.key and self._warm.get(crew.key) is crew:
            self._unshelve(crew)
        crew.terminate(why, 0)

    def _unshelve(self, crew: Crew) -> None:
        assert crew.key
        del self._warm[crew.key]
        for node in crew.nodes:
            del self._warm_on[node][crew.key]
        nodes = crew.key[0]
        self._warm_grants[nodes] -= 1
        if not self._warm_grants[nodes]:
            del self._warm_grants[nodes]
            self._core.scheduler.warm.discard(nodes)
