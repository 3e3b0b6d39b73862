import os
import shutil
import subprocess
from functools import cache

import pytest

from tests.helpers.machines import Machines, can_make_machines
from tests.helpers.paths import DATA
from tests.helpers.program import BIN


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """`build(mpicc)` returns ring.c compiled by that MPI, by default the embedded one."""

    @cache
    def build(mpicc=BIN / "mpicc"):
        if not (shutil.which(mpicc) and shutil.which("cc")):
            pytest.skip(f"it needs {mpicc} and a C compiler")
        program = tmp_path_factory.mktemp("build") / "ring"
        subprocess.run([mpicc, DATA / "ring.c", "-o", program], check=True)
        return os.fspath(program)

    return build


@pytest.fixture
def machines(tmp_path_factory):
    """Alpha, where the launcher runs, and beta."""
    if not can_make_machines():
        pytest.skip("it needs the right to make namespaces")
    with Machines(tmp_path_factory.mktemp("machines")) as machines:
        yield machines
