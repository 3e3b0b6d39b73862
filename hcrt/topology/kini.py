"""Kini's routing: each node decides one hop, and knows only which of its own neighbours work.

The paper's single pass over the axes cannot finish once it has skipped one. The set of visited nodes
and the backtracking are added, and make it arrive whenever a path exists.
"""

from collections.abc import Callable
from typing import NamedTuple

from hcrt.errors import Unreachable
from hcrt.topology.network import Network


class Walk(NamedTuple):
    """What travels with a message."""

    cursors: list[int]  # For each node of the trail, the axis that it tries first.
    visited: list[int]
    trail: list[int]  # From the source to the node that holds the message, without dead ends.


def start_walk(source: int) -> Walk:
    return Walk([0], [source], [source])


def kini_step(network: Network, walk: Walk, target: int, is_healthy: Callable[[int], bool]) -> Walk:
    """Decide one hop at `walk.trail[-1]`, and return the walk whose trail ends at the next node.

    `is_healthy(neighbour)` tells whether that neighbour and the link to it work.

    Raises:
        Unreachable: The walk is back at the source, and has tried everything.
    """
    cursors, visited, trail = walk
    node = trail[-1]
    axes = network.axes(node)
    scan = [(cursors[-1] + offset) % len(axes) for offset in range(len(axes))]
    steps = [(axis, step) for axis in scan for step in axes[axis] if step not in visited and is_healthy(step)]
    if not steps:
        if len(trail) == 1:
            raise Unreachable(f"faults cut every path from {network.name(node)} to {network.name(target)}")
        return Walk(cursors[:-1], visited, trail[:-1])

    def gets_closer(here: int, there: int) -> bool:
        return network.distance(there, target) < network.distance(here, target)

    axis, step = next((choice for choice in steps if gets_closer(node, choice[1])), steps[0])
    stays = gets_closer(node, step) and any(gets_closer(step, on) for on in network.axes(step)[axis])
    cursor = axis if stays else (axis + 1) % len(axes)
    return Walk([*cursors, cursor], [*visited, step], [*trail, step])
