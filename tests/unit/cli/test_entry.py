"""The `hcrt` program gives no traceback for what happens around its verbs."""

import subprocess
import sys

import pytest

INTERRUPTS_IMPORT = """
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "click" and signal.raise_signal(2))
from hcrt.cli.main import main
main()
"""


def test_ctrl_c_during_its_imports():
    done = subprocess.run([sys.executable, "-c", INTERRUPTS_IMPORT], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


@pytest.mark.parametrize("closed", [">&-", "<&- >&- 2>&-"])
def test_closed_streams(closed):
    argv = ["sh", "-c", f'"$0" -m hcrt topology hypercube -n 4 {closed}', sys.executable]
    done = subprocess.run(argv, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
