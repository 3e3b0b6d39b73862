"""A machine's workers, from a node's request for one until all that it has started has ended."""

import contextlib
import logging
import os
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from hcrt.agent import openmpi, processes
from hcrt.agent.meter import Meter
from hcrt.agent.places import Places
from hcrt.agent.remnants import Remnants, describe
from hcrt.agent.room import Room
from hcrt.agent.singletons import SingletonWatch, why_unjoined
from hcrt.agent.starter import Process, Shortage, Starter
from hcrt.agent.template import Template
from hcrt.agent.world import World
from hcrt.errors import Refused
from hcrt.wire import descendants, system
from hcrt.wire.agent import (
    NEVER_STARTED,
    WORKER_FDS,
    Attached,
    Claim,
    Exited,
    Forked,
    Reaped,
    Released,
    Remark,
)
from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    BarrierIn,
    BarrierOut,
    Crowded,
    Detach,
    Failed,
    Forget,
    Joined,
    Plan,
    Spawn,
    Terminate,
    unpack_plan,
)
from hcrt.wire.loop import Loop, Timer
from hcrt.wire.requests import Message

log = logging.getLogger(__name__)

# Seconds until SIGKILL: after the channel is closed, and for a failed worker's children.
_EXIT_GRACE, _FAILURE_GRACE = 3.0, 0.5
_RETRY = 0.1
_ROOM_PERIOD = 0.25
_TRULY_IDLE = 0.5  # Seconds. A crew between two batches is idle for less.
_NOT_STARTED = 127  # As shells have it.


@dataclass(eq=False)
class _Worker:
    spawn: Spawn
    node: int
    crew: "_LocalCrew"
    tag: int
    given: dict[int, Blob] = field(default_factory=dict)  # Its own descriptors, until it has started.
    process: Process | None = None
    pid: int = 0
    meter: Meter | None = None
    code: int | None = None  # Once it has exited.
    remnants: Remnants | None = None
    signalled: bool = False
    kill_at: float = inf
    timer: Timer | None = None
    cpus: list[int] | None = None  # Once it has changed nodes.
    # While it is detached: the move, what its next node is to be told, and its code if it has ended.
    move: int = 0
    withheld: list[Message] = field(default_factory=list)
    last_code: int | None = None


@dataclass
class _LocalCrew:
    """The part of a crew that is on this machine. Only one of its nodes is sent the plan."""

    plan: Plan | None = None
    world: World | None = None
    watch: SingletonWatch | None = None
    workers: dict[int, _Worker] = field(default_factory=dict)  # By rank.
    is_admitted: bool = False  # Its workers may start.
    heard_from: set[int] = field(default_factory=set)  # Nodes.
    barriers: Counter[int] = field(default_factory=Counter)  # How many each machine's ranks have passed.


class Workers:
    def __init__(
        self,
        loop: Loop,
        template: Template,
        own_children: Callable[[], Collection[int]],
        send: Callable[[int, Message, Sequence[Blob]], object],
    ) -> None:
        """`own_children` gives the agent's that are no workers."""
        self.evicted: set[int] = set()  # Nodes that the host has given up, whose requests are stale.
        self._loop = loop
        self._starter: Starter
        self._nodes: Collection[int] = ()
        self._cpus_of: Callable[[Sequence[int]], list[int]]
        self._own_children = own_children
        self._send = send
        self.places = Places()
        self._tags = descendants.tags()
        self._crews: dict[int, _LocalCrew] = {}
        self._held: dict[tuple[int, int], _Worker] = {}  # By node and crew.
        self._detached: dict[tuple[int, int], _Worker] = {}  # By crew and rank.
        self._room = Room()
        self._reusable: dict[int, _LocalCrew] = {}  # Those that have started, and may be idle.
        self._room_timer: Timer | None = None
        self._by_tag: dict[int, _Worker] = {}
        self._by_pid: dict[int, _Worker] = {}
        template.on_forked = self._forked
        template.on_reaped = self._template_reaped
        template.on_broken = lambda tag, why: self._finish(self._by_tag.get(tag), _NOT_STARTED, why)

    def __len__(self) -> int:
        return len(self._by_tag)

    @property
    def are_all_detached(self) -> bool:
        return len(self._by_tag) == len(self._detached)

    def enter_world(
        self,
        starter: Starter,
        nodes: Collection[int],
        cpus_of: Callable[[Sequence[int]], list[int]],
        successors: Mapping[int, int],
    ) -> None:
        """Serve a new world's nodes: the live ones of this machine, some of which follow the last world's."""
        for worker in list(self._detached.values()):
            worker.cpus = worker.cpus or worker.spawn.cpus or self._cpus_of([worker.node])
            if worker.node in successors:
                worker.node = successors[worker.node]
            else:
                self._abandon(worker)
        for number, crew in list(self._crews.items()):
            crew.heard_from.update(crew.plan.nodes if crew.plan else ())
            self._forget_if_over(number, crew)
        self._starter, self._nodes, self._cpus_of = starter, nodes, cpus_of
        self.evicted.clear()

    def detached_from(self, node: int) -> list[tuple[int, int, int]]:
        """Return the crew, the move and the rank of each worker that this node has given back."""
        workers = (worker for worker in self._detached.values() if worker.node == node)
        return [(worker.spawn.crew, worker.move, worker.spawn.rank) for worker in workers]

    def signal_all(self, number: int) -> None:
        for worker in list(self._by_tag.values()):
            self._signal(worker, number)

    def give_up_starts(self, forks_too: bool) -> None:
        """End the wait of the workers that have no process, so that their nodes can leave."""
        for worker in list(self._by_tag.values()):
            if not worker.pid and (forks_too or not worker.process):
                self._finish(worker, _NOT_STARTED, NEVER_STARTED)

    def abandon_all(self) -> None:
        for worker in list(self._by_tag.values()):
            self._abandon(worker)

    def spawn(self, node: int, spawn: Spawn) -> None:
        crew = self._crews.setdefault(spawn.crew, _LocalCrew())
        worker = crew.workers[spawn.rank] = _Worker(spawn, node, crew, next(self._tags))
        self._held[node, spawn.crew] = self._by_tag[worker.tag] = worker
        crew.heard_from.add(node)
        if node in self.evicted:
            self._finish(worker, -signal.SIGKILL)
        elif crew.is_admitted:
            self._start(worker)
        elif spawn.plan and not crew.plan:
            self._prepare(crew, spawn.crew, plan := unpack_plan(spawn.plan))
            if self._reusable and self._room.is_short(sum(node in self._nodes for node in plan.nodes)):
                self._tell(worker, Crowded())
                self._loop.after(_RETRY, partial(self._admit, spawn.crew, crew, wait=True))
            else:
                self._admit(spawn.crew, crew)

    def release(self, node: int, barrier: BarrierOut) -> None:
        """End a barrier for the ranks on this machine. The node of the first of them speaks for all."""
        worker = self._held.get((node, barrier.crew))
        if worker and (plan := worker.crew.plan) and worker.crew.world:
            machine = plan.machines[worker.spawn.rank]
            is_due = barrier.number == worker.crew.barriers[machine]
            if is_due and plan.machines.index(machine) == worker.spawn.rank:
                worker.crew.barriers[machine] += 1
                ranks = [rank for rank in worker.crew.workers if plan.machines[rank] == machine]
                worker.crew.world.release(ranks, barrier.values)

    def terminate(self, node: int, command: Terminate) -> None:
        """End a worker: by a signal, unless it is 0, and by SIGKILL if that is not enough."""
        if worker := self._held.get((node, command.crew)):
            self._terminate(worker, command.signal, command.grace if command.signal else _EXIT_GRACE)

    def evict(self, node: int) -> None:
        """Kill the workers of a node that is down, and start none for it."""
        self.evicted.add(node)
        for worker in [worker for worker in self._by_tag.values() if worker.node == node]:
            self._abandon(worker)

    def detach(self, node: int, command: Detach) -> None:
        if worker := self._held.pop((node, command.crew), None):
            self._tell(worker, Released(command.crew))
            worker.move = command.move
            self._detached[command.crew, worker.spawn.rank] = worker

    def claim(self, node: int, claim: Claim) -> None:
        """Give a detached worker to a node, and its processes that node's CPUs."""
        if node in self.evicted or not (worker := self._detached.pop((claim.crew, claim.rank), None)):
            self._send(node, Exited(claim.crew, -signal.SIGKILL, False), ())
            return
        old = worker.cpus or worker.spawn.cpus or self._cpus_of([worker.node])
        worker.node, worker.move, worker.cpus = node, 0, self._cpus_of(claim.nodes)
        self._held[node, claim.crew] = worker
        self.places.publish(worker.tag, claim.place)
        if worker.cpus != old:
            descendants.rebind(descendants.tagged(worker.tag), old, worker.cpus)
        self._attach(worker)
        while worker.withheld:
            self._tell(worker, worker.withheld.pop(0))
        if worker.last_code is not None:
            self._finish(worker, worker.last_code)

    def forget(self, command: Forget) -> None:
        worker = self._detached.get((command.crew, command.rank))
        if command.kill and worker and worker.move == command.move:
            self._abandon(worker)

    def measure(self, node: int, crew: int) -> None:
        if (worker := self._held.get((node, crew))) and worker.meter:
            worker.meter.watch()

    def reaped(self, pid: int, tag: int, code: int, usage: tuple[float, int]) -> None:
        """The agent has waited for a worker, or for an orphan with this tag."""
        if (worker := self._by_pid.get(pid) or self._by_tag.get(tag)) and worker.meter:
            worker.meter.reaped(*usage, was_spawned=True)
        self._exited(self._by_pid.get(pid), code)

    def _template_reaped(self, reaped: Reaped) -> None:
        if (worker := self._by_tag.get(reaped.tag)) and worker.meter and reaped.usage:
            worker.meter.reaped(*reaped.usage, was_spawned=False)
        self._exited(worker, reaped.code)

    def _prepare(self, crew: _LocalCrew, number: int, plan: Plan) -> None:
        def pids(rank: int) -> list[int]:
            return descendants.tagged(crew.workers[rank].tag)

        def leaders() -> list[int]:
            return [worker.pid for worker in crew.workers.values() if worker.pid and worker.code is None]

        def fail(cause: str) -> None:
            self._tell_rank(crew, min(crew.workers), Failed(number, 0, cause, None))

        crew.plan = plan
        if len(plan.machines) > 1:  # One rank is a world by itself, and so is each of its children.
            tell = partial(self._tell_rank, crew)
            crew.world = World(self._loop, plan.world, number, plan.machines, tell, pids)
        if plan.argv and (crew.world or not plan.world):
            crew.watch = SingletonWatch(self._loop, leaders, not plan.world, fail)

    def _admit(self, number: int, crew: _LocalCrew, wait: bool = False) -> None:
        """Start a crew's workers. With `wait`, the warm crews that are being retired go first."""
        leaving = (worker.kill_at for other in self._reusable.values() for worker in other.workers.values())
        if wait and any(0 < at - time.monotonic() <= _EXIT_GRACE for at in leaving):
            self._loop.after(_RETRY / 10, partial(self._admit, number, crew, wait))
            return
        crew.is_admitted = True
        if crew.plan and crew.plan.reusable and crew.workers:
            self._reusable[number] = crew
            self._room_timer = self._room_timer or self._loop.after(_ROOM_PERIOD, self._check_room)
        for worker in list(crew.workers.values()):
            self._start(worker)

    def _check_room(self) -> None:
        self._room_timer = self._loop.after(_ROOM_PERIOD, self._check_room) if self._reusable else None
        if self._nodes and self._room.is_short():
            self._send(min(self._nodes), Crowded(_TRULY_IDLE), ())

    def _terminate(self, worker: _Worker, number: int, grace: float) -> None:
        if not worker.pid:
            self._finish(worker, -signal.SIGKILL)
            return
        if number == signal.SIGKILL or (number and not worker.signalled):
            self._signal(worker, number)
            self._signal(worker, signal.SIGCONT)  # A stopped process would act on nothing else.
            worker.signalled = True
        self._kill_after(worker, 0 if number == signal.SIGKILL else grace)

    def _abandon(self, worker: _Worker) -> None:
        self._detached.pop((worker.spawn.crew, worker.spawn.rank), None)
        if worker.last_code is None:
            self._terminate(worker, signal.SIGKILL, 0)
        else:
            self._finish(worker, worker.last_code)

    def _start(self, worker: _Worker) -> None:
        plan, world, spawn = worker.crew.plan, worker.crew.world, worker.spawn
        assert plan
        if any(self._crews[crew].workers for crew in plan.after if crew in self._crews):
            worker.timer = self._loop.after(_RETRY, partial(self._start, worker))
            return
        try:
            if world and WORKER_FDS.pmi not in worker.given:
                worker.given[WORKER_FDS.pmi] = Blob(world.connect(spawn.rank), 0)
            worker.process = self._starter.start(plan, spawn, worker.tag, worker.given, world)
        except Refused as error:
            self._finish(worker, _NOT_STARTED, str(error))
        except (Shortage, OSError) as error:
            self._start_later(worker, str(error))
        else:
            if worker.process is None:
                worker.timer = self._loop.after(_RETRY, partial(self._start, worker))
            elif worker.process.pid:
                self._started(worker, worker.process.pid)

    def _start_later(self, worker: _Worker, why: str) -> None:
        if worker.timer is None:
            log.info("crew %d cannot start rank %d yet: %s", worker.spawn.crew, worker.spawn.rank, why)
        self._tell(worker, Crowded())
        worker.timer = self._loop.after(_RETRY, partial(self._start, worker))

    def _forked(self, forked: Forked) -> None:
        if worker := self._by_tag.get(forked.tag):
            if forked.pid:
                self._started(worker, forked.pid)
            else:
                self._start_later(worker, "fork failed")

    def _started(self, worker: _Worker, pid: int) -> None:
        worker.pid, worker.given, self._by_pid[pid] = pid, {}, worker
        log.debug("crew %d has started rank %d as pid %d", worker.spawn.crew, worker.spawn.rank, pid)
        self._attach(worker)
        plan = worker.crew.plan
        assert plan and worker.process
        worker.meter = Meter(
            self._loop,
            worker.spawn.crew,
            plan.job,
            None if plan.job else worker.process.ends[3].fd,
            plan.memory,
            partial(self._processes_of, worker),
            partial(self._tell, worker),
            partial(self._kill_at_once, worker),
        )

    def _processes_of(self, worker: _Worker) -> list[int]:
        """Find them by descent, which costs less than reading the tag of every process."""
        leader = [worker.pid] if worker.code is None else []
        return list(processes.with_descendants(leader + self._orphans_of(worker)))

    def _orphans_of(self, worker: _Worker) -> list[int]:
        orphans = set(descendants.children()).difference(self._by_pid, self._own_children())
        return descendants.tagged(worker.tag, orphans)

    def _kill_at_once(self, worker: _Worker) -> None:
        self._terminate(worker, signal.SIGKILL, 0)

    def _attach(self, worker: _Worker) -> None:
        plan = worker.crew.plan
        assert plan and worker.process
        attached = Attached(worker.spawn.crew, plan.job, plan.world, worker.pid, worker.tag)
        self._send(worker.node, attached, worker.process.ends)

    def _exited(self, worker: _Worker | None, code: int) -> None:
        if worker is None or worker.code is not None:
            return
        worker.code = code
        self._by_pid.pop(worker.pid, None)
        if worker.meter and not worker.signalled:
            worker.meter.explain_exit(code)
        # Whatever it has left has become the agent's child, or descends from one that has.
        if not self._orphans_of(worker):
            self._finish(worker, code)
            return
        assert worker.process and worker.crew.plan
        worker.remnants = Remnants([end.fd for end in worker.process.ends[:2] if worker.crew.plan.argv])
        if worker.signalled:  # Nobody is left to pass the signal on to those that have left its group.
            descendants.kill(descendants.outside(worker.pid, descendants.tagged(worker.tag)), signal.SIGTERM)
        else:
            worker.kill_at = time.monotonic() + _FAILURE_GRACE if code else inf
        self._look_again(worker, 0)

    def _kill_after(self, worker: _Worker, seconds: float) -> None:
        worker.kill_at = min(worker.kill_at, time.monotonic() + seconds)
        self._look_again(worker, 0 if worker.remnants else worker.kill_at - time.monotonic())

    def _look_again(self, worker: _Worker, seconds: float) -> None:
        if worker.timer:
            worker.timer.cancel()
        worker.timer = self._loop.after(seconds, partial(self._look, worker))

    def _look(self, worker: _Worker) -> None:
        left, remnants = descendants.tagged(worker.tag), worker.remnants
        if remnants is None:  # The worker itself has outlasted its grace.
            self._kill(worker, left or [worker.pid])
        elif not left:
            assert worker.code is not None
            self._finish(worker, worker.code)
        else:
            may_stay = worker.signalled or remnants.are_worth_waiting_for(left)
            if time.monotonic() >= worker.kill_at or not may_stay:
                self._kill(worker, left)
            elif why := remnants.explain_wait(left):
                self._tell(worker, Remark(worker.spawn.crew, why))
            self._look_again(worker, remnants.next_look)

    def _kill(self, worker: _Worker, pids: Sequence[int]) -> None:
        if not worker.signalled:
            self._tell(
                worker, Remark(worker.spawn.crew, f"killed what the job left running: {describe(pids)}")
            )
        worker.signalled, worker.kill_at = True, 0
        descendants.kill(pids)
        system.unlink_mpi_memory("", pids)

    def _signal(self, worker: _Worker, number: int) -> None:
        if worker.pid and number:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, number)

    def _finish(self, worker: _Worker | None, code: int, error: str = "") -> None:
        if worker is None:
            return
        crew, spawn = worker.crew, worker.spawn
        if (spawn.crew, spawn.rank) in self._detached:  # Its next node has yet to read its last output.
            worker.last_code = code
            return
        if worker.meter:
            worker.meter.close()
        finalised = bool(crew.world and crew.world.disconnect(spawn.rank))
        if (
            crew.world
            and not crew.world.joined
            and code == 0
            and worker.process
            and worker.process.mpi_program
        ):
            self._tell(worker, Failed(spawn.crew, 0, why_unjoined(worker.process.mpi_program), None))
        if worker.timer:
            worker.timer.cancel()
        if crew.plan and worker.pid:
            system.unlink_mpi_memory(crew.plan.world, [worker.pid])
        worker.process, worker.meter, worker.given = None, None, {}
        if not worker.move:
            del self._held[worker.node, spawn.crew]
        del self._by_tag[worker.tag], crew.workers[spawn.rank]
        self.places.forget(worker.tag)
        self._forget_if_over(spawn.crew, crew)
        self._tell(worker, Exited(spawn.crew, code, finalised, error))

    def _forget_if_over(self, number: int, crew: _LocalCrew) -> None:
        expected = (node for node in crew.plan.nodes if node in self._nodes) if crew.plan else ()
        if crew.workers or not crew.heard_from.issuperset(expected):
            return
        del self._crews[number]
        self._reusable.pop(number, None)
        if crew.watch:
            crew.watch.cancel()
        if crew.world:
            crew.world.close()
        elif crew.plan and os.path.isdir(folder := openmpi.folder_of(crew.plan.world)):
            shutil.rmtree(folder, ignore_errors=True)

    def _tell_rank(self, crew: _LocalCrew, rank: int, event: Message) -> None:
        if crew.watch and isinstance(event, Joined):
            crew.watch.cancel()
        if crew.plan and isinstance(event, BarrierIn):
            event.number = crew.barriers[crew.plan.machines[rank]]
        self._tell(crew.workers[rank], event)

    def _tell(self, worker: _Worker, message: Message) -> None:
        if worker.move:
            worker.withheld.append(message)
        else:
            self._send(worker.node, message, ())
