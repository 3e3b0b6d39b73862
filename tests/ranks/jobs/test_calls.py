"""Functions, arguments and results on their way to a job and back."""

import random
import subprocess
import sys
import threading
import types
from functools import partial

import numpy as np
import pytest

import hcrt
from tests.helpers.cubes import by_value, record
from tests.helpers.jobs import total, world

by_value(__name__)

SCRIPT = """
import dataclasses, hcrt, random, numpy as np
open("runs", "a").write("run ")

@dataclasses.dataclass
class Point:
    x: int

class Odd(Exception):
    pass

scale = 2
def stretch(point):
    return Point(point.x * scale)

def complain():
    raise Odd("one out")

def adder(n):
    return lambda x: x + n

rng = np.random.default_rng()
plain = random.Random()
seeded = np.random.default_rng(1)
later = random.Random()
later.seed(1)

def draw(_):
    return rng.random(), plain.random(), seeded.random(), later.random()

with hcrt.Cube(2) as cube:
    assert [len(set(values)) for values in zip(*cube.map(draw, range(3)))] == [3, 3, 1, 1]
    two = cube.options(ranks=2)
    assert two.submit(stretch, Point(3)).rank_results() == [Point(6)] * 2
    scale = 5
    assert two.submit(stretch, Point(3)).result() == Point(15)
    assert [cube.submit(adder(n), 1).result() for n in (1, 2)] == [2, 3]
    assert cube.submit(adder, 4).result()(1) == 5
    assert type(cube.submit(complain).exception()) is Odd
"""

CAPTURES = """
import hcrt
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.size
first = 10 * rank

item = MPI.DOUBLE.Get_size()
table = [rank for rank in range(3)]
shared = comm.bcast(7 if rank == 0 else None)
count = comm.size
if table:
    count = 5

def helper():
    return rank

def outer():
    me = comm.rank
    return lambda: comm.allreduce(me)

def default(me=rank):
    return comm.allreduce(me)

def honest():
    rank = comm.rank
    return comm.allreduce(rank)

wrong = [
    lambda: comm.allreduce(rank),
    lambda: size,
    lambda: first,
    lambda: comm.allreduce(helper()),
    outer(),
    default,
]
with hcrt.Cube(2) as cube:
    two = cube.options(ranks=2)
    for function in wrong:
        try:
            print("answered", two.submit(function).result())
        except hcrt.Refused as refusal:
            print("ask MPI.COMM_WORLD inside the function" in str(refusal))
    print(two.submit(honest).result(), two.submit(lambda: item + sum(table) + shared + count).result())
"""


def run_script(folder, source):
    (folder / "script.py").write_text(source)
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_scripts_own_functions_and_classes_work_and_it_runs_once(tmp_path):
    run_script(tmp_path, SCRIPT)
    assert (tmp_path / "runs").read_text() == "run "


def test_a_function_that_captured_the_clients_rank_is_refused(tmp_path):
    assert run_script(tmp_path, CAPTURES).split() == ["True"] * 6 + ["1", "23"]


def test_arguments_are_taken_as_they_are_at_submit(cube):
    data = [1]
    jobs = [cube.submit(sum, data), cube.submit(lambda: sum(data))]
    data.append(1)
    jobs += [cube.submit(sum, data), cube.submit(lambda: sum(data))]
    assert [job.result() for job in jobs] == [1, 1, 2, 2]


def test_what_cannot_be_pickled_fails_only_its_own_job(cube):
    def raise_lock():
        raise ValueError("held", threading.Lock())

    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def raise_picky():
        raise Picky(1, 2)

    calls = [int, threading.Lock, int, raise_lock, int, raise_picky, int]
    jobs = [cube.options(on="000").submit(call) for call in calls]

    assert [job.result() for job in jobs[::2]] == [0] * 4
    value, lock, picky = (job.exception() for job in jobs[1::2])
    assert {type(value), type(lock), type(picky)} == {hcrt.JobFailed}
    assert "returned a value that cannot be pickled" in str(value)
    assert 'raise ValueError("held", threading.Lock())' in str(lock.__cause__)
    assert "Picky: 1 and 2" in str(picky.__cause__)
    with pytest.raises(TypeError, match="pickle"):
        cube.submit(id, threading.Lock())


@pytest.mark.parametrize("size", [0, 7999, 33_000, 70_000, 1 << 20, 10_000_000])
def test_arguments_and_results_arrive_intact(cube, size):
    array = np.random.default_rng(size).integers(0, 256, size, np.uint8)

    def alter(array, raw):
        array += world().rank  # Each rank has a copy of its own.
        return array, raw

    for rank, (back, raw) in enumerate(
        cube.options(ranks=3).submit(alter, array, bytes(array)).rank_results()
    ):
        assert np.array_equal(back, array + rank) and back.flags.writeable
        assert raw == bytes(array)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", [np.asarray, bytes])
def test_2_2_gigabytes_arrive_intact(cube, kind):
    data = kind(np.arange(2_200_000_000 // 8))
    back = cube.submit(lambda data: data, data).result()
    assert type(back) is type(data)
    assert np.array_equal(np.frombuffer(back, int), np.frombuffer(data, int))


def test_futures_are_dependencies_wherever_they_are_in_a_call(cube):
    four = cube.options(ranks=4)
    first = four.submit(total, 1)
    large = cube.submit(np.full, 1_000_000, first)
    command = cube.run(["echo", "5"])
    last = cube.submit(lambda a, b: a["x"][0] + b.sum() + int(command.stdout), {"x": [first]}, b=large)
    assert last.result() == 4 + 4_000_000 + 5
    assert four.submit(total, first).result() == 16


@pytest.mark.parametrize("fails", [False, True])
def test_a_chain_of_5000_runs_or_is_skipped(cube, tmp_path, fails):
    gate = cube.run(["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.01; done"])
    last = cube.options(after=gate).submit(int, "x" if fails else "0")
    for _ in range(5000):
        last = cube.submit(sum, [last, 1])
    (tmp_path / "go").touch()
    if fails:
        with pytest.raises(hcrt.JobFailed, match="was skipped"):
            last.result()
        assert {job["state"] for job in cube.jobs()[-5000:]} == {"skipped"}
    else:
        assert last.result() == 5000


def test_a_job_that_needs_one_that_has_already_failed_is_skipped(cube):
    failed = cube.submit(int, "x")
    assert failed.exception()
    job = cube.submit(abs, failed)
    assert job.exception()
    assert record(cube, job)["state"] == "skipped"
    assert f"job {failed.id}" in record(cube, job)["reason"]


def test_whatever_refers_to_a_global_generator_means_the_jobs_own(cube):
    wrapped = np.random.Generator(np.random.get_bit_generator())
    for draw in random.random, partial(random.gauss, 0, 1), np.random.normal, wrapped.random:
        jobs = [cube.options(ranks=2).submit(lambda draw=draw: draw()) for _ in range(2)]
        assert len({value for job in jobs for value in job.rank_results()}) == 4
    assert cube.submit(random.Random(1).random).result() == random.Random(1).random()


def test_a_module_that_travels_by_value_is_taken_as_it_is_at_submit(cube):
    settings = types.ModuleType("settings")
    found = []
    for settings.alpha in range(3):
        found.append(cube.submit(lambda: settings.alpha).result())
    assert found == [0, 1, 2]


def test_a_job_does_not_get_the_functions_and_classes_that_an_earlier_one_has_changed(cube):
    class Model:
        pass

    def helper():
        pass

    def on_class():
        Model.calls = getattr(Model, "calls", 0) + 1
        sys.kept = Model
        return Model.calls

    def on_function():
        helper.calls = getattr(helper, "calls", 0) + 1
        return helper.calls

    for function in on_class, on_function:
        assert [cube.options(on="000").submit(function).result() for _ in range(3)] == [1, 1, 1]
