"""Warm crews give back what they do not need."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

from tests.helpers.cubes import by_value, world

by_value(__name__)


def resident():
    return psutil.Process().memory_info().rss >> 20


def test_cycles_are_collected_in_a_crew_that_stays(cube):
    def job():
        cycle = [np.ones(4 << 20)]
        cycle.append(cycle)
        return os.getpid(), psutil.Process().memory_info().rss >> 20

    one = cube.options(on="000")
    pids, sizes = zip(*(one.submit(job).result() for _ in range(20)), strict=True)
    assert len(set(pids)) == 1 and max(sizes) < sizes[0] + 100


def test_a_crew_that_leaks_is_replaced_but_not_one_with_a_cache(cube, tmp_path, monkeypatch):
    (tmp_path / "hoard.py").write_text("things = []")
    monkeypatch.syspath_prepend(tmp_path)

    def keep(mib, most):
        import hoard

        if len(hoard.things) < most:
            hoard.things.append(np.ones(mib << 17))
        return len(hoard.things), os.getpid()

    one = cube.options(on="000")
    assert len({one.submit(keep, 300, most).result()[1] for most in (0, 1, 1, 1, 1, 1, 1)}) == 1
    assert max(one.submit(keep, 64, 99).result()[0] for _ in range(12)) < 9


def test_windows_that_are_never_freed_do_not_pile_up(cube):
    def job():
        from mpi4py import MPI

        np.frombuffer(MPI.Win.Allocate(16 << 20, comm=world()).tomemory(), np.uint8)[:] = 1
        return resident()

    sizes = [cube.options(ranks=2).submit(job).result() for _ in range(16)]
    assert max(sizes) < sizes[0] + 140


def test_idle_crews_make_way_in_a_small_dev_shm(tmp_path):
    script = """
        import hcrt

        def job():
            from mpi4py import MPI
            global window
            window = MPI.Win.Allocate(1 << 19, comm=MPI.COMM_WORLD)
            return MPI.COMM_WORLD.allreduce(1)

        with hcrt.Cube(4) as cube:
            for case in range(8):
                assert cube.options(ranks=4, env={"CASE": str(case)}).submit(job).result() == 4
    """
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=32m shm /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    subprocess.run([*private, sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True)
