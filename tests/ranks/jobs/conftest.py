import os

import pytest

from tests.helpers.cubes import until


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Whatever a test has done to the cube, a job on all of its nodes must succeed afterwards."""
    del os.environ["PYTEST_CURRENT_TEST"]  # A new environment for each test would mean new crews.
    outcome = yield
    if cube := pyfuncitem.funcargs.get("cube"):
        job = cube.options(ranks=8).submit(eval, "__import__('mpi4py.MPI').MPI.COMM_WORLD.allreduce(1)")
        assert job.rank_results(timeout=60) == [8] * 8
        until(lambda: {node["state"] for node in cube.nodes()} == {"free"})
    return outcome
