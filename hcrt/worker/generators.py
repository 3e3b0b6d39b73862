"""Keeps the global random generators distinct for each job, and repeatable after a move."""

import copy
import os
import random
import sys
from typing import Any

import numpy as np
import numpy.random

Mark = tuple[int, int]  # A seed, and the number of draws since.

_MOST_DRAWS = 1000
_MOST_TWISTS = 100  # More draws than these hold are taken for a seeding.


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


class UseDetector:
    """Tells what has been done to the global generators since it was made."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = copy.deepcopy(np.random.mtrand.get_bit_generator())
        self._torch_seed = torch.initial_seed() if (torch := _torch()) else None

    def were_seeded(self) -> bool:
        """Return whether any is in a state that drawing from it has not led to."""
        twin, numpy_twin = random.Random(), copy.deepcopy(self._numpy)
        twin.setstate(self._python)
        words, numpy_words = random.getstate()[1][:-1], _words(np.random.mtrand.get_bit_generator())
        python_follows = numpy_follows = False
        for _ in range(_MOST_TWISTS):
            python_follows |= twin.getstate()[1][:-1] == words
            numpy_follows |= _words(numpy_twin) == numpy_words
            if python_follows and numpy_follows:
                return self._was_torch_seeded()
            twin.getrandbits(32 * len(words))
            numpy_twin.random_raw(len(words))
        return True

    def were_arrays_drawn(self) -> bool:
        """Return whether numpy's or PyTorch's has been drawn from."""
        if (
            copy.deepcopy(self._numpy).random_raw()
            != copy.deepcopy(np.random.mtrand.get_bit_generator()).random_raw()
        ):
            return True
        torch = _torch()
        return bool(torch) and not torch.get_rng_state().equal(
            torch.Generator().manual_seed(torch.initial_seed()).get_state()
        )

    def _was_torch_seeded(self) -> bool:
        if not (torch := _torch()):
            return False
        seed: int = torch.initial_seed()
        return (
            seed < 1 << 32 if self._torch_seed is None else seed != self._torch_seed
        )  # Its own has 53 bits.


def reseed_torch() -> None:
    """Give PyTorch's global generator a seed of its own, as importing it does."""
    if torch := _torch():
        torch.seed()


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "initial_seed") else None


def _words(generator: Any) -> bytes:
    """Return the part of a Mersenne twister's state that changes only once in 624 draws."""
    state = generator.state["state"]
    return bytes(state["key"]) if "key" in state else repr(state).encode()


def _numpy_seed(seed: int) -> list[int]:
    # Both are Mersenne twisters that take a seed in the same way: the extra word keeps their streams apart.
    return [seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)] + [1]
