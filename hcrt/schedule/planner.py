"""Where running tasks should go to undo fragmentation. A task is one subcube of a job."""

from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import NamedTuple

from hcrt.schedule.allocators import Allocator
from hcrt.schedule.nodeset import NodeSet, members, subcube_set, union
from hcrt.topology.subcube import Subcube, gray, node_mapping, position

WINDOWS_TRIED = 16


class Task(NamedTuple):
    subcube: Subcube
    within: NodeSet = -1  # Where it may go.


class MovePlan(NamedTuple):
    granted: list[Subcube]  # What the request gets.
    targets: dict[int, Subcube]  # By index, for the tasks that move.

    @property
    def modules(self) -> int:
        return sum(target.size for target in self.targets.values())


def start_position(subcube: Subcube) -> int:
    """Return where a window starts. The one that wraps round starts near the end."""
    positions = sorted(map(position, subcube.nodes))
    half = len(positions) // 2
    wraps = (
        half and positions[half - 1] == half - 1 and gray(positions[half]).bit_length() > half.bit_length()
    )
    return positions[half] if wraps else positions[0]


def compaction(allocator: Allocator, free: NodeSet, tasks: Sequence[Task]) -> dict[int, Subcube]:
    """Algorithm A1: allocate the tasks again in the order of their windows, around all other nodes.

    Returns the targets of the tasks that move. A task for which no place is left stays, and the rest are
    planned again.
    """
    order = sorted(range(len(tasks)), key=lambda index: start_position(tasks[index].subcube))
    while True:
        room = free | union(tasks[index].subcube for index in order)
        targets = {}
        for index in order:
            subcube, within = tasks[index]
            if not (target := allocator.find(room & within, subcube.dimension)):
                order.remove(index)
                break
            room ^= subcube_set(target)
            if target != subcube:
                targets[index] = target
        else:
            return targets


def full_compaction(allocator: Allocator, free: NodeSet, tasks: Sequence[Task], size: int) -> MovePlan | None:
    """Make room for a request as the paper does, by compacting everything."""
    targets = compaction(allocator, free, tasks)
    free = (free | union(tasks[index].subcube for index in targets)) & ~union(targets.values())
    granted = allocator.whole(free, size)
    return MovePlan(granted, targets) if granted else None


def least_movement(allocator: Allocator, free: NodeSet, tasks: Sequence[Task], size: int) -> MovePlan | None:
    """Make room for a request by moving as few modules as can be found."""
    search = _Eviction(allocator, free, tasks)
    largest, *others = allocator.dimensions(size)
    best = None
    for window in search.windows(largest)[:WINDOWS_TRIED]:
        if best and window.modules >= best.modules:
            break
        plan = search.clear(window, others)
        if plan and (not best or plan.modules < best.modules):
            best = plan
    return best or full_compaction(allocator, free, tasks, size)


def likenesses(allocator: Allocator, free: NodeSet, pieces: Sequence[Subcube]) -> Iterator[list[Subcube]]:
    """Yield places for a job's pieces in which any two of its nodes that are neighbours still are."""
    neighbours = allocator.network.neighbours

    def vacant(piece: Subcube, room: NodeSet) -> Iterator[Subcube]:
        return (window for window in allocator.windows(piece.dimension) if not subcube_set(window) & ~room)

    for first in islice(vacant(pieces[0], free), WINDOWS_TRIED):
        targets, placed = [first], node_mapping(pieces[0], first)
        for piece in pieces[1:]:
            links = [
                (node, placed[near]) for node in piece.nodes for near in neighbours(node) if near in placed
            ]
            for window in vacant(piece, free & ~union(targets)):
                images = node_mapping(piece, window)
                if all(near in neighbours(images[node]) for node, near in links):
                    targets.append(window)
                    placed |= images
                    break
            else:
                break
        else:
            yield targets


class _Window(NamedTuple):
    modules: int  # Of all the tasks that it touches.
    subcube: Subcube
    tasks: set[int]


class _Eviction:
    """Reserve a window and evict its tasks. Largest first, each then takes the cheapest window."""

    def __init__(self, allocator: Allocator, free: NodeSet, tasks: Sequence[Task]) -> None:
        self._allocator = allocator
        self._free = free
        self._tasks = tasks
        self._sizes = [task.subcube.size for task in tasks]
        self._owners = {node: index for index, task in enumerate(tasks) for node in task.subcube.nodes}
        self._clearable = {*members(free), *self._owners}
        self._windows: dict[int, list[_Window]] = {}

    def windows(self, dimension: int) -> list[_Window]:
        """Return the windows that could be cleared, cheapest first."""
        if dimension not in self._windows:
            windows = []
            for subcube, nodes in self._allocator.windows(dimension).items():
                if self._clearable.issuperset(nodes):
                    touched = {self._owners[node] for node in nodes if node in self._owners}
                    windows.append(_Window(self._modules(touched), subcube, touched))
            self._windows[dimension] = sorted(windows, key=lambda window: window.modules)
        return self._windows[dimension]

    def clear(self, window: _Window, others: list[int]) -> MovePlan | None:
        """Plan for a request that gets this window, and subcubes of the other dimensions."""
        plan = MovePlan([], {})
        free, reserved, evicted = self._free, 0, set[int]()
        homeless = [(-dimension, -1) for dimension in others]  # -1 stands for the request.
        heapify(homeless)
        index = -1
        while True:
            if index < 0:
                plan.granted.append(window.subcube)
            elif window.subcube != self._tasks[index].subcube:
                plan.targets[index] = window.subcube
            for task in window.tasks - evicted:
                evicted.add(task)
                free |= subcube_set(self._tasks[task].subcube)
                heappush(homeless, (-self._tasks[task].subcube.dimension, task))
            reserved |= subcube_set(window.subcube)
            free &= ~reserved
            if not homeless:
                return plan
            dimension, index = heappop(homeless)
            allowed = ~reserved if index < 0 else self._tasks[index].within & ~reserved
            if not (cheapest := self._cheapest(-dimension, free, allowed, evicted)):
                return None
            window = cheapest

    def _cheapest(self, dimension: int, free: NodeSet, allowed: NodeSet, evicted: set[int]) -> _Window | None:
        if vacant := self._allocator.find(free & allowed, dimension):
            return _Window(0, vacant, set())
        windows = sorted(self.windows(dimension), key=lambda window: self._modules(window.tasks - evicted))
        return next((window for window in windows if not subcube_set(window.subcube) & ~allowed), None)

    def _modules(self, tasks: set[int]) -> int:
        return sum(map(self._sizes.__getitem__, tasks))
