"""The host's state machine and the real scheduler, with pretended nodes and a clock that a seed drives."""

import heapq
import itertools
import random
import signal
from collections import Counter, defaultdict
from math import inf
from typing import NamedTuple

from hcrt.host.lifecycle import core
from hcrt.host.lifecycle.machine import LifeCycle
from hcrt.schedule.commands import Start, worker_nodes
from hcrt.schedule.records import Command
from hcrt.wire import control as wire
from tests.helpers.schedule import Bench

LOOK = 0.02


class Work(NamedTuple):
    """What a job does when it is run."""

    seconds: float
    ends: str = "returns"  # Or "raises", "dies", "is killed".
    loops: bool = False


class Worker:
    def __init__(self, team, rank, node):
        self.team, self.rank, self.node = team, rank, node
        self.alive, self.spool, self.jobs, self.hold, self.state = True, b"", None, None, None
        self.may_enter = False
        self.withheld = None  # While it is detached, what it has to say.

    def tell(self, kind, *fields, blobs=(), **named):
        if self.alive and self.withheld is not None:
            self.withheld.append((kind(self.team.id, *fields, **named), blobs))
        elif self.alive:
            self.team.world.to_host(self.node, kind(self.team.id, *fields, **named), blobs)

    def attach(self, node, move):
        world, self.node, withheld, self.withheld = self.team.world, node, self.withheld, None
        assert (node, self.team.id) not in world.workers
        if self.alive:
            world.workers[node, self.team.id] = self
        for message, blobs in [(wire.Reattached(self.team.id, move), ()), *withheld]:
            world.to_host(node, message, blobs)

    def report(self, **fields):
        team, spooled, self.spool = self.team, self.spool, b""
        unstarted, team.tickets = (team.tickets, 0) if self.rank == 0 else (0, team.tickets)
        running = team.job if team.since is not None and not team.is_command else 0
        elapsed = team.world.now - team.since if running else 0.0
        if fields.get("idle"):
            unstarted = 0
        self.tell(wire.Report, spooled, running=running, elapsed=elapsed, unstarted=unstarted, **fields)

    def exit(self, cause="", code=None):
        if self.spool:
            self.tell(wire.Report, self.spool)
        if cause:
            self.tell(wire.Failed, self.team.job, cause, code)
        self.tell(wire.Gone, True)
        self.vanish()

    def vanish(self):
        self.alive = False
        self.team.halt()
        if self.team.world.workers.get((self.node, self.team.id)) is self:
            del self.team.world.workers[self.node, self.team.id]

    def obey(self, message, blobs):
        team, world = self.team, self.team.world
        match message:
            case core.SendBatch():
                self.jobs = [job.id for job in message.jobs]
                if self.rank == 0:
                    team.tickets = len(self.jobs) - 1
                if len(team.workers) == team.size and all(worker.jobs for worker in team.workers):
                    team.later(world.delay(), team.next_job, list(self.jobs), True)
            case wire.Recall():
                self.report(recalled=True)
            case wire.Terminate():
                team.tickets = 0
                team.halt()
                if not world.befalls("unkillable"):
                    world.after(world.delay(), self.exit, "was killed by SIGTERM", 143)
            case wire.Restore():
                self.state = float(blobs[0])
                self.tell(wire.Checked)
            case wire.Enter():
                self.may_enter = True
                team.restore()
            case wire.HoldAt(point=wire.NEVER):
                self.hold = None
                team.go_on()
            case wire.HoldAt() if team.since is not None and not world.befalls("endless step"):
                self.hold = message
                team.pause()
                self.tell(wire.Position, message.pause, max(message.point, 1 + self.rank % 2), True)
            case wire.Detach():
                del world.workers[self.node, team.id]
                world.detached[team.id, self.rank], self.withheld, self.move = self, [], message.move
                error = "could not send its record" if world.befalls("cut link") else ""
                if not world.befalls("stalled fabric"):
                    answer = wire.Detached(team.id, message.move, 1, (self.node, message.node), error)
                    world.after(world.delay(), world.to_host, self.node, answer)
            case wire.Prepare():
                self.tell(wire.Prepared)
            case wire.Save() if world.befalls("unpicklable"):
                self.tell(wire.Saved, message.pause, "has a state that cannot be pickled")
            case wire.Save() if not world.befalls("endless pickling"):
                state = [repr(team.left).encode()]
                if message.node is not None:
                    world.after(
                        world.delay(), world.deliver, message.node, wire.Restore(message.successor), state
                    )
                world.after(world.delay(), lambda: self.tell(wire.Saved, message.pause, blobs=state))


class Team:
    """The workers of one crew, which take their jobs in step."""

    def __init__(self, world, start, size):
        self.world, self.id, self.size = world, start.crew, size
        self.is_command = isinstance(start.job.task, Command)
        self.job = start.job.id if self.is_command else 0
        self.resumes, self.workers, self.rest = start.resumes, [], []
        self.tickets, self.epoch, self.halted = 0, 0, False
        self.since = self.left = self.going_since = None

    def later(self, seconds, action, *args):
        epoch = self.epoch
        self.world.after(seconds, lambda: self.epoch == epoch and not self.halted and action(*args))

    def halt(self):
        self.pause()
        self.halted = True

    def next_job(self, jobs, first=False):
        world = self.world
        if world.befalls("hung crew"):
            return
        if not first and not (jobs and self.tickets):
            retire = world.random.random() < 0.1
            for worker in self.workers:
                worker.report(idle=True, retire=retire)
                worker.jobs = worker.state = worker.may_enter = None
            return
        self.tickets -= not first
        self.job, *self.rest = jobs
        if first and self.resumes:
            for worker in self.workers:
                worker.tell(wire.Waiting)
            self.left = None
            self.restore()
        else:
            world.entered[self.job] += 1
            self.since, self.left = world.now, world.work[self.job].seconds
            self.go_on()

    def restore(self):
        ready = self.job and self.left is None and len(self.workers) == self.size
        if ready and all(worker.may_enter for worker in self.workers):
            self.since, self.left = self.world.now, self.workers[0].state
            error = "has changed" if self.world.befalls("changed input") else ""
            for worker in self.workers:
                worker.hold = True
                if not self.world.befalls("endless prelude"):
                    worker.tell(wire.Restored, error)

    def pause(self):
        if self.going_since is not None:
            self.left = max(self.left - (self.world.now - self.going_since), 0.0)
            self.going_since = None
            self.epoch += 1
            self.world.going[self.job].remove(self)

    def go_on(self):
        if self.since is None or self.going_since is not None or self.halted:
            return
        if not any(worker.hold for worker in self.workers):
            self.going_since = self.world.now
            self.world.goes(self)
            self.later(self.left, self.finish)
            self.later(LOOK, self.look)

    def look(self):
        work = self.world.work[self.job]
        for worker in self.workers:
            if not self.is_command:
                worker.report()
            if work.loops:
                worker.tell(wire.Pace, self.job, True, self.job % 2 << 22, 0.001)
        self.later(0.5 if self.world.now - self.since < 5 else 20, self.look)

    def finish(self):
        world, ends, began = self.world, self.world.work[self.job].ends, self.since
        self.pause()
        self.since = self.left = None
        culprit = world.random.choice(self.workers)
        if ends == "is killed":
            culprit.exit("was killed by SIGKILL", 128 + signal.SIGKILL)
        elif ends == "dies" or (ends == "raises" and self.is_command):
            culprit.exit("exited with code 1", 1)
        elif ends == "raises":
            culprit.spool += wire.spool(wire.Outcome(self.job, began, world.now, b"", error="raised"))
            culprit.report()
        elif self.is_command:
            for worker in self.workers:
                world.after(world.delay(), worker.exit)
        else:
            for worker in self.workers:
                worker.spool += wire.spool(wire.Outcome(self.job, began, world.now, b"%d" % worker.rank))
            self.later(0.0001, self.next_job, self.rest)


class World:
    """`mishaps` gives the chance of each kind, every time that it could happen."""

    def __init__(self, seed, mishaps=(), size=8, machines=1):
        self.random, self.mishaps = random.Random(seed), dict(mishaps)
        self.bench = Bench(size, machines=machines)
        self.scheduler, self.run_state = self.bench.core, self.bench.run_state
        self.life = LifeCycle(core.Core(self.scheduler, lambda job: 0))
        self.now = self.stalled_until = 0.0
        self.work, self.workers, self.checkpoints, self.results = {}, {}, {}, {}
        self.detached = {}  # By crew and rank.
        self.entered, self.going = Counter(), defaultdict(set)
        self.records, self.phases, self.dead, self.moves_ended = [], set(), set(), Counter()
        self._agenda, self._order, self._arrival = [], itertools.count(), defaultdict(float)
        self._inbox, self._ticks = [], 0.0

    def delay(self):
        return self.random.choice((0.0001, 0.0001, 0.002, 0.03)) * self.random.random()

    def befalls(self, mishap):
        return mishap in self.mishaps and self.random.random() < self.mishaps[mishap]

    def after(self, seconds, action, *args):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, args))

    def in_host(self, action, *args):
        """Have the host do something, as soon as it is not stalled."""
        self._inbox.append((action, args))

    def submit(self, work, task, **options):
        self.bench.now = self.now
        self.work[job := self.bench.submit(task=task, **options)] = work
        return job

    def goes(self, team):
        self.going[team.job].add(team)
        # Until they are told to end, the workers of a crew that has lost a node run on.
        assert len(self.going[team.job]) == 1 or self.dead, f"job {team.job} runs in two places"

    def kill_node(self, node):
        self.dead.add(node)
        for worker in [worker for (place, _), worker in self.workers.items() if place == node]:
            worker.vanish()
        for key in [key for key, worker in self.detached.items() if worker.node == node]:
            self.detached.pop(key).vanish()
        self._in_order(("up", node), self.in_host, self.step, core.NodeLost(node, "it died", True))

    def to_host(self, node, message, blobs=()):
        self._in_order(("up", node), self.in_host, self.step, core.FromNode(node, message, blobs))

    def deliver(self, node, message, blobs=()):
        if node in self.dead:
            return
        if isinstance(message, wire.Attach):
            if worker := self.detached.pop((message.crew, message.rank), None):
                worker.attach(node, message.move)
        elif isinstance(message, wire.Forget):
            worker = self.detached.get((message.crew, message.rank))
            if message.kill and worker and worker.move == message.move:
                self.detached.pop((message.crew, message.rank)).vanish()
        elif worker := self.workers.get((node, message.crew)):
            worker.obey(message, blobs)

    def _in_order(self, channel, action, *args):
        self._arrival[channel] = max(self._arrival[channel] + 1e-7, self.now + self.delay())
        self.after(self._arrival[channel] - self.now, action, *args)

    def _spawn(self, team, rank, node):
        if node not in self.dead:
            worker = self.workers[node, team.id] = Worker(team, rank, node)
            team.workers.append(worker)
            if team.is_command and len(team.workers) == team.size:
                team.later(self.delay(), team.next_job, [team.job], True)

    def _batch(self, node, command):
        if worker := self.workers.get((node, command.crew)):
            worker.team.resumes = command.work.resumes
            if not any(other.jobs for other in worker.team.workers):
                worker.team.job = 0 if command.work.resumes else worker.team.job
            worker.obey(command, ())

    def step(self, event):
        for command in self.life.step(self.now, self.now, event):
            match command:
                case core.Send():
                    for node in command.nodes:
                        self._in_order(node, self.deliver, node, command.message, command.blobs)
                case core.SendBatch():
                    for node in command.nodes:
                        self._in_order(node, self._batch, node, command)
                case core.StartCrew():
                    nodes = worker_nodes(command.job.options, command.granted)
                    team = Team(self, command, len(nodes))
                    for rank, node in enumerate(nodes):
                        self._in_order(node, self._spawn, team, rank, node)
                case core.KeepResult():
                    self.results[command.job] = command.values
                case core.WriteCheckpoint(grant, job, step, states):
                    self.checkpoints[job] = states
                    self.after(
                        self.delay(), self.in_host, self.step, core.CheckpointWritten(grant, job, step)
                    )
                case core.MoveEnded():
                    self.moves_ended[command.move] += 1
        self.phases.update(run.phase for run in self.life.runs.values())

    def _host_round(self):
        """A host that wakes looks at the time before it reads what has come, which is the worse order."""
        if self.now >= min(self._ticks, self.life.core.wake_at):
            self._ticks = self.now + core.TICK_PERIOD
            self.step(core.Tick())
        inbox, self._inbox = self._inbox, []
        for action, args in inbox:
            action(*args)
        while not self.life.core.stopping and (planned := self.scheduler.plan(self.now)):
            for command in planned:
                if isinstance(command, Start):
                    job = self.run_state.jobs[command.grant.jobs[0]]
                    states = () if job.checkpoint is None else self.checkpoints[job.id]
                    command = core.Granted(command.grant, states)
                self.step(command)
        self.records += self.scheduler.take_records()

    def run(self, until, seconds=10_000):
        end = self.now + seconds
        while True:
            if self.now >= self.stalled_until:
                self._host_round()
                if until():
                    return
            plan_at = inf if self.life.core.stopping else self.scheduler.next_plan_at or inf
            host_at = max(min(self._ticks, self.life.core.wake_at, plan_at), self.stalled_until)
            self.now = max(self.now, min(self._agenda[0][0] if self._agenda else inf, host_at))
            assert self.now < end, {run.grant.id: run.phase for run in self.life.runs.values()}
            while self._agenda and self._agenda[0][0] <= self.now:
                _, _, action, args = heapq.heappop(self._agenda)
                action(*args)
