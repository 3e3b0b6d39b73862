"""A rank of a test under mpiexec. Every rank runs the same test, and each checks its own part."""

import os
import secrets
from collections import defaultdict

from mpi4py import MPI
from xxhash import xxh3_64_intdigest

from hcrt.fabric.fabric import Fabric
from hcrt.fabric.links import Links
from hcrt.topology.faults import Faults
from hcrt.topology.network import parse_network
from hcrt.wire.loop import Loop

destinations = set()


class RecordingComm(MPI.Intracomm):
    """Its duplicates are of this class too, so it sees every send of the links."""

    def Isend(self, buf, dest, tag=0):
        destinations.add(dest)
        return super().Isend(buf, dest, tag)


class Rank:
    def __init__(self):
        self.comm = MPI.COMM_WORLD
        self.number, self.size = self.comm.rank, self.comm.size
        self.apart = os.environ.get("MPIR_CVAR_NOLOCAL") == "1"
        machines = [str(number * self.apart) for number in range(self.size)]
        self.pids = self.comm.allgather(os.getpid())
        self.loop = Loop()
        self.links = Links(
            self.loop, RecordingComm(self.comm), machines, self.comm.bcast(secrets.token_hex(8))
        )
        self.destinations = destinations

    def meet(self):
        """A barrier during which the loop runs."""
        request = self.comm.Ibarrier()
        self.poll(request.Test)

    def poll(self, condition):
        """Run the loop until something happens that does not wake it."""
        while not condition():
            over = []
            self.loop.after(0.003, lambda over=over: over.append(True))
            self.loop.run(lambda over=over: over)


class Node:
    def __init__(self, rank, spec):
        self.network = parse_network(spec, rank.size)
        self.ranks = {node: number for number, node in enumerate(self.network.nodes)}
        self.address = self.network.nodes[rank.number]
        self.rank = rank
        self.faults = Faults()
        self.on_delivery = lambda delivery: None
        self.received = defaultdict(list)
        self.outcomes = []
        self._open = 0
        self.fabric = Fabric(
            rank.loop, rank.links, self.network, self.address, self.ranks, self._deliver, self._see
        )

    def _deliver(self, delivery):
        body = delivery.body if isinstance(delivery.body, bytes) else delivery.body.view
        self.received[delivery.source].append((delivery.header, xxh3_64_intdigest(body)))
        self.on_delivery(delivery)

    def _see(self, faults):
        self.faults = faults

    def _done(self, outcome):
        self._open -= 1
        self.outcomes.append(outcome)

    def send(self, *arguments, **options):
        self._open += 1
        self.fabric.send(*arguments, **options, done=self._done)

    def broadcast(self, *arguments, **options):
        self._open += 1
        self.fabric.broadcast(*arguments, **options, done=self._done)

    def finish(self):
        """Wait until every node's messages have their outcomes."""
        self.rank.loop.run(lambda: not self._open)
        self.rank.meet()

    def reset(self):
        self.on_delivery = lambda delivery: None
        self.fabric.heal()
        self.rank.meet()
        self.rank.loop.run(lambda: not self.faults)
        self.received.clear()
        self.outcomes.clear()
        self.rank.meet()
