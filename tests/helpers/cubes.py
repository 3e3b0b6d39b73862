"""For tests on real ranks."""

import os
import sys

import cloudpickle
import psutil

from tests.helpers.program import until

__all__ = ["by_value", "ranks_of", "record", "running", "until", "world"]


def by_value(name):
    """Send a test module's functions to jobs as a script's would be, since workers cannot import it."""
    cloudpickle.register_pickle_by_value(sys.modules[name])


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def record(cube, job):
    return cube.jobs()[job.id - 1]


def running(cube, job):
    """Wait until a job is running, and return its record."""
    return until(lambda: (found := record(cube, job))["state"] == "running" and found)


def ranks_of(cube):
    """Return every process of a cube's launch, from the first that the client started."""
    node = psutil.Process(next(node["pid"] for node in cube.nodes() if node["state"] != "down"))
    first = next(parent for parent in node.parents() if parent.ppid() == os.getpid())
    return [first, *first.children(recursive=True)]
