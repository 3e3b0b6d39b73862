"""The global random generators of `random` and numpy: distinct for each job, and repeatable after a move."""

import os
import random
from typing import Any

import numpy as np
import numpy.random

Mark = tuple[int, int]  # A seed, and the number of draws since.

_MOST_DRAWS = 1000


class Marker:
    """Names the generators' state at the start of each job.

    Seeding them costs more than a short job does. So they are seeded only once a job has used them, which
    shows as a draw that differs from that of a private twin.
    """

    def __init__(self) -> None:
        self._seed = 0
        self._draws = _MOST_DRAWS

    def mark(self) -> Mark:
        if (
            self._draws < _MOST_DRAWS
            and random.random() == self._twin.random()
            and np.random.random_sample() == self._numpy_twin.random_sample()
        ):
            self._draws += 1
        else:
            self._seed, self._draws = fresh_mark()
            self._twin: random.Random = random.Random(self._seed)
            self._numpy_twin: np.random.RandomState = np.random.RandomState(_numpy_seed(self._seed))
        return self._seed, self._draws


def fresh_mark() -> Mark:
    mark = int.from_bytes(os.urandom(16)), 0
    rewind(mark)
    return mark


def rewind(mark: Mark) -> None:
    seed, draws = mark
    random.seed(seed)
    np.random.seed(_numpy_seed(seed))
    for _ in range(draws):
        random.random()
        np.random.random_sample()


def get_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def set_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


def _numpy_seed(seed: int) -> list[int]:
    # Both are Mersenne twisters that take a seed in the same way: the extra word keeps their streams apart.
    return [seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)] + [1]
