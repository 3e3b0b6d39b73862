"""The fabric beside raw MPI. Run `python benchmarks/fabric.py`; it starts mpiexec itself."""

import os
import random
import secrets
import statistics
import subprocess
import sys
import time

from suite.trial import BIN

from hcrt.fabric.environment import mpi_environment
from hcrt.topology.disjoint import disjoint_paths
from hcrt.topology.faults import Faults
from hcrt.topology.network import parse_network
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Loop
from hcrt.wire.mpi import mpi_library

SIZE = 64 << 20


class Ranks:
    """A fabric over all ranks. Rank 0 measures, and the others serve until it lets them go."""

    def __init__(self):
        from mpi4py import MPI

        from hcrt.fabric.fabric import Fabric
        from hcrt.fabric.links import Links

        self.comm = comm = MPI.COMM_WORLD
        self.network = network = parse_network("hypercube", comm.size)
        self.loop = Loop()
        self.links = Links(self.loop, comm, ["here"] * comm.size, comm.bcast(secrets.token_hex(8)))
        ranks = {node: rank for rank, node in enumerate(network.nodes)}
        node = network.nodes[comm.rank]
        self.fabric = Fabric(self.loop, self.links, network, node, ranks, lambda _: None, lambda _: None)
        self.blob = Blob.allocate(SIZE)
        self.blob.view[:] = os.urandom(1 << 20) * (SIZE >> 20)

    def raw(self, action, repeats):
        """Return the median time of an action that all ranks take part in, until the last has finished."""
        times = []
        for _ in range(repeats):
            self.comm.Barrier()
            started = time.perf_counter()
            action()
            times.append(max(self.comm.allgather(time.perf_counter() - started)))
        return statistics.median(times)

    def acknowledged(self, start, repeats):
        """Return the median time from `start(done)` until `done`."""
        outcomes = []
        for count in range(repeats):
            start(outcomes.append)
            self.loop.run(lambda count=count: len(outcomes) > count)
        return statistics.median(outcome.seconds for outcome in outcomes)

    def lead(self, measure):
        released = []
        self.links.listen(0, lambda *_: released.append(True))
        if self.comm.rank:
            self.loop.run(lambda: released)
            return
        measure()
        for rank in range(1, self.comm.size):
            self.links.send(rank, 0, b"")
        self.loop.run(lambda: self.links.flushed)


def show(what, seconds, remark=""):
    print(f"{what:<52}{seconds * 1e3:>9.3f} ms  {remark}".rstrip(), flush=True)


def one_hop():
    ranks = Ranks()
    comm, blob, byte = ranks.comm, ranks.blob, bytearray(1)

    def bounce():
        for _ in range(1000):
            for turn in range(2):
                comm.Send(byte, 1 - turn) if comm.rank == turn else comm.Recv(byte, turn)

    raw = ranks.raw(lambda: comm.Recv(blob.view, 0) if comm.rank else comm.Send(blob.view, 1), 21)
    raw_latency = ranks.raw(bounce, 5) / 2000

    def measure():
        ours = ranks.acknowledged(lambda done: ranks.fabric.send(1, b"", blob, done=done), 41)
        latency = ranks.acknowledged(lambda done: ranks.fabric.send(1, b"", b"x", done=done), 5000) / 2
        show("64 MiB over one hop, raw Send", raw)
        show("64 MiB over one hop, fabric", ours, f"{raw / ours:.0%} of raw speed")
        show("1 byte over one hop, raw Send (both ranks spin)", raw_latency)
        show("1 byte over one hop, fabric (both ranks sleep)", latency)

    ranks.lead(measure)


def eight_nodes():
    ranks = Ranks()
    data = None if ranks.comm.rank else bytes(ranks.blob.view)
    pickled = ranks.raw(lambda: ranks.comm.bcast(data), 5)

    def measure():
        fabric, nodes = ranks.fabric, ranks.network.nodes
        show("64 MiB to 8 nodes, pickled bcast", pickled)

        def share(tree):
            return ranks.acknowledged(
                lambda done: fabric.broadcast(nodes, b"", ranks.blob, tree=tree, done=done), 1
            )

        first = share(None)
        show("64 MiB to 8 nodes, into new memory", first, f"{pickled / first:.1f}x as fast")
        rounds = [{tree: share(tree) for tree in ("binomial", "yoon")} for _ in range(21)]
        for tree in rounds[0]:
            later = statistics.median(times[tree] for times in rounds)
            show(f"64 MiB to 8 nodes, {tree} tree", later, f"{pickled / later:.1f}x as fast")
        latency = ranks.acknowledged(lambda done: fabric.send(7, b"", b"x", done=done), 2000) / 6
        show("1 byte over three hops, fabric, for each hop", latency)

    ranks.lead(measure)


def path_sets():
    network, draw, times = parse_network("hypercube:20", None), random.Random(0), []
    for _ in range(200):
        source, target = draw.sample(range(network.size), 2)
        # Faults anywhere would hardly ever matter, so put them on the paths that would be chosen.
        inner = [node for path in disjoint_paths(network, source, target, Faults()) for node in path[1:-1]]
        faults = Faults(frozenset(draw.sample(inner, 19)))
        started = time.perf_counter()
        disjoint_paths(network, source, target, faults)
        times.append(time.perf_counter() - started)
    remark = f"slowest of {len(times)}: {max(times) * 1e3:.1f} ms"
    show("Disjoint paths in a 20-cube with 19 faults on them", statistics.median(times), remark)


LAUNCHES = {"2": one_hop, "8": eight_nodes}

if __name__ == "__main__":
    if sys.argv[1:]:
        LAUNCHES[sys.argv[1]]()
    else:
        for size in LAUNCHES:
            command = [BIN / "mpiexec", "-n", size, sys.executable, __file__, size]
            subprocess.run(
                command,
                env=mpi_environment(16, mpi_library().description) | dict(os.environ),
                check=True,
                timeout=300,
            )
        path_sets()
