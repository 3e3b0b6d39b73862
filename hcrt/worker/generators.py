"""Keeps the global random generators distinct for each job, and repeatable after a move."""

import os
import pickle
import random
import sys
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
        self._torch_seed = None

    def mark(self) -> Mark:
        """Make sure that no earlier job has determined the next numbers, and return the state's name."""
        if (torch := _torch()) and torch.initial_seed() != self._torch_seed:
            self._torch_seed = torch.seed()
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
    """Seed the generators of `random` and numpy anew, and return the state's name."""
    mark = int.from_bytes(os.urandom(16)), 0
    rewind(mark)
    return mark


def rewind(mark: Mark) -> None:
    """Put the generators of `random` and numpy in the state that a mark names."""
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


def fingerprint() -> object:
    """Return a value that changes when a global generator is seeded or drawn from, but not as it is made."""
    numpy_state: Any = np.random.get_state(legacy=False)
    return random.getstate(), pickle.dumps(numpy_state), _torch_fingerprint()


def reseed_torch() -> None:
    """Give PyTorch's global generator a seed of its own, as importing it does."""
    if torch := _torch():
        torch.seed()


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "initial_seed") else None


def _torch_fingerprint() -> object:
    if not (torch := _torch()):
        return None
    seed, state = torch.initial_seed(), torch.get_rng_state()
    # The seed that PyTorch gives itself has 53 bits.
    is_new = seed >= 1 << 32 and state.equal(torch.Generator().manual_seed(seed).get_state())
    return None if is_new else state.tolist()


def _numpy_seed(seed: int) -> list[int]:
    # Both are Mersenne twisters that take a seed in the same way: the extra word keeps their streams apart.
    return [seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)] + [1]
