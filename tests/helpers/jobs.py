"""What the jobs of these tests do, and ways to hold them still."""

import os
import time
from contextlib import contextmanager

from tests.helpers.cubes import by_value, running

by_value(__name__)


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def total(x=1):
    return world().allreduce(x)


def await_file(path, value=None):
    while not os.path.exists(path):
        time.sleep(0.005)
    return value


def fail(message="on purpose"):
    raise ValueError(message)


@contextmanager
def occupied(cube, gate, ranks=8):
    """Keep nodes busy, so that what is submitted meanwhile stays in the queue."""
    blocker = cube.options(ranks=ranks).submit(await_file, gate)
    try:
        running(cube, blocker)
        yield blocker
    finally:
        gate.touch()
        blocker.result()
