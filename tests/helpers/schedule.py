"""A scheduler with a clock and a memory, for scripts of events."""

import json

from hcrt.schedule.commands import Move, Start
from hcrt.schedule.mover import LoopState
from hcrt.schedule.records import Call, Command, Launched, Options, Site
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import RunState
from hcrt.topology.network import parse_network
from tests.helpers.paths import DATA

VECTORS = json.loads((DATA / "vectors/chen_shin_1990.json").read_text())
COMMAND, CALL = Command(("true",)), Call("f")


def cube(dimension):
    return parse_network("hypercube", 1 << dimension)


class Bench:
    def __init__(
        self,
        size=8,
        allocator="auto",
        queue="backfill",
        topology="hypercube",
        machines=1,
        gpus=0,
        memory=0,
        run_state=None,
    ):
        self.network = network = parse_network(topology, size)
        names = tuple(map(str, range(gpus)))
        self.sites = {
            node: Site(node, f"m{at * machines // network.size}", gpus=names, memory=memory)
            for at, node in enumerate(network.nodes)
        }
        self.run_state = run_state or RunState()
        self.core = Scheduler(
            self.run_state, Launched(0.0, topology, allocator, queue, [*self.sites.values()])
        )
        self.now = 0.0
        self.grants = {}  # By job.
        self.moves = []

    def submit(self, ranks=1, task=COMMAND, **options):
        return self.core.submit(self.now, task, Options(ranks=ranks, **options))

    def plan(self):
        """Begin the first job of each new grant, and return these jobs."""
        begun = []
        for command in self.core.plan(self.now):
            if isinstance(command, Start):
                grant = command.grant
                self.grants.update(dict.fromkeys(grant.jobs, grant))
                self.core.began(self.now, grant.id, grant.jobs[0])
                begun.append(grant.jobs[0])
            elif isinstance(command, Move):
                self.moves.append(command)
        return begun

    def start(self, ranks=1, **options):
        job = self.submit(ranks, **options)
        assert self.plan() == [job]
        return job

    def start_on(self, subcube, movable=True, state_bytes=0, step_seconds=0.001, seconds_left=None):
        job = self.start(1 << subcube.count("*"), on=subcube)
        if movable:
            self.core.movable(self.now, job, LoopState(state_bytes, step_seconds), seconds_left)
        return job

    def finish(self, job, state="done", reason=""):
        """End a job and its grant, and return the jobs that start in its place."""
        self.core.finished(self.now, self.grants[job].id, job, state, reason)
        self.core.release(self.now, self.grants[job].id)
        return self.plan()

    def land(self, size=0, pause=0.05):
        while self.moves:
            move = self.moves.pop()
            self.core.moved(self.now, move.id, {each.job: ((), size, pause) for each in move.transfers})
        return self.plan()

    def where(self, job):
        return self.network.describe(self.run_state.jobs[job].nodes)

    def state(self, job):
        return self.run_state.jobs[job].state

    def reason(self, job):
        return self.run_state.reason(self.run_state.jobs[job])
