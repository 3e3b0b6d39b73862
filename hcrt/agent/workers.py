"""A machine's workers, from a node's request for one until all that it has started has ended."""

import contextlib
import logging
import os
import shutil
import signal
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

import msgspec

from hcrt.agent import openmpi
from hcrt.agent.remnants import Remnants, describe
from hcrt.agent.singletons import SingletonWatch, why_unjoined
from hcrt.agent.starter import Process, Shortage, Starter
from hcrt.agent.template import Template
from hcrt.agent.world import World
from hcrt.errors import Refused
from hcrt.wire import descendants, system
from hcrt.wire.agent import WORKER_FDS, Attached, Exited, Forked, Remark
from hcrt.wire.blob import Blob
from hcrt.wire.control import BarrierOut, Crowded, Failed, Joined, Plan, Spawn
from hcrt.wire.loop import Loop, Timer
from hcrt.wire.requests import Message

log = logging.getLogger(__name__)

# Seconds until SIGKILL: after a signal, after the channel is closed, and for a failed worker's children.
_SIGNAL_GRACE, _EXIT_GRACE, _FAILURE_GRACE = 0.3, 3.0, 0.5
_RETRY = 0.1
_NOT_STARTED = 127  # As shells have it.

_decode_plan = msgspec.msgpack.Decoder(Plan).decode


@dataclass(eq=False)
class _Worker:
    spawn: Spawn
    node: int
    crew: "_LocalCrew"
    tag: int
    given: dict[int, Blob] = field(default_factory=dict)  # Its own descriptors, until it has started.
    process: Process | None = None
    pid: int = 0
    code: int | None = None  # Once it has exited.
    remnants: Remnants | None = None
    signalled: bool = False
    kill_at: float = inf
    timer: Timer | None = None


@dataclass
class _LocalCrew:
    """The part of a crew that is on this machine. Only one of its nodes is sent the plan."""

    plan: Plan | None = None
    world: World | None = None
    watch: SingletonWatch | None = None
    workers: dict[int, _Worker] = field(default_factory=dict)  # By rank.
    heard_from: set[int] = field(default_factory=set)  # Nodes.


class Workers:
    def __init__(
        self,
        loop: Loop,
        starter: Starter,
        template: Template,
        nodes: Collection[int],
        own_children: Callable[[], Collection[int]],
        send: Callable[[int, Message, Sequence[Blob]], object],
    ) -> None:
        """`nodes` are this machine's live ones, and `own_children` gives the agent's that are no workers."""
        self.evicted: set[int] = set()  # Nodes that the host has given up, whose requests are stale.
        self._loop = loop
        self._starter = starter
        self._nodes = nodes
        self._own_children = own_children
        self._send = send
        self._tags = descendants.tags()
        self._crews: dict[int, _LocalCrew] = {}
        self._held: dict[tuple[int, int], _Worker] = {}  # By node and crew.
        self._by_tag: dict[int, _Worker] = {}
        self._by_pid: dict[int, _Worker] = {}
        template.on_forked = self._forked
        template.on_reaped = lambda reaped: self._exited(self._by_tag.get(reaped.tag), reaped.code)
        template.on_broken = lambda tag, why: self._finish(self._by_tag.get(tag), _NOT_STARTED, why)

    def __len__(self) -> int:
        return len(self._held)

    def spawn(self, node: int, spawn: Spawn) -> None:
        crew = self._crews.setdefault(spawn.crew, _LocalCrew())
        worker = crew.workers[spawn.rank] = _Worker(spawn, node, crew, next(self._tags))
        self._held[node, spawn.crew] = self._by_tag[worker.tag] = worker
        crew.heard_from.add(node)
        if node in self.evicted:
            self._finish(worker, -signal.SIGKILL)
        elif crew.plan:
            self._start(worker)
        elif spawn.plan:
            self._prepare(crew, spawn.crew, _decode_plan(spawn.plan))
            for waiting in list(crew.workers.values()):
                self._start(waiting)

    def release(self, node: int, barrier: BarrierOut) -> None:
        """End a barrier for the ranks on this machine. The node of the first of them speaks for all."""
        worker = self._held.get((node, barrier.crew))
        if worker and (plan := worker.crew.plan) and worker.crew.world:
            machine = plan.machines[worker.spawn.rank]
            if plan.machines.index(machine) == worker.spawn.rank:
                ranks = [rank for rank in worker.crew.workers if plan.machines[rank] == machine]
                worker.crew.world.release(ranks, barrier.values)

    def signal(self, node: int, crew: int, number: int) -> None:
        if worker := self._held.get((node, crew)):
            self._signal(worker, number)

    def terminate(self, node: int, crew: int, number: int) -> None:
        """End a worker: by a signal, unless it is 0, and by SIGKILL if that is not enough."""
        if worker := self._held.get((node, crew)):
            if not worker.pid:
                self._finish(worker, -signal.SIGKILL)
                return
            self._signal(worker, number)
            worker.signalled |= bool(number)
            grace = 0 if number == signal.SIGKILL else _SIGNAL_GRACE if number else _EXIT_GRACE
            self._kill_after(worker, grace)

    def evict(self, node: int) -> None:
        """Kill the workers of a node that is down, and start none for it."""
        self.evicted.add(node)
        for holder, crew in list(self._held):
            if holder == node:
                self.terminate(node, crew, signal.SIGKILL)

    def reaped(self, pid: int, code: int) -> None:
        self._exited(self._by_pid.get(pid), code)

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

    def _start(self, worker: _Worker) -> None:
        plan, world, spawn = worker.crew.plan, worker.crew.world, worker.spawn
        assert plan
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
        plan = worker.crew.plan
        assert plan and worker.process
        worker.pid, worker.given, self._by_pid[pid] = pid, {}, worker
        log.debug("crew %d has started rank %d as pid %d", worker.spawn.crew, worker.spawn.rank, pid)
        self._send(
            worker.node,
            Attached(worker.spawn.crew, plan.job, plan.world, pid, worker.tag),
            worker.process.ends,
        )

    def _exited(self, worker: _Worker | None, code: int) -> None:
        if worker is None or worker.code is not None:
            return
        worker.code = code
        self._by_pid.pop(worker.pid, None)
        # Whatever it has left has become the agent's child, or descends from one that has.
        orphans = set(descendants.children()).difference(self._by_pid, self._own_children())
        if not descendants.tagged(worker.tag, orphans):
            self._finish(worker, code)
            return
        assert worker.process and worker.crew.plan
        worker.remnants = Remnants([end.fd for end in worker.process.ends[:2] if worker.crew.plan.argv])
        if not worker.signalled:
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
            if time.monotonic() >= worker.kill_at or not remnants.are_worth_waiting_for(left):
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
        worker.process, worker.given = None, {}
        del self._held[worker.node, spawn.crew], self._by_tag[worker.tag], crew.workers[spawn.rank]
        expected = (node for node in crew.plan.nodes if node in self._nodes) if crew.plan else ()
        if not crew.workers and crew.heard_from.issuperset(expected):
            self._forget(self._crews.pop(spawn.crew))
        self._tell(worker, Exited(spawn.crew, code, finalised, error))

    def _forget(self, crew: _LocalCrew) -> None:
        if crew.watch:
            crew.watch.cancel()
        if crew.world:
            crew.world.close()
        elif crew.plan and os.path.isdir(folder := openmpi.folder_of(crew.plan.world)):
            shutil.rmtree(folder, ignore_errors=True)

    def _tell_rank(self, crew: _LocalCrew, rank: int, event: Message) -> None:
        if crew.watch and isinstance(event, Joined):
            crew.watch.cancel()
        self._tell(crew.workers[rank], event)

    def _tell(self, worker: _Worker, message: Message) -> None:
        self._send(worker.node, message, ())
