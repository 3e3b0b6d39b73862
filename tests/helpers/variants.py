"""Loops whose results depend on every step. As a script it runs one of them and prints the result."""

import os
import random
import sys
import time
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

import hcrt

comm = MPI.COMM_WORLD


@dataclass
class Field:
    values: np.ndarray


def loop(name, change, steps, values):
    """Take slow steps until a file of this name appears, and leave their numbers in the log and in a file."""
    with open(f"{name}-steps-{comm.rank}", "a") as notes:

        def step(field, i):
            assert isinstance(field, Field)
            print(i, end=" ", file=sys.stderr)
            print(i, file=notes)
            if not os.path.exists(name):  # Ever slower, so as not to end before the test has made its moves.
                time.sleep(min(0.001 * (1 + comm.rank % 2) * (steps / (steps - i)) ** 2, 1))
            return Field(change(field.values, i))

        return hcrt.iterate(step, lambda: Field(values), steps).values


def stir(values, i):
    return np.sin(3 * values + i + comm.rank)


def exchange(values, i):
    theirs = comm.sendrecv(values, (comm.rank + 1) % comm.size)
    return stir(values + theirs, i) + comm.allreduce(values[0]) / 7


def start():
    return np.linspace(comm.rank, 9, 50)


def drifting(steps):
    return loop("first", stir, steps, start())


def talking(steps):
    return loop("first", exchange, steps, start())


def two_loops(steps):
    middle = loop("first", stir, steps, start())
    total = comm.allreduce(middle)
    return loop("second", lambda values, i: exchange(values + total, i), steps, middle) + middle


def seeded(steps):
    np.random.seed(comm.rank)
    random.seed(comm.rank)
    weights = np.random.normal(size=51)[1:]  # An odd number leaves the generator holding one back.

    def change(values, i):
        return stir(values * weights + np.random.normal() + random.gauss(), i)

    return loop("first", change, steps, np.random.random(50)) + np.random.random()


def unseeded(steps):
    """No two runs draw alike, so return how far this one is from what its first seeds should give."""
    twin, weights = np.random.RandomState(), np.random.random(50)
    twin.set_state(np.random.get_state())
    factor = random.random()

    def run(draw):
        return lambda values, i: stir(values * weights + factor + draw(), i)

    found, expected = loop("first", run(np.random.random), steps, weights), weights
    for i in range(steps):
        expected = run(twin.random_sample)(expected, i)
    return found - expected


def sets(steps):
    """The state is in the order of a set that is built before the loop."""
    names = list({"a" * length for length in range(50)})
    lengths = np.array([len(name) for name in names], float)
    return loop("first", lambda values, i: stir(values + lengths, i), steps, lengths)[np.argsort(lengths)]


def result(variant, steps):
    return globals()[variant](steps).tobytes().hex()


if __name__ == "__main__":
    print(result(sys.argv[1], int(sys.argv[2])))
