"""A cube keeps the standard library's `Executor` contract, and so serves other libraries."""

import asyncio
import concurrent.futures as futures
import itertools
import time

import pytest

import hcrt
from tests.helpers.cubes import by_value, record, running, until
from tests.helpers.jobs import await_file, fail, occupied, total

by_value(__name__)


@pytest.mark.parametrize("chunksize", [1, 7])
def test_map_keeps_order_and_stops_at_the_shortest(cube, chunksize):
    assert list(cube.map(pow, range(50), [2] * 40, chunksize=chunksize)) == [n * n for n in range(40)]


def test_map_raises_at_the_item_that_failed(cube):
    values = cube.map(int, ["1", "x", "3"])
    assert next(values) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(values)


def test_map_times_out_and_cancels_what_is_left(cube, tmp_path):
    with occupied(cube, tmp_path / "go"):
        with pytest.raises(TimeoutError):
            list(cube.map(abs, range(3), timeout=0.05))
        until(lambda: [job["state"] for job in cube.jobs()[-3:]] == ["cancelled"] * 3)


def test_only_a_job_that_has_not_started_can_be_cancelled(cube, tmp_path):
    with occupied(cube, tmp_path / "go") as blocker:
        queued, told = cube.submit((tmp_path / "ran").touch), []
        queued.add_done_callback(told.append)
        assert not blocker.cancel() and blocker.running()
        assert queued.cancel() and queued.cancelled()
        assert futures.wait([queued]).done == {queued}
        assert until(lambda: told) == [queued]
    assert not blocker.cancel() and not blocker.kill()
    assert record(cube, queued)["state"] == "cancelled" and not (tmp_path / "ran").exists()


def test_shutdown_cancels_only_its_own_waiting_jobs(cube, tmp_path):
    pool = cube.options(ranks=8)
    started = pool.submit(await_file, tmp_path / "go", "whole")
    running(cube, started)
    waiting, other = [pool.submit(total) for _ in range(3)], cube.submit(abs, -1)

    pool.shutdown(wait=False, cancel_futures=True)

    assert all(job.cancelled() for job in waiting)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(total)
    (tmp_path / "go").touch()
    assert (started.result(), other.result()) == ("whole", 1)


def test_leaving_a_cube_waits_for_its_jobs():
    with hcrt.Cube(1) as own:
        jobs = [own.submit(time.sleep, 0.05) for _ in range(3)]
    assert [job.result(0) for job in jobs] == [None] * 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        own.submit(int)


def test_wait_and_as_completed(cube, tmp_path):
    slow, quick, broken = cube.submit(await_file, tmp_path / "go"), cube.submit(int), cube.submit(fail)
    assert futures.wait([slow, broken], return_when=futures.FIRST_EXCEPTION) == ({broken}, {slow})
    completed = futures.as_completed([slow, quick])
    assert next(completed) is quick
    (tmp_path / "go").touch()
    assert list(completed) == [slow]


def test_a_callback_may_submit_and_wait(cube):
    outcome = futures.Future()
    job = cube.submit(time.sleep, 0.05)
    job.add_done_callback(lambda _: outcome.set_result(cube.submit(abs, -2).result()))
    assert outcome.result(60) == 2


def test_many_threads_submit_at_once(cube):
    def squares(first):
        return [job.result() for job in [cube.submit(pow, n, 2) for n in range(first, first + 300)]]

    with futures.ThreadPoolExecutor(8) as threads:
        found = [square for part in threads.map(squares, range(0, 2400, 300)) for square in part]
    assert found == [n * n for n in range(2400)]


def test_asyncio(cube):
    async def both():
        in_pool = asyncio.get_running_loop().run_in_executor(cube.options(ranks=2), total, 1)
        return await asyncio.gather(in_pool, asyncio.wrap_future(cube.submit(pow, 2, 5)))

    assert asyncio.run(both()) == [2, 32]


def test_dask(cube):
    import dask

    parts = [dask.delayed(pow)(number, 2) for number in range(20)]
    assert dask.compute(dask.delayed(sum)(parts), scheduler=cube) == (2470,)
    assert dask.compute(dask.delayed(total)(3), scheduler=cube.options(ranks=4)) == (12,)


def test_scipy_drives_evaluations_of_four_ranks(cube):
    from scipy.optimize import differential_evolution

    found = differential_evolution(
        lambda x: total((x[0] - 1) ** 2) + 1,
        [(-5, 5)],
        workers=cube.options(ranks=4).map,
        updating="deferred",
        polish=False,
        tol=1e-6,
        seed=1,
    )
    assert found.x == pytest.approx([1], abs=0.01)


@pytest.mark.parametrize("chunksize", [1, 3])
def test_map_with_a_buffer_reads_only_so_far_ahead(cube, chunksize):
    numbers = itertools.count()
    values = cube.map(abs, numbers, chunksize=chunksize, buffersize=2)
    assert list(itertools.islice(values, 3 * chunksize)) == list(range(3 * chunksize))
    assert next(numbers) == 5 * chunksize
    assert list(cube.map(abs, range(7), chunksize=chunksize, buffersize=2)) == list(range(7))
