"""A job has the value, the exit code, the output and the files that it has under `python` or `mpiexec`.

HCRT_SEEDS=100-200 runs other seeds than the few of every test run.
"""

import os

import pytest

import hcrt
from tests.helpers.differential import Bench, Plan, compose
from tests.helpers.habits import HABITS

SEEDS = range(*map(int, os.environ.get("HCRT_SEEDS", "0-4").split("-")))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    with pytest.MonkeyPatch.context() as patch, hcrt.Cube(2, dir=tmp_path_factory.mktemp("run")) as cube:
        patch.syspath_prepend(root)
        yield Bench(cube, root)


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_works_and_does_not_reach_the_next_job(bench, name):
    del os.environ["PYTEST_CURRENT_TEST"]  # A new environment for each test would mean new crews.
    plan = Plan((name,), 2 if HABITS[name].mpi else 1)
    expected = bench.alone(plan)
    assert bool(expected.exit_code) == HABITS[name].ends
    for mode in "by value", "by value", "script":
        assert bench.under_hcrt(plan, mode) == expected, mode


def test_a_function_that_fails_still_finishes_what_it_has_started(bench):
    plan = Plan(("thread", "unjoined process", "C file", "sys.exit"))
    assert bench.under_hcrt(plan, "by value") == bench.alone(plan)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sequence_of_composed_jobs(bench, seed):
    del os.environ["PYTEST_CURRENT_TEST"]
    for plan, mode in compose(seed):
        assert bench.under_hcrt(plan, mode) == bench.alone(plan), (plan, mode)
