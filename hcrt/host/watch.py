"""Decides which nodes are alive."""

import time
from collections import Counter
from collections.abc import Callable

from hcrt.fabric.links import Links
from hcrt.wire.loop import Loop
from hcrt.wire.requests import BEATS
from hcrt.wire.roster import Roster

# On this machine the agent says when a node dies or is stopped. Elsewhere silence is all there is to go by,
# and it must outlast a busy machine and a network's hiccup. It is counted in the host's own checks, so the
# time that a whole run spends suspended does not count.
_SILENT_CHECKS = BEATS
# Much sooner, the fabric is told to go round the node. That costs one message a node, and spares the fabric
# from flooding a report by each of its neighbours.
_SUSPECT_CHECKS = 2
# A launch that is being killed loses its processes one by one. Jobs fail for want of a dead node only if the
# host outlives it by this long.
_DOUBT = 1.0


class Watch:
    def __init__(
        self,
        loop: Loop,
        period: float,
        roster: Roster,
        links: Links,
        forget: Callable[[int], object],
        on_down: Callable[[int, str, bool], object],
        on_up: Callable[[int], object],
        tell_fabric: Callable[[int, bool], object],
    ) -> None:
        """`forget` ends traffic with a rank. `on_down` gets a node, why, and whether it is for good.

        `tell_fabric` gets a node that is still thought to be up, and whether it is heard from.
        """
        self.silent: set[int] = set()  # The ranks that are down, but may come back.
        self.dead: set[int] = set()
        self._loop = loop
        self._roster = roster
        self._links = links
        self._forget, self._on_down, self._on_up = forget, on_down, on_up
        self._tell_fabric = tell_fabric
        self._remote = {rank for rank in roster.nodes if not roster.nearby(rank)}
        self._checked = time.monotonic()
        self._missed: Counter[int] = Counter()  # Checks in a row.
        self._period = period
        loop.every(period, self._check)

    def silent_machines(self) -> list[str]:
        """Return the machines of which no node has been heard for a while."""
        machines = {rank: self._roster.members[rank].machine for rank in self._remote}
        heard = (rank for rank in self._remote - self.silent if self._missed[rank] < _SILENT_CHECKS // 4)
        return sorted({*machines.values()} - {machines[rank] for rank in heard})

    def heard_again(self, rank: int) -> None:
        self.silent.remove(rank)
        self._on_up(self._roster.nodes[rank])

    def rank_down(self, rank: int, dead: bool) -> None:
        """Take the agent's word that a node has died or is stopped, and that its workers are killed."""
        node = self._roster.nodes[rank]
        if dead:
            self.silent.discard(rank)
            self.dead.add(rank)
            self._forget(rank)
            self._on_down(node, "its process died", False)
            self._loop.after(_DOUBT, lambda: self._on_down(node, "its process died", True))
        elif rank not in self.silent:
            self._give_up(rank, "its process is stopped")

    def _check(self) -> None:
        since, self._checked = self._checked, time.monotonic()
        for rank in self._remote - self.silent - self.dead:
            was_suspect = self._missed[rank] >= _SUSPECT_CHECKS
            self._missed[rank] = self._missed[rank] + 1 if self._links.heard(rank) < since else 0
            if was_suspect != (self._missed[rank] >= _SUSPECT_CHECKS):
                self._tell_fabric(self._roster.nodes[rank], was_suspect)
            if self._missed[rank] == _SILENT_CHECKS:
                self._give_up(rank, f"it has been silent for {_SILENT_CHECKS * self._period:.0f} s")

    def _give_up(self, rank: int, reason: str) -> None:
        del self._missed[rank]
        self.silent.add(rank)
        self._on_down(self._roster.nodes[rank], reason, False)
