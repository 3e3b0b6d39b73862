"""What the report, the closing summary and a future say of real failures."""

import signal

import pytest

import hcrt
from hcrt.schedule.records import Alive
from hcrt.store.journal import JournalReader, load
from hcrt.store.rundir import RunDirectory
from hcrt.views.page import describe
from tests.helpers.program import Shell, all_ended, family, signal_all, until

CROWDED_OUT = """
import sys
from mpi4py import MPI
comm = MPI.COMM_WORLD
if comm.rank == 1:
    print("negative volume", file=sys.stderr)
comm.Barrier()
if comm.rank == 0:
    sys.stderr.write("all is well\\n" * 20_000)
comm.Barrier()
sys.exit(3) if comm.rank == 1 else comm.Barrier()
"""


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def test_the_last_output_is_that_of_the_rank_that_is_blamed(shell):
    shell.write("solve.py", CROWDED_OUT)
    shell.write("jobs.toml", '[[job]]\ncommand = "python solve.py"\nranks = 2\nretries = 1')
    summary = shell.hcrt("run", "jobs.toml", "-n", "2", "--dir", "d", code=1).stdout
    assert "sys.exit(3)\n  | [1] negative volume\n  All its output" in summary
    assert describe(RunDirectory(shell.path / "d"))["output"] == {1: "[1] negative volume"}

    with hcrt.Cube(2) as cube:
        error = cube.options(ranks=2).run(["python", "-c", CROWDED_OUT]).exception()
    assert error.__notes__ == ["Its last words:\n  [1] negative volume"]


def test_a_killed_launch_lasted_until_its_last_sign_of_life(shell):
    shell.write("jobs.toml", '[[job]]\ncommand = "sleep 600"')
    rundir = RunDirectory(shell.path / "d")
    with shell.begin("run", "jobs.toml", "-n", "1", "--dir", "d") as process:
        until(lambda: rundir.exists() and load(rundir).running)
        journal = JournalReader(rundir)
        journal.skip()
        [alive, *_] = until(lambda: [record for record in journal.read() if isinstance(record, Alive)])
        processes = family(process)
        signal_all([process, *processes], signal.SIGKILL)
    assert all_ended(processes)
    report = describe(rundir)
    [launch], [stint] = report["launches"], report["stints"]
    assert launch.died and stint.start < stint.end == report["duration"]
    assert report["duration"] >= round(alive.time - report["launch"]["began"], 6)
