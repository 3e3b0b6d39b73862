"""Stations in one process, on links that delay, lose and damage frames as a seed decides."""

import heapq
import itertools
import random
from collections import defaultdict

from hcrt.fabric.endpoint import Endpoint
from hcrt.fabric.frames import damage
from hcrt.fabric.outside import TICK_SECONDS
from hcrt.topology.faults import link
from hcrt.topology.network import parse_network


class Memory:
    """Stands in for a blob, without a file descriptor."""

    def __init__(self, size):
        self.view = memoryview(bytearray(size))


class Surroundings:
    def __init__(self, simulation, node):
        self.simulation = simulation
        self.node = node

    def transmit(self, neighbour, frame, body, urgent):
        self.simulation.carry(self.node, neighbour, frame, body)

    def allocate(self, size, then):
        simulation = self.simulation
        blob = Memory(size) if size <= simulation.room else None
        simulation.at(simulation.time + simulation.delay(), self.node, then, blob)

    def deliver(self, delivery):
        body = delivery.body if isinstance(delivery.body, bytes) else bytes(delivery.body.view)
        self.simulation.received[delivery.source, self.node].append((delivery.header, body))

    def faults_changed(self):
        pass

    def now(self):
        return self.simulation.time


class Simulation:
    def __init__(self, spec, size=None, *, seed=0, loss=0.0, latency=0.002):
        self.network = parse_network(spec, size)
        self.random = random.Random(seed)
        self.loss = loss
        self.latency = latency
        self.room = 1 << 30
        self.time = 0.0
        self.broken = {}  # By node or link: whether it damages frames rather than drops them.
        self.asleep_until = defaultdict(float)
        self.sent = defaultdict(list)
        self.received = defaultdict(list)
        self.outcomes = defaultdict(list)
        self.open = 0
        self.body_bytes = 0
        self.endpoints = {n: Endpoint(self.network, n, Surroundings(self, n)) for n in self.network.nodes}
        self._events = []
        self._order = itertools.count()
        self._clear_at = defaultdict(float)
        for node in self.endpoints:
            self.at(self.random.uniform(0, TICK_SECONDS), node, self._tick, node)

    def delay(self):
        return self.random.expovariate(1 / self.latency)

    def at(self, time, node, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), node, action, arguments))

    def _tick(self, node):
        self.at(self.time + TICK_SECONDS, node, self._tick, node)
        self.endpoints[node].tick()

    def carry(self, node, neighbour, frame, body):
        assert self.network.distance(node, neighbour) == 1
        self.body_bytes += len(body or b"")
        faults = [self.broken[at] for at in (node, neighbour, link(node, neighbour)) if at in self.broken]
        if self.random.random() < self.loss:
            faults.append(self.random.random() < 0.5)
        if not all(faults):
            return
        if faults:
            frame, body = damage(frame, body)
        arrival = self._clear_at[node, neighbour] = max(
            self._clear_at[node, neighbour], self.time + self.delay()
        )
        self.at(arrival, neighbour, self._arrive, node, neighbour, frame, body)

    def _arrive(self, node, neighbour, frame, body):
        endpoint = self.endpoints[neighbour]
        endpoint.receive(node, frame)
        if body:
            place = endpoint.place(node, len(body))
            place[:] = body
            endpoint.receive_body(node, place)

    def run(self, until=None, seconds=300):
        """Run until a condition holds, by default that every message has its outcome."""
        deadline = self.time + seconds
        while not (until() if until else not self.open):
            self.time, order, node, action, arguments = heapq.heappop(self._events)
            assert self.time < deadline, "the run is stuck"
            if self.time < self.asleep_until[node]:
                # The tiny delay keeps the order of the events that are put off.
                later = self.asleep_until[node] + 1e-9 * self.time
                heapq.heappush(self._events, (later, order, node, action, arguments))
            else:
                action(*arguments)

    def wait(self, seconds):
        end = self.time + seconds
        self.run(lambda: self.time >= end, seconds + 300)

    def _message(self, source, targets, size):
        message = (b"%d" % next(self._order), (self.random.randbytes(251) * (size // 251 + 1))[:size])
        for target in targets:
            self.sent[source, target].append(message)
            self.open += 1

        def done(target, outcome):
            self.open -= 1
            self.outcomes[source, target].append(outcome)

        return *message, done

    def send(self, source, target, size=100, way="single", all_copies=False):
        header, body, done = self._message(source, [target], size)
        self.endpoints[source].sender.send(target, header, body, way, done, all_copies)

    def broadcast(self, root, members, size=100, kind="binomial"):
        targets = [member for member in members if member != root]
        header, body, done = self._message(root, targets, size)
        self.endpoints[root].sender.broadcast(targets, header, body, kind, done)

    def failures(self):
        return {pair for pair, results in self.outcomes.items() for r in results if isinstance(r, Exception)}

    def all_arrived(self):
        return not self.failures() and self.received == self.sent
