"""A loop takes no memory of its own, and nothing is saved without room for it."""

import gc
import mmap
import sys
import time
import weakref

import numpy as np
import psutil
import pytest

import hcrt
from hcrt.schedule.records import Checkpointed
from tests.helpers.cubes import by_value, until
from tests.helpers.moves import TIMEOUT

by_value(__name__)

SIZE = 64 << 20
NO_RESERVE = 0x4000


def peak():
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def move_and_await_checkpoint(stage, job):
    stage.await_movable(job)
    stage.cube.migrate(job)
    saved = len(stage.events(job, Checkpointed))
    until(lambda: len(stage.events(job, Checkpointed)) > saved + 1)


def growth(step):
    """Return by how many states this process grows in two loops."""
    before = peak()
    hcrt.iterate(step, hcrt.iterate(step, np.ones(SIZE // 8), 3), 3)
    return (peak() - before) / SIZE


@pytest.mark.parametrize(("step", "states"), [(lambda u, i: np.add(u, 1, out=u), 1), (lambda u, i: u + 1, 2)])
def test_an_undisturbed_loop_holds_as_many_states_as_a_plain_one(stage, step, states):
    assert stage.submit(1, growth, step, fresh=True).result(TIMEOUT) == pytest.approx(states, abs=0.3)


def test_neither_a_checkpoint_nor_a_move_copies_the_state_in_the_worker(stage):
    def job(end):
        before, u = peak(), np.ones(SIZE // 8)
        hcrt.iterate(lambda _, i: time.sleep(0.005) or u.fill(i), None, until=lambda _: end.exists())
        return (peak() - before) / SIZE

    moved = stage.submit(1, job, stage.folder / "end", fresh=True, checkpoint_every=0.2)
    move_and_await_checkpoint(stage, moved)
    assert stage.end(moved)[0] < 1.4


def test_saving_and_restoring_keep_no_old_state_alive(stage):
    def job(end):
        gc.disable()  # A loop of array arithmetic hardly ever collects cycles.
        outer = [np.ones(10_000)]

        def step(inner, _):
            vars(sys).setdefault("witnesses", []).extend(map(weakref.ref, (inner, outer[0])))
            time.sleep(0.005)
            outer[0] = outer[0] + 1
            return inner + 1

        hcrt.iterate(step, np.ones(10_000), until=lambda _: end.exists())
        return sum(witness() is not None for witness in sys.witnesses)

    moved = stage.submit(1, job, stage.folder / "end", fresh=True, checkpoint_every=0.01)
    move_and_await_checkpoint(stage, moved)
    assert stage.end(moved) == [0]


def test_a_state_for_which_there_is_no_room_is_neither_moved_nor_checkpointed(stage):
    def untouched():
        """Return an array that is larger than the memory that is free, but takes none."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
        return np.frombuffer(mmap.mmap(-1, 2 * psutil.virtual_memory().total, flags), np.uint8)

    job = stage.loop("000", extra=untouched, checkpoint_every=0.05)
    until(lambda: "could not be checkpointed: rank 0 needs" in stage.record(job)["reason"])
    with pytest.raises(
        hcrt.Refused, match=r"rank 0 needs \d+ MiB more memory for that, and \d+ MiB are free"
    ):
        stage.cube.migrate(job)
    assert stage.end(job) == ["000"]
