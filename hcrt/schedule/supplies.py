"""The memory and the GPUs of one machine that no job has claimed."""

from collections.abc import Sequence
from copy import copy

from hcrt.schedule.commands import Shape

WHOLE_GPU = 1_000_000  # GPUs are counted in parts, so that no error builds up and three thirds fit.


def gpu_parts(gpus: float) -> int:
    """Return the parts that a rank takes of each of its GPUs."""
    return int(min(gpus, 1) * WHOLE_GPU)


class Supplies:
    def __init__(self, memory: int, gpus: Sequence[str]) -> None:
        self.memory = memory
        self.gpus = dict.fromkeys(gpus, WHOLE_GPU)  # The free parts of each.

    def copy(self) -> "Supplies":
        twin = copy(self)
        twin.gpus = dict(self.gpus)
        return twin

    def room(self, shape: Shape) -> int:
        """Return how many of a job's ranks there is enough for."""
        ranks = shape.ranks
        if shape.memory:
            ranks = min(ranks, self.memory // shape.memory)
        if shape.gpus:
            places = sum(free // gpu_parts(shape.gpus) for free in self.gpus.values())
            ranks = min(ranks, places // max(int(shape.gpus), 1))
        return max(ranks, 0)

    def choose_gpus(self, shape: Shape) -> tuple[str, ...]:
        """Return GPUs for one rank. A fraction goes to the fullest that has room, to keep others whole."""
        fitting = [name for name, free in self.gpus.items() if free >= gpu_parts(shape.gpus)]
        return tuple(sorted(fitting, key=self.gpus.__getitem__)[: max(int(shape.gpus), bool(shape.gpus))])

    def take(self, shape: Shape, gpus: Sequence[str], ranks: int = 1) -> None:
        """Claim what one rank needs, or with `ranks=-1` give it back."""
        self.memory -= ranks * shape.memory
        for name in gpus:
            self.gpus[name] -= ranks * gpu_parts(shape.gpus)
