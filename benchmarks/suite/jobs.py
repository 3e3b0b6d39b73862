"""The jobs that every contender runs."""

import os
import time

ARRAY_BYTES = 64 << 20
MOVES = 5


def echo(value):
    return value


def impure_echo(value):
    """Name something that hcrt does not know to be harmless, so that it checks the process after each job."""
    return value if os.sep else None


def linger(seconds):
    time.sleep(seconds)
    return os.getpid()


def compute(seconds):
    """Use this much processor time, which a contender cannot shorten by running more ranks than cores."""
    end = seconds and time.thread_time() + seconds
    while seconds and time.thread_time() < end:
        pass


def total(value, seconds=0):
    from mpi4py import MPI

    compute(seconds)
    return MPI.COMM_WORLD.allreduce(value)


def solve(steps):
    """Return the number of ranks times the steps. A step has 4 ms of work and two sums, as a solver's might.

    It sleeps for its work and while it waits, so that a computer with few cores can stand for many.
    """
    import numpy as np
    from mpi4py import MPI

    import hcrt

    def step(state, _):
        for _ in range(2):
            time.sleep(0.002)
            half, summed = np.full(1, 0.5), np.zeros(1)
            request = MPI.COMM_WORLD.Iallreduce(half, summed)
            while not request.Test():
                time.sleep(0.0001)
            state += summed
        return state

    return hcrt.iterate(step, lambda: np.zeros(1 << 13), steps)[-1]


def array():
    import numpy as np

    return np.arange(ARRAY_BYTES // 8)


class Traveller:
    """A state of 64 MiB that times its own moves: from the end of one step to the end of the next."""

    def __init__(self, place):
        self.data, self.steps, self.pauses = array(), 0, []
        self.place, self.time = place, time.monotonic()

    def step(self, place):
        self.data[::512] += 1  # Every page, so that no part of a move can be put off until later.
        self.steps += 1
        if place != self.place:
            self.pauses.append(time.monotonic() - self.time)
        self.place, self.time = place, time.monotonic()

    def report(self):
        expected = array()
        expected[::512] += self.steps
        return bool((self.data == expected).all()), self.pauses
