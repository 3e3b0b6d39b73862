"""Who is who in a launch. Every rank works out the same answer."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from hcrt.topology.network import Network

HOST = 0

# A machine, and a position among its nodes. Unlike its address, a node keeps this when the cube is resized.
Place = tuple[str, int]


class Member(Struct):
    """Where a rank runs."""

    machine: str
    pid: int  # Only the host knows it.
    cpus: list[int]
    gpus: tuple[str, ...]  # Its machine's, as is the next.
    memory: int  # The bytes that jobs may claim.
    position: int  # Among its machine's nodes, in an order that makes subcubes of cores that are close.


def places_of(machines: Iterable[tuple[int, str]]) -> dict[int, Place]:
    """Return the place of each node, given its machine. The nodes come in the network's order."""
    counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    return {node: (machine, next(counts[machine])) for node, machine in machines}


class Roster:
    def __init__(self, network: Network, members: Sequence[Member], rank: int) -> None:
        self.network = network
        self.members = members
        self.rank = rank
        # Nodes take positions machine by machine, so that each machine holds subcubes however ranks were
        # dealt. The fullest go first, which keeps the larger subcubes aligned.
        by_machine: dict[str, list[int]] = {}
        for other in range(1, len(members)):
            by_machine.setdefault(members[other].machine, []).append(other)
        for ranks in by_machine.values():
            ranks.sort(key=lambda other: members[other].position)
        order = [other for ranks in sorted(by_machine.values(), key=len, reverse=True) for other in ranks]
        self.ranks = dict(zip(network.nodes, order, strict=True))
        self.nodes = dict(zip(order, network.nodes, strict=True))
        self.places = places_of((node, members[other].machine) for node, other in self.ranks.items())
        # Ranks that wait for each other spin. On one CPU they take turns, which is twice as fast as spinning
        # on one while a peer waits for another. So where CPUs are short, each serves a run of nodes.
        by_cpus: dict[object, list[int]] = {}
        for other in order:
            by_cpus.setdefault((members[other].machine, *members[other].cpus), []).append(other)
        self.homes = {
            other: cpus[place * len(cpus) // len(ranks)]
            for ranks in by_cpus.values()
            for place, other in enumerate(ranks)
            if 1 < len(cpus := members[other].cpus) < len(ranks)
        }

    def member(self, node: int) -> Member:
        return self.members[self.ranks[node]]

    def cpus(self, nodes: Sequence[int]) -> list[int]:
        """Return the CPUs of those of these nodes that are on the first one's machine."""
        members = list(map(self.member, nodes))
        return sorted({cpu for each in members if each.machine == members[0].machine for cpu in each.cpus})

    def first_on_each_machine(self, nodes: Iterable[int]) -> list[int]:
        firsts: dict[str, int] = {}
        for node in nodes:
            firsts.setdefault(self.member(node).machine, node)
        return list(firsts.values())

    def nearby(self, rank: int) -> bool:
        """Whether a rank is on this one's machine."""
        return self.members[rank].machine == self.members[self.rank].machine
