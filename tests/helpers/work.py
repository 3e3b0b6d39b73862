"""Jobs whose answers show whether any step was lost, repeated or mixed up."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np

import hcrt

_MODULUS = 1_000_003


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def total(x):
    return world().allreduce(x + world().rank)


def ring(x):
    """Return what the rank before this one was given, by way of the fabric."""
    me = hcrt.here()
    hcrt.net.send(x + me.rank, (me.rank + 1) % me.size)
    return hcrt.net.recv()


def kill_node_if(wanted, pids):
    if wanted:
        os.kill(pids[hcrt.here().node], signal.SIGKILL)
        signal.pause()


def spring(trap):
    """If the test has set this trap, tell it so, and wait here until it has struck."""
    # hcrt would take back what Python renames, and so set the trap again.
    if ctypes.CDLL(None).rename(trap.encode(), b"sprung") == 0:
        while os.path.exists("sprung"):
            time.sleep(0.005)


class State:
    def __init__(self, cells):
        self.values = np.arange(cells) + hcrt.here().rank
        self.steps = 0
        self.over = False

    def __getstate__(self):
        spring(f"trap-saving-{hcrt.here().job}")
        return self.__dict__

    def __setstate__(self, fields):
        spring(f"trap-restoring-{hcrt.here().job}")
        self.__dict__ = fields


def mix(steps=None, cells=1000, gate="go", nap=0.02):
    """Step so many times, or until the gate appears. Return the steps, a checksum and the first step."""
    first = []  # The steps at which each process began. It is carried over, as any variable is.
    add = world().allreduce if hcrt.here().size > 1 else int

    def step(state, i):
        # The sum comes first, so that every rank is in its loop once a test sees the file `entered`.
        state.values = (3 * state.values + i + add(int(state.values[0]))) % _MODULUS
        if not first or first[-1][0] != (os.getpid(), hcrt.here().attempt):
            first.append(((os.getpid(), hcrt.here().attempt), i))
            if hcrt.here().rank == 0:  # What Python wrote would be taken back after a crash.
                os.mknod(f"entered-{hcrt.here().job}-{time.time_ns()}-{i}")
        state.steps += 1
        state.over = steps is None and add(os.path.exists(gate)) > 0
        time.sleep(nap)
        return state

    state = hcrt.iterate(step, lambda: State(cells), steps, lambda state: state.over)
    return [state.steps, add(int(state.values.sum())), first[-1][1]]


def mixed(ranks, steps, cells=1000):
    """The checksum that `mix` must come to."""
    values = np.arange(cells) + np.arange(ranks)[:, None]
    for i in range(steps):
        values = (3 * values + i + values[:, 0].sum()) % _MODULUS
    return int(values.sum())


def mark(name, file="marks"):
    """Leave a line for each time that a job is run."""
    with Path(file).open("a") as marks:
        print(name, file=marks)
    return name


def entries(job):
    """Return the step from which each attempt of a `mix` went on."""
    return [int(path.name.split("-")[-1]) for path in sorted(Path().glob(f"entered-{job}-*"))]


if __name__ == "__main__":
    answer = mix()
    if hcrt.here().rank == 0:
        Path("answer").write_text(repr(answer))
