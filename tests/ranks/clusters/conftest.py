import os
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

import pytest

from tests.helpers.machines import Machines, can_make_machines
from tests.helpers.paths import DATA
from tests.helpers.program import BIN, until


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """`build(mpicc, source)` returns a program of tests/data, compiled by that MPI: by default, hcrt's."""

    @cache
    def build(mpicc=BIN / "mpicc", source="ring.c"):
        if not (shutil.which(mpicc) and shutil.which("cc")):
            pytest.skip(f"it needs {mpicc} and a C compiler")
        program = tmp_path_factory.mktemp("build") / source.partition(".")[0]
        done = subprocess.run([mpicc, DATA / source, "-o", program], capture_output=True, text=True)
        if done.returncode and (".openmpi" in str(mpicc) or ".mpich" in str(mpicc)):
            pytest.skip(f"{mpicc} is installed without its headers or its compiler")
        assert done.returncode == 0, done.stderr
        return os.fspath(program)

    return build


@contextmanager
def _two_machines(tmp_path_factory):
    if not can_make_machines():
        pytest.skip("it needs the right to make namespaces")
    with Machines(tmp_path_factory.mktemp("machines")) as machines:
        yield machines


@pytest.fixture
def machines(tmp_path_factory):
    """Alpha, where the launcher runs, and beta."""
    with _two_machines(tmp_path_factory) as machines:
        yield machines


@pytest.fixture(scope="module")
def shared_machines(tmp_path_factory):
    """The same for all the tests of a file, which must leave nothing on them."""
    with _two_machines(tmp_path_factory) as machines:
        yield machines
        until(lambda: not any(machine.processes() for machine in machines))
        assert [machine.shared_memory() for machine in machines] == [[], []]
