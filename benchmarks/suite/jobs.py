"""The jobs that every contender runs."""

import os
import time

ARRAY_BYTES = 64 << 20
MOVES = 5


def echo(value):
    return value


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
