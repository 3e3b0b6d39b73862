"""A cube in a real Jupyter kernel."""

import psutil
import pytest
from jupyter_client.manager import KernelManager

from tests.helpers.cubes import until
from tests.helpers.faults import nothing_left_in
from tests.helpers.program import TIMEOUT, all_ended

FIRST_CELL = """
import time, hcrt
from mpi4py import MPI
cube = hcrt.Cube(4)
four = cube.options(ranks=4)

class Model:
    def __call__(self, x):
        print("evaluating")
        return MPI.COMM_WORLD.allreduce(x)

def linger(_):
    open("lingering", "w")
    time.sleep(1000)
"""


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.kernel = KernelManager(transport="ipc", ip=str(folder / "kernel"))
        self.kernel.start_kernel(cwd=str(folder))
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)

    def run(self, cell):
        shown = []
        reply = self.client.execute_interactive(cell, timeout=TIMEOUT, output_hook=shown.append)["content"]
        assert reply["status"] == "ok", reply["evalue"]
        return "".join(message["content"].get("text", "") for message in shown)

    def processes(self):
        return psutil.Process(self.kernel.provisioner.pid).children(recursive=True)


@pytest.fixture
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nb")
    with nothing_left_in(folder):
        notebook = Notebook(folder)
        yield notebook
        notebook.client.stop_channels()
        notebook.kernel.shutdown_kernel(now=True)


def test_interrupt_submit_again_and_restart(notebook):
    notebook.run(FIRST_CELL)
    assert notebook.run("print(four.submit(Model(), 2).result())") == "evaluating\n" * 4 + "8\n"

    notebook.client.execute("list(four.map(linger, range(3)))", stop_on_error=False)
    until((notebook.folder / "lingering").exists)
    notebook.kernel.interrupt_kernel()
    assert notebook.client.get_shell_msg(timeout=TIMEOUT)["content"]["ename"] == "KeyboardInterrupt"
    assert notebook.run("print(four.submit(Model(), 3).result())").endswith("12\n")

    notebook.run("rank = MPI.COMM_WORLD.rank")
    with pytest.raises(AssertionError, match="uses `rank`"):
        notebook.run("four.submit(lambda: rank)")

    notebook.run("job = four.submit(linger, 0)")
    processes = notebook.processes()
    notebook.kernel.restart_kernel()
    assert all_ended(processes)
