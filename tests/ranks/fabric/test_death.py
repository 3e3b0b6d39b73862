import os
import subprocess
import sys
from pathlib import Path

import pytest

from hcrt.fabric.environment import mpi_environment
from hcrt.wire.mpi import mpi_library
from tests.helpers.paths import ROOT


@pytest.mark.skipif(
    not Path(sys.executable).with_name("hydra_pmi_proxy").exists(), reason="it needs the mpiexec of MPICH"
)
@pytest.mark.parametrize("cross_memory_attach", ["0", "1"])
def test_a_sender_killed_in_mid_message_takes_nobody_with_it(cross_memory_attach):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    run = subprocess.run(
        [mpiexec, "-disable-auto-cleanup", "-n", "3", sys.executable, "-m", "tests.helpers.dying_sender"],
        env=os.environ
        | mpi_environment(16, mpi_library().description)
        | {"MPIR_CVAR_CH4_CMA_ENABLE": cross_memory_attach, "MPIEXEC_TIMEOUT": "60"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    dead = "node root cannot send to node 0: that node is dead"
    assert run.stdout.splitlines() == ["[1, 3]", dead, dead, "[1, 3]"], run.stderr
