"""The nodes, memory and GPUs of a launch: which are in use, and where a job of some shape would go."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from math import inf

from hcrt.errors import Refused
from hcrt.schedule.allocators import Allocator, Complete, parse_allocator
from hcrt.schedule.commands import Grant, Placement, Shape
from hcrt.schedule.nodeset import NodeSet, node_set, subcube_set, union
from hcrt.schedule.records import Site
from hcrt.schedule.sizes import size_text
from hcrt.schedule.state import counted, gpus_text
from hcrt.schedule.supplies import Supplies
from hcrt.topology.network import Network
from hcrt.topology.subcube import Subcube

WARM_CREWS_SEARCHED = 256

# For each machine, how many of a job's ranks its memory and GPUs suffice for. Empty if the job needs neither.
Rooms = tuple[int, ...]


class Space:
    def __init__(self, network: Network, allocator: str, sites: Sequence[Site]) -> None:
        self.network = network
        self.allocator_name = allocator
        self.allocator = parse_allocator(allocator, network)
        self._exact = Complete(network)
        machines: dict[str, list[Site]] = {}
        for site in sites:
            machines.setdefault(site.machine, []).append(site)
        self.machines = [node_set(site.node for site in group) for group in machines.values()]
        self._machine_of = {site.node: at for at, group in enumerate(machines.values()) for site in group}
        self._supplies = [Supplies(group[0].memory, group[0].gpus) for group in machines.values()]
        self._unclaimed = [each.copy() for each in self._supplies]
        self.gpu_grants = 0  # How many hold GPUs.
        self.last_with_gpus: dict[Shape, Placement] = {}  # Where a grant of each shape has last ended.

        self.present: NodeSet = sum(self.machines)
        self.usable = self.present  # Neither down nor drained.
        self.unpromised = self.present  # Usable, and needed by no move and no job that waits for one.
        self.free = self.present
        self.busy: NodeSet = 0
        self.unlimited: NodeSet = 0  # Busy with a job that has no time limit.
        self._promises: dict[str, NodeSet] = {}
        self.grants: dict[int, Grant] = {}
        self.endings: list[tuple[float, int]] = []  # (ends, id) of every grant, sorted.
        self.warm: set[tuple[int, ...]] = set()

        # A small cube goes through the same few states again and again.
        self.place = lru_cache(2048)(self._place)
        self._warm_placement = lru_cache(4096)(self._placement_on)

    def set_usable(self, usable: NodeSet) -> None:
        self.usable = usable
        self._refresh()

    def promise(self, purpose: str, nodes: NodeSet) -> None:
        """Keep these nodes from new grants, in place of those kept for that purpose so far."""
        self._promises[purpose] = nodes
        self._refresh()

    def hold(self, grant: Grant) -> None:
        self.grants[grant.id] = grant
        insort(self.endings, (grant.ends, grant.id))
        self._occupy(grant)
        if (shape := grant.shape).needs_supplies:
            gpus = []
            for rank, at in enumerate(self._rank_machines(shape, grant.placement)):
                gpus.append(grant.gpus[rank] if grant.gpus else self._unclaimed[at].choose_gpus(shape))
                self._unclaimed[at].take(shape, gpus[-1])
            if shape.gpus:
                grant.gpus = tuple(gpus)
                self.gpu_grants += 1

    def release(self, grant: Grant) -> None:
        del self.grants[grant.id]
        del self.endings[bisect_left(self.endings, (grant.ends, grant.id))]
        self._vacate(grant)
        if grant.shape.needs_supplies:
            self._give_back(grant, self._unclaimed)
        if grant.shape.gpus:
            self.gpu_grants -= 1
            self.last_with_gpus[grant.shape] = grant.placement

    def shift(self, places: list[tuple[Grant, Placement]]) -> None:
        """Give grants new nodes, all at once. A rank that holds GPUs or memory stays on its machine."""
        for grant, _ in places:
            self._vacate(grant)
        for grant, placement in places:
            grant.placement = placement
            self._occupy(grant)

    def rooms(self, shape: Shape, released: Iterable[Grant] = ()) -> Rooms:
        """Count the ranks that the unclaimed memory and GPUs suffice for, or would without some grants."""
        return tuple(each.room(shape) for each in self._without(released)) if shape.needs_supplies else ()

    def spare_memory(self, shape: Shape, placement: Placement, released: Iterable[Grant]) -> int:
        """Return the least memory that a job would leave unclaimed on its machines, without some grants."""
        supplies, ranks = self._without(released), Counter(self._rank_machines(shape, placement))
        return min(supplies[at].memory - count * shape.memory for at, count in ranks.items())

    def machine_around(self, nodes: NodeSet) -> NodeSet:
        """Return the machine that holds all these nodes, or else every node."""
        machine = self.machines[self._machine_of[nodes.bit_length() - 1]]
        return self.present if nodes & ~machine else machine

    def is_on_one_machine(self, nodes: NodeSet) -> bool:
        return not nodes & ~self.machines[self._machine_of[nodes.bit_length() - 1]]

    def on_same_machines(self, nodes: Sequence[int], others: Sequence[int]) -> bool:
        return all(self._machine_of[a] == self._machine_of[b] for a, b in zip(nodes, others, strict=True))

    def place_alike(self, nodes: Sequence[int], free: NodeSet) -> Placement | None:
        """Find each of these nodes a free one on its own machine."""
        found: dict[int, Iterator[int]] = {}
        for at, count in Counter(map(self._machine_of.__getitem__, nodes)).items():
            if not (pieces := self._exact.split(free & self.machines[at], count)):
                return None
            found[at] = (node for piece in pieces for node in piece.nodes)
        return self._placement_on(tuple(next(found[self._machine_of[node]]) for node in nodes))

    def region(self, on: str) -> NodeSet:
        return subcube_set(self.network.parse_subcube(on))

    def may_split(self, shape: Shape) -> bool:
        return shape.split and self.allocator.splits(shape.size)

    def is_bound(self, shape: Shape) -> bool:
        """Does it matter to this shape which machines its nodes are on?"""
        return shape.needs_supplies or (shape.threads > 1 and len(self.machines) > 1)

    def takes_any_nodes(self, shape: Shape) -> bool:
        return self.may_split(shape) and not shape.on and not self.is_bound(shape)

    def best(self, shape: Shape, free: NodeSet, rooms: Rooms) -> Placement | None:
        """Place a job whole if possible, and else split if it may be."""
        whole = self.place(shape, free, rooms, False)
        return whole or (self.place(shape, free, rooms, True) if self.may_split(shape) else None)

    def fits(self, shape: Shape, free: NodeSet) -> bool:
        """Could a job be placed on these nodes, if no memory or GPU were claimed?"""
        if self.takes_any_nodes(shape):
            return free.bit_count() >= shape.size
        return self.best(shape, free, tuple(each.room(shape) for each in self._supplies)) is not None

    def warm_rivals(self, cold: Placement, free: NodeSet) -> Iterator[Placement]:
        """Yield the placements that have a warm crew, and are no more split than this one."""
        size, one_machine = len(cold.nodes), self.machine_around(cold.held) != self.present
        for nodes in islice(self.warm, WARM_CREWS_SEARCHED):
            if len(nodes) == size and free >> nodes[0] & 1:
                warm = self._warm_placement(nodes)
                if warm.held & ~free or len(warm.pieces) > len(cold.pieces):
                    continue
                if not one_machine or self.machine_around(warm.held) != self.present:
                    yield warm

    def placement(self, pieces: Sequence[Subcube], shape: Shape) -> Placement:
        """Give ranks their nodes piece by piece, largest first, as embeddings expect.

        An allocator cuts the same nodes into the same pieces each time, so a warm crew is found again.
        """
        nodes = [node for piece in pieces for node in piece.nodes]
        if shape.threads > 1:
            nodes.sort(key=self._machine_of.__getitem__)
        return Placement(tuple(nodes[: shape.size]), tuple(pieces), union(pieces))

    def obstacle(self, shape: Shape, nodes: NodeSet) -> str:
        """Say why a job would not fit on these nodes even if nothing else ran; "" if it would."""
        size, have = shape.size, nodes.bit_count()
        if size > have:
            each = (
                f" ({counted(shape.ranks, 'rank')} of {shape.threads} threads)" if shape.threads > 1 else ""
            )
            have_left = f"{have} left" if nodes != self.present else have
            return (
                f"it needs {counted(size, 'node')}{each}, but the cube has {have_left}; "
                "ask for fewer, or start a larger cube"
            )
        if shape.on:
            try:
                have = (nodes & self.region(shape.on)).bit_count()
            except Refused as refusal:
                return str(refusal)
            if size > have:
                return f"it needs {counted(size, 'node')}, but {shape.on} has {have}; name another subcube"
        if self.fits(shape, nodes):
            return ""
        if not self.fits(plain := shape.without_supplies, nodes):
            if self.is_bound(plain) and not self._quotas(plain, nodes, ()):
                return (
                    f"the machines have no room for {counted(shape.ranks, 'rank')} of {shape.threads} "
                    "threads, each on one machine; ask for fewer threads or ranks"
                )
            if not shape.split:
                return f"no subcube can hold its {size} nodes unsplit; leave out split = false"
            return (
                f"the {self.allocator_name} allocator has no subcube for {size} nodes; use the allocator auto"
            )
        if self.fits(shape._replace(gpus=0), nodes):
            need, counts = gpus_text(shape.gpus), [len(each.gpus) for each in self._supplies]
            total, most, cure = str(sum(counts)), str(max(counts)), "fewer, or launch where there are more"
        else:
            need, counts = f"{size_text(shape.memory)} of memory", [each.memory for each in self._supplies]
            total, most, cure = (
                size_text(sum(counts)),
                size_text(max(counts)),
                "less, or launch where more is free",
            )
        return (
            f"it needs {need} for each of {counted(shape.ranks, 'rank')}, but the machines have "
            f"{total} in all and at most {most} each; ask for {cure}"
        )

    def _occupy(self, grant: Grant) -> None:
        held = grant.placement.held
        self.busy |= held
        self.free &= ~held
        if grant.ends == inf:
            self.unlimited |= held

    def _vacate(self, grant: Grant) -> None:
        held = grant.placement.held
        self.busy ^= held
        self.unlimited &= self.busy
        self.free |= held & self.unpromised

    def _refresh(self) -> None:
        self.unpromised = self.usable
        for nodes in self._promises.values():
            self.unpromised &= ~nodes
        self.free = self.unpromised & ~self.busy

    def _placement_on(self, nodes: tuple[int, ...]) -> Placement:
        return Placement(nodes, tuple(self.network.pieces(nodes)), node_set(nodes))

    def _rank_machines(self, shape: Shape, placement: Placement) -> list[int]:
        return [self._machine_of[node] for node in placement.nodes[:: shape.threads]]

    def _give_back(self, grant: Grant, supplies: list[Supplies]) -> None:
        for rank, at in enumerate(self._rank_machines(grant.shape, grant.placement)):
            supplies[at].take(grant.shape, grant.gpus[rank] if grant.gpus else (), -1)

    def _without(self, released: Iterable[Grant]) -> list[Supplies]:
        holders = [grant for grant in released if grant.shape.needs_supplies]
        supplies = [each.copy() for each in self._unclaimed] if holders else self._unclaimed
        for grant in holders:
            self._give_back(grant, supplies)
        return supplies

    def _place(self, shape: Shape, free: NodeSet, rooms: Rooms, split: bool) -> Placement | None:
        """Place a job whole, or split; within one machine if possible."""
        allocator: Allocator = self.allocator
        if shape.on:
            free, allocator = free & self.region(shape.on), self._exact
        size = shape.size
        if free.bit_count() < size:
            return None
        take = allocator.split if split or (shape.split and not allocator.seeks_subcubes) else allocator.whole
        for at, machine in enumerate(self.machines):
            if (not rooms or rooms[at] >= shape.ranks) and (pieces := take(free & machine, size)):
                return self.placement(pieces, shape)
        if len(self.machines) == 1:
            return None
        pieces = self._spread(shape, free, rooms, split) if self.is_bound(shape) else take(free, size)
        return self.placement(pieces, shape) if pieces else None

    def _spread(self, shape: Shape, free: NodeSet, rooms: Rooms, split: bool) -> list[Subcube] | None:
        """Place whole ranks machine by machine."""
        nodes = [
            node
            for machine, ranks in self._quotas(shape, free, rooms)
            for piece in self._exact.split(free & machine, ranks * shape.threads) or ()
            for node in piece.nodes
        ]
        pieces = self.network.pieces(nodes)
        return pieces if split or len(pieces) <= shape.size.bit_count() else None

    def _quotas(self, shape: Shape, free: NodeSet, rooms: Rooms) -> list[tuple[NodeSet, int]]:
        """Share a job's ranks among the fewest machines; among none if there is no room."""
        fitting = [(free & machine).bit_count() // shape.threads for machine in self.machines]
        rooms = tuple(map(min, fitting, rooms or fitting))
        quotas, left = [], shape.ranks
        for at in sorted(range(len(rooms)), key=lambda at: -rooms[at]):
            quotas.append((self.machines[at], min(rooms[at], left)))
            left -= rooms[at]
            if left <= 0:
                return quotas
        return []
