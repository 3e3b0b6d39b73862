"""Replay a job log through the scheduler, on a clock of its own.

A job runs for exactly its logged time, wherever it is placed. A move to another machine stops it for
`move_cost` seconds, and one within a machine does not stop it.
"""

import random
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec import Struct

from hcrt.errors import Refused
from hcrt.schedule.commands import Grant, Move, Start
from hcrt.schedule.mover import BASE_PAUSE, FIRST_RATE, HANDOVER_SECONDS, LoopState, Planner
from hcrt.schedule.planner import least_movement
from hcrt.schedule.records import Command, Launched, Options, Record, Site
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import RunState
from hcrt.topology.network import Network
from hcrt.topology.subcube import span

_TASK = Command(("simulated",))


class LoggedJob(NamedTuple):
    name: str
    submitted: float
    seconds: float
    size: int
    limit: float | None = None


class Scenario(Struct, frozen=True):
    allocator: str = "auto"
    queue: str = "backfill"
    movable: float = 0.0  # The share of the jobs that use `iterate`, and so can change machines.
    arrival_scale: float = 1.0  # Multiplies the time between submissions.
    move_cost: float = 1.0
    planner: Planner = least_movement
    machine_size: int | None = None  # None: one machine has all the nodes.
    moves: bool = True


class Simulated(Struct):
    jobs: int = 0
    left_out: int = 0  # They could never run on this network, with this allocator.
    utilisation: float = 0.0  # Useful node-seconds, as a share of all from the first submission to the end.
    mean_wait: float = 0.0
    makespan: float = 0.0
    # Of the jobs of 2, 4, 8... nodes, the share that started on one subcube. 1 if there were none.
    whole_share: float = 1.0
    migrations: int = 0
    modules_moved: int = 0


def simulate(
    log: Sequence[LoggedJob],
    network: Network,
    scenario: Scenario,
    journal: Callable[[list[Record]], object] = lambda records: None,
) -> Simulated:
    return _Simulation(network, scenario).run(log, journal)


class _Simulation:
    def __init__(self, network: Network, scenario: Scenario) -> None:
        size = scenario.machine_size or network.size
        sites = [Site(node, f"simulated-{at // size}") for at, node in enumerate(network.nodes)]
        launched = Launched(0.0, network.spec, scenario.allocator, scenario.queue, sites)
        self._scheduler = Scheduler(RunState(), launched)
        self._scheduler.mover.planner = scenario.planner
        self._network = network
        self._scenario = scenario
        # The state that the scheduler expects to take just as long to move.
        self._state = LoopState(int(max(scenario.move_cost - BASE_PAUSE, 0) * FIRST_RATE), 0.0)
        self._outcome = Simulated()
        self._logged: dict[int, LoggedJob] = {}
        self._movable: set[int] = set()
        self._running: dict[int, tuple[Grant, float]] = {}  # With when each job ends.
        self._endings: list[tuple[float, int]] = []  # A heap. A move leaves a stale entry in it.
        self._landings: list[tuple[float, int, Move]] = []
        self._wholes: list[bool] = []

    def run(self, log: Sequence[LoggedJob], journal: Callable[[list[Record]], object]) -> Simulated:
        scheduler, arrivals, now = self._scheduler, self._arrivals(log), 0.0
        draws = random.Random(0)
        while True:
            while arrivals and arrivals[-1][0] <= now:
                _, logged, options = arrivals.pop()
                job = scheduler.submit(now, _TASK, options)
                self._logged[job] = logged
                if draws.random() < self._scenario.movable:
                    self._movable.add(job)
            while self._landings and self._landings[0][0] <= now:
                self._land(now, heappop(self._landings)[2])
            while self._endings and self._endings[0][0] <= now:
                self._end(*heappop(self._endings))
            while commands := scheduler.plan(now):
                for command in commands:
                    if isinstance(command, Start):
                        self._begin(now, command.grant)
                    elif isinstance(command, Move):
                        self._move(now, command)
            journal(scheduler.take_records())
            upcoming = [events[0][0] for events in (arrivals[-1:], self._landings, self._endings) if events]
            if not upcoming:
                break
            now = min(*upcoming, scheduler.next_plan_at or inf)
        scheduler.stop(now, "the log has ended")
        journal(scheduler.take_records())
        return self._sum_up(now)

    def _arrivals(self, log: Sequence[LoggedJob]) -> list[tuple[float, LoggedJob, Options]]:
        """List the jobs that can run with their submission times, the last first."""
        jobs, refusal = [], "it has none"
        for logged in sorted(log, key=lambda logged: logged.submitted):
            # A logged job was not killed at its limit, so the limit must cover the time that it really ran.
            limit = logged.limit and max(logged.limit, logged.seconds)
            options = Options(ranks=logged.size, name=logged.name, timeout=limit)
            try:
                self._scheduler.check(options)
                jobs.append((logged, options))
            except Refused as error:
                refusal = f"for job {logged.name}, {error}"
        if not jobs:
            raise Refused(f"no job of the log can run: {refusal}")
        self._outcome.left_out = len(log) - len(jobs)
        first, scale = jobs[0][0].submitted, self._scenario.arrival_scale
        return [((logged.submitted - first) * scale, logged, options) for logged, options in reversed(jobs)]

    def _begin(self, now: float, grant: Grant) -> None:
        (job,), size = grant.jobs, len(grant.nodes)
        seconds = self._logged[job].seconds
        self._scheduler.began(now, grant.id, job)
        self._end_at(now, now + seconds, job, grant)
        if size > 1 and size.bit_count() == 1:
            around = span(grant.nodes)
            self._wholes.append(
                around.size == size and not around.free & ~self._network.cube_of(around.base).free
            )

    def _end_at(self, now: float, ends: float, job: int, grant: Grant) -> None:
        self._running[job] = grant, ends
        heappush(self._endings, (ends, job))
        if self._scenario.moves:
            # Only a loop tells the scheduler how long it has left.
            loop = (self._state, ends - now) if job in self._movable else (None, None)
            self._scheduler.movable(now, job, *loop)

    def _end(self, now: float, job: int) -> None:
        if job in self._running and self._running[job][1] == now:
            grant, _ = self._running.pop(job)
            self._scheduler.finished(now, grant.id, job, "done", exit_code=0)
            self._scheduler.release(now, grant.id)

    def _move(self, now: float, move: Move) -> None:
        cost = self._scenario.move_cost
        heappush(self._landings, (now + (cost if move.by_state else HANDOVER_SECONDS), move.id, move))
        for transfer in move.transfers:
            if move.by_state:
                self._end_at(now, self._running[transfer.job][1] + cost, transfer.job, transfer.grant)
            self._outcome.migrations += 1
            self._outcome.modules_moved += sum(map(int.__ne__, transfer.source, transfer.target))

    def _land(self, now: float, move: Move) -> None:
        report = ((), self._state.size, self._scenario.move_cost) if move.by_state else ((), 0, 0.0)
        self._scheduler.moved(now, move.id, {transfer.job: report for transfer in move.transfers})

    def _sum_up(self, makespan: float) -> Simulated:
        outcome, jobs = self._outcome, self._scheduler.run_state.jobs.values()
        outcome.jobs, outcome.makespan = len(jobs), makespan
        useful = sum(logged.size * logged.seconds for logged in self._logged.values())
        outcome.utilisation = useful / (self._network.size * makespan)
        outcome.mean_wait = sum(job.started - job.submitted for job in jobs if job.started) / len(jobs)
        if self._wholes:
            outcome.whole_share = sum(self._wholes) / len(self._wholes)
        return outcome
