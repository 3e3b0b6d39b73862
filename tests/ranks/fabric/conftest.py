import os

import pytest

from hcrt.fabric.environment import mpi_environment
from hcrt.wire.mpi import mpi_library


def pytest_configure(config):
    if config.getoption("--with-mpi"):
        os.environ.update(mpi_environment(16, mpi_library().description) | dict(os.environ))


@pytest.fixture(scope="session")
def rank():
    from tests.helpers.fabric_ranks import Rank  # It initialises MPI, which a plain run must not.

    return Rank()
