"""The whole core under seeded random events, watched by a checker that keeps its own books."""

import math
import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from hcrt.errors import Refused
from hcrt.schedule.commands import Move, Start
from hcrt.schedule.mover import LoopState
from hcrt.schedule.records import Ended, Options, Record
from hcrt.schedule.state import RunState, job_ids
from hcrt.topology.subcube import Subcube
from tests.helpers.schedule import CALL, COMMAND, Bench

NETWORKS = [("hypercube", size) for size in (1, 6, 8, 16, 16, 27, 32)]
NETWORKS += [("torus-cube:3x2x4", None), ("tree-cube:3", None)]
ALLOCATORS = ["auto", "auto", "auto", "gray", "gray:3", "buddy", "buddy:2", "complete", "flat"]


class Storm:
    def __init__(self, seed):
        self.draws = draws = random.Random(seed)
        topology, size = draws.choice(NETWORKS)
        allocator, queue = draws.choice(ALLOCATORS), draws.choice(["backfill", "fcfs"])
        self.bench = Bench(size, allocator, queue, topology, draws.choice([1, 1, 2, 3]), gpus=2, memory=10)
        self.core, self.run_state, self.network = self.bench.core, self.bench.run_state, self.bench.network
        self.now = 0.0
        self.grants, self.moves, self.records = {}, {}, []
        self.held = {}  # By grant, as the commands have told it.

    def pick(self, things):
        return self.draws.choice(list(things)) if things else None

    def some_subcube(self):
        node = self.pick(self.network.nodes)
        free = self.draws.getrandbits(5) & self.network.cube_of(node).free
        return self.network.subcube_name(Subcube(node & ~free, free))

    def submit(self):
        draws, count = self.draws, len(self.run_state.jobs)
        first = draws.randint(max(count - 9, 1), max(count, 1))
        rare = {
            "after": ((first, min(first + 2, count)),),
            "on": self.some_subcube(),
            "split": False,
            "threads": 2,
            "gpus": draws.choice([1, 1, 0.5, 0.25]),
            "memory": draws.randint(1, 6),
            "priority": draws.randint(-1, 1),
            "retries": 1,
            "timeout": draws.choice([5.0, 50.0]),
        }
        chosen = {key: value for key, value in rare.items() if draws.random() < 0.12}
        options = Options(ranks=draws.choice([1, 1, 1, 2, 2, 3, 4, 4, 6, 8, 16]), **chosen)
        with suppress(Refused):
            self.core.check(options)
            task = draws.choice([CALL, COMMAND])
            for _ in range(draws.choice([1, 1, 1, 5])):
                self.core.submit(self.now, task, options)

    def work(self):
        """Take a grant one step further."""
        if not (grant := self.pick(self.grants.values())):
            return
        if not grant.jobs or self.draws.random() < 0.03:
            self.release(grant)
        elif self.run_state.jobs[job := grant.jobs[0]].state == "queued":
            self.core.began(self.now, grant.id, job)
            if self.draws.random() < 0.7:
                self.core.give_back(self.now, grant.id, grant.jobs[1:])
                self.core.movable(
                    self.now, job, self.pick([None, LoopState(0, 0.01), LoopState(10**7, 0.01)])
                )
        else:
            for _ in range(self.draws.randint(1, 2)):
                self.core.finished(self.now, grant.id, job, self.pick(["done"] * 6 + ["failed", "timeout"]))

    def release(self, grant):
        for move in list(self.moves.values()):
            if any(each.grant is grant for each in move.transfers):
                self.core.move_failed(self.now, self.moves.pop(move.id).id, "it ended")
        del self.grants[grant.id], self.held[grant.id]
        self.core.release(self.now, grant.id)

    def end_move(self):
        if not (move := self.pick(self.moves.values())):
            return
        del self.moves[move.id]
        if self.draws.random() < 0.2 or any(each.job not in each.grant.jobs for each in move.transfers):
            self.core.move_failed(self.now, move.id, "bad luck")
        else:
            self.core.moved(self.now, move.id, {each.job: ((), 10**7, 0.06) for each in move.transfers})
            self.held.update({each.grant.id: each.target for each in move.transfers})

    def steer(self):
        job, node, now = self.pick(self.run_state.running) or 1, self.pick(self.network.nodes), self.now
        match self.draws.randrange(12):
            case 0 | 1 | 2:
                with suppress(Refused):
                    self.obey([self.core.migrate(now, job, self.pick([None, self.some_subcube()]))])
            case 3:
                self.obey(self.core.compact(now))
            case 4 | 5:
                self.core.cancel(
                    now, self.pick([job, self.pick(self.run_state.jobs)]), self.draws.random() < 0.7
                )
            case 6:
                self.core.drain(now, node)
            case 7:
                for grant in self.core.node_down(now, node, "storm", self.draws.random() < 0.3):
                    self.release(grant)
            case 8:
                self.core.pinned(job)
            case 9:
                self.core.warm.update(grant.nodes for grant in self.grants.values())
            case _:
                for node in self.network.nodes:
                    self.core.undrain(now, node)
                    if self.draws.random() < 0.5:
                        self.core.node_up(now, node)

    def obey(self, commands):
        for command in commands:
            taken = {node for nodes in self.held.values() for node in nodes}
            taken |= {n for move in self.moves.values() for each in move.transfers for n in each.target}
            if isinstance(command, Start):
                grant = command.grant
                self.check_grant(grant)
                nodes = grant.nodes
                self.grants[grant.id], self.held[grant.id] = grant, nodes
            elif isinstance(command, Move):
                for each in command.transfers:
                    assert each.source == self.held[each.grant.id] != each.target
                    assert self.run_state.jobs[each.job].state == "moving"
                    self.check_machines(each.target, self.run_state.jobs[each.job].options)
                    taken -= set(each.source)
                nodes = [node for each in command.transfers for node in each.target]
                self.moves[command.id] = command
            else:
                assert self.run_state.jobs[command.job].state == "cancelled"
                continue
            assert len(set(nodes)) == len(nodes)
            assert taken.isdisjoint(nodes)
            assert all(self.run_state.node_states[node] == "up" for node in nodes)

    def check_machines(self, nodes, options):
        assert len(nodes) == options.ranks * options.threads
        machines = [self.bench.sites[node].machine for node in nodes]
        assert all(machine == machines[at - at % options.threads] for at, machine in enumerate(machines))

    def check_grant(self, grant):
        for job in map(self.run_state.jobs.get, grant.jobs):
            options = job.options
            assert job.state == "queued"
            assert not any(job.id in other.jobs for other in self.grants.values())
            assert all(self.run_state.jobs[each].state == "done" for each in job_ids(options.after))
            if grant.gpus or options.gpus:
                assert [len(names) for names in grant.gpus] == [math.ceil(options.gpus)] * options.ranks
            self.check_machines(grant.nodes, options)
            if options.on:
                assert all(node in self.network.parse_subcube(options.on) for node in grant.nodes)
            if not options.split and len(grant.nodes).bit_count() == 1:
                assert len(self.network.pieces(grant.nodes)) == 1
        gpus, memory = Counter(), Counter()
        for each in (grant, *self.grants.values()):
            for rank, node in enumerate(each.nodes[:: each.shape.threads]):
                machine = self.bench.sites[node].machine
                memory[machine] += each.shape.memory
                gpus.update({(machine, name): each.shape.gpus for name in each.gpus and each.gpus[rank]})
        assert max(gpus.values(), default=0) <= 1
        assert max(memory.values()) <= 10

    def round(self, events):
        self.now += self.draws.expovariate(3)
        for _ in range(self.draws.randint(1, 3)):
            self.pick(events)()
        self.obey(self.core.plan(self.now))
        assert self.core.next_plan_at is None or self.core.next_plan_at > self.now
        self.records += self.core.take_records()


@pytest.mark.parametrize("first_seed", range(0, 240, 40))
def test_no_node_is_granted_twice_and_every_job_ends_exactly_once(first_seed):
    for seed in range(first_seed, first_seed + 40):
        print("seed", seed)
        storm = Storm(seed)
        run_state = storm.run_state
        for _ in range(300):
            storm.round([storm.submit] * 2 + [storm.work] * 7 + [storm.end_move, storm.steer])
        assert all(run_state.reason(job) for job in run_state.jobs.values() if job.state == "queued")

        # Once the trouble stops, the scheduler must never sit idle while a job is left.
        for node in storm.network.nodes:
            storm.core.undrain(storm.now, node)
        while run_state.unfinished:
            storm.round([storm.work, storm.end_move])
            assert storm.grants or storm.moves or storm.core.next_plan_at or not run_state.unfinished

        endings = Counter(record.id for record in storm.records if isinstance(record, Ended))
        assert endings == dict.fromkeys(run_state.jobs, 1)
        replayed = RunState()
        lines = msgspec.json.Encoder().encode_lines(storm.records)
        for record in msgspec.json.Decoder(Record).decode_lines(lines):
            replayed.apply(record)
        assert [*map(replayed.job_record, replayed.jobs.values())] == [
            *map(run_state.job_record, run_state.jobs.values())
        ]
        assert replayed.counts == Counter(job.state for job in run_state.jobs.values())
