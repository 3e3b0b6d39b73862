import os

import pytest

from hcrt.fabric.environment import MPI_ENVIRONMENT


def pytest_configure(config):
    if config.getoption("--with-mpi"):
        os.environ.update(MPI_ENVIRONMENT | dict(os.environ))


@pytest.fixture(scope="session")
def rank():
    from tests.helpers.fabric_ranks import Rank  # It initialises MPI, which a plain run must not.

    return Rank()
