"""Which nodes are drained, frozen or gone, and what that means for a job of some shape."""

from functools import lru_cache
from typing import Literal

from hcrt.schedule.commands import Shape
from hcrt.schedule.nodeset import NodeSet, node_set
from hcrt.schedule.space import Space

FROZEN_SECONDS = 60.0  # How long jobs wait for a node that has stopped answering.


class Health:
    def __init__(self, space: Space, short_until: float = 0.0) -> None:
        self.short_until = short_until  # Until then, machines that are missing are waited for.
        self._space = space
        self._obstacle = lru_cache(1024)(space.obstacle)
        self._living = space.present  # Frozen and drained nodes too: they may come back.
        self.frozen: dict[int, float] = {}  # Until when each is waited for.
        self.drained: NodeSet = 0

    def state(self, node: int) -> Literal["up", "drained", "down"]:
        if node in self.frozen or not self._living >> node & 1:
            return "down"
        return "drained" if self.drained >> node & 1 else "up"

    def never(self, shape: Shape) -> str:
        """Say why a job can never run in this launch; "" if it can."""
        return "" if self.short_until else self._obstacle(shape, self._living)

    def obstacle(self, shape: Shape) -> str:
        """Say why a job could not run now even on an idle cube; "" if it could."""
        if not self._obstacle(shape, self._space.usable):
            return ""
        return self.never(shape) or "it needs nodes that are drained or not answering"

    def drain(self, node: int, drained: bool) -> None:
        self.drained = self.drained & ~(1 << node) | drained << node
        self._update()

    def down(self, now: float, node: int, for_good: bool) -> None:
        if for_good:
            self.frozen.pop(node, None)
            self._living &= ~(1 << node)
        elif self._living >> node & 1:
            self.frozen.setdefault(node, now + FROZEN_SECONDS)
        self._update()

    def up(self, node: int) -> None:
        self.frozen.pop(node, None)
        self._living |= 1 << node
        self._update()

    @property
    def deadlines(self) -> list[float]:
        return [*self.frozen.values(), *filter(None, [self.short_until])]

    def give_up(self, now: float) -> bool:
        """Stop waiting for nodes that have been frozen too long, and say whether there were any."""
        overdue = [node for node, deadline in self.frozen.items() if deadline <= now]
        for node in overdue:
            self.down(now, node, for_good=True)
        if 0 < self.short_until <= now:
            self.short_until = 0.0
            return True
        return bool(overdue)

    def _update(self) -> None:
        self._space.set_usable(self._living & ~self.drained & ~node_set(self.frozen))
