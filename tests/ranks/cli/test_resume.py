"""Runs that are stopped, killed and taken up again, on real ranks."""

import os
import shutil
import signal
import sys
from contextlib import contextmanager
from fractions import Fraction

import pytest

from hcrt.cli.supervisor import RELAUNCHES
from hcrt.schedule.records import FORMAT
from hcrt.store.journal import load
from hcrt.store.results import results
from hcrt.store.rundir import RunDirectory
from tests.helpers.faults import small_disk
from tests.helpers.paths import DATA
from tests.helpers.program import Shell, all_ended, family, finish, signal_all, until

RUN = ("run", "jobs.toml", "-n", "2", "--dir", "d")
JOBS = """
[[job]]
name = "first"
function = "work:mark"
kwargs = { name = "first" }

[[job]]
name = "long"
function = "work:count"
after = "first"

[[job]]
name = "last"
function = "work:mark"
kwargs = { name = "last" }
after = "long"
"""


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, JOBS)


@contextmanager
def midway(shell):
    with shell.begin(*RUN) as process:
        shell.await_file("stepping")
        yield process


def complete(shell, *words):
    """Finish the run, and return the step from which its long job went on."""
    shell.write("go", "")
    assert "3 done" in shell.hcrt(*words).stdout
    assert shell.read("marks") == "first\nlast\n"
    return results(shell.path / "d")["long"]


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM to hcrt", "SIGTERM to all", "hcrt stop"])
def test_a_stopped_run_goes_on_from_a_checkpoint(shell, how):
    with midway(shell) as process:
        shell.move("long", "--dir", "d")  # A job that can move can be checkpointed.
        processes = family(process)
        if how == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        elif how == "hcrt stop":
            assert "2 jobs unfinished" in shell.hcrt("stop", "--dir", "d").stdout
        else:
            signal_all([process, *processes] if how == "SIGTERM to all" else [process], signal.SIGTERM)
        assert "To finish the run: hcrt resume --dir d" in finish(process, 3).stdout
    assert all_ended(processes)
    assert complete(shell, "resume", "--dir", "d", "-n", "3") > 0
    assert len(shell.json("nodes", "--dir", "d")) == 3


def test_a_killed_run_with_a_torn_journal_is_resumed_by_running_it_again(shell):
    shell.write("jobs.toml", JOBS.replace('after = "first"', 'after = "first"\ncheckpoint_every = 0.05'))
    rundir = RunDirectory(shell.path / "d")
    with midway(shell) as process:
        until(lambda: load(rundir).jobs[2].checkpoint)
        processes = family(process)
        signal_all([process, *processes], signal.SIGKILL)
    assert all_ended(processes)
    with rundir.journal.open("a") as journal:
        journal.write('{"event":"ended","time":1.0,"id":2,"sta')
    assert shell.states("--dir", "d") == {"first": "done", "long": "queued", "last": "queued"}
    assert complete(shell, *RUN) > 0


def kill_launch(shell, process):
    processes = family(process)
    signal_all(processes, signal.SIGKILL)
    assert all_ended(processes)


def await_attempt(shell, number):
    until(lambda: (job := load(RunDirectory(shell.path / "d")).jobs[2]).attempts == number and job.nodes)


def test_a_launch_that_dies_is_started_again(shell):
    with midway(shell) as process:
        kill_launch(shell, process)
        shell.write("go", "")
        output = finish(process, 0).stdout
    assert "the launch died; starting it again" in output
    assert shell.read("marks") == "first\nlast\n"


def test_a_launch_that_keeps_dying_is_given_up(shell):
    with midway(shell) as process:
        for attempt in range(1, RELAUNCHES + 2):
            await_attempt(shell, attempt)
            kill_launch(shell, process)
        ended = finish(process, 3)
    assert f"the launch died {RELAUNCHES + 1} times" in ended.stderr
    assert "hcrt resume" in ended.stdout


def test_the_walltime_stops_a_run_and_resume_keeps_its_settings(shell):
    output = shell.hcrt(*RUN, "--walltime", "2s", "--allocator", "buddy", code=3).stdout
    assert "the walltime is nearly over" in output
    complete(shell, "resume", "--dir", "d")
    launch = load(RunDirectory(shell.path / "d")).launch
    assert (len(launch.sites), launch.allocator) == (2, "buddy")


def test_ctrl_c_ends_a_start_that_hangs(shell):
    shell.write(
        "stuck.py",
        "import os, time; open('importing', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)",
    )
    with shell.begin(*RUN, "--preload", "stuck") as process:
        shell.await_file("importing")
        processes = family(process)
        process.send_signal(signal.SIGINT)
        assert "before it was ready" in finish(process, 3).stderr
    assert all_ended(processes)


def test_a_run_of_format_1_is_read_and_resumed(shell):
    shutil.copytree(DATA / "format-1", shell.path / "d")
    states = {"plain": "done", "pickled": "done", "broken": "failed", "heir": "skipped", "late": "queued"}
    states["saved"] = "queued"
    assert shell.states("--dir", "d") == states
    assert results(shell.path / "d") == {"plain": {"a": 1}, "pickled": Fraction(1, 3)}
    assert shell.hcrt("logs", "broken", "--dir", "d").stdout == "out\nlast words\n"
    shell.hcrt("resume", "--dir", "d", code=1)
    assert load(RunDirectory(shell.path / "d")).created.format == FORMAT
    assert shell.states("--dir", "d") == states | {"late": "done", "saved": "done"}
    assert shell.hcrt("logs", "saved", "--rank", "0", "--dir", "d").stdout == "checkpoint 9900\n"


def test_a_run_of_format_2_is_read_and_resumed(shell):
    shutil.copytree(DATA / "format-2", shell.path / "d")
    states = {"case-1": "done", "case-2": "done", "call": "done", "saved": "queued", "last": "queued"}
    assert shell.states("--dir", "d") == states
    assert results(shell.path / "d") == {"case-1": {"a": 1, "k": 2}, "call": Fraction(1, 3)}
    assert shell.json("export", "--removed", "--dir", "d")[1]["result"] == {"a": 2, "k": 1}
    assert "4 done" in shell.hcrt("resume", "--dir", "d").stdout
    # The checkpoint holds code of Python 3.11, so under any other the job starts over.
    origin = "checkpoint" if sys.version_info[:2] == (3, 11) else "afresh"
    assert shell.hcrt("logs", "saved", "--rank", "0", "--dir", "d").stdout.endswith(f"{origin} 9900\n")


def test_two_hosts_never_write_one_directory(shell):
    shell.hcrt(*RUN, "--walltime", "0", code=3)
    with shell.begin(*RUN) as one, shell.begin("resume", "--dir", "d") as other:
        until(lambda: one.poll() is not None or other.poll() is not None)
        loser, winner = (one, other) if one.poll() is not None else (other, one)
        assert "in use" in finish(loser, 2).stderr
        shell.write("go", "")
        finish(winner, 0)
    assert shell.read("marks") == "first\nlast\n"


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as path:
        yield path


def test_a_full_disk_is_named_and_corrupts_nothing(shell, disk):
    many = f'[[job]]\nfunction = "os:getpid"\nsweep = {{ n = {list(range(200))} }}\nafter = "long"\n'
    shell.write("jobs.toml", JOBS + many)
    with shell.begin("run", "jobs.toml", "-n", "2", "--dir", "disk/d") as process:
        shell.await_file("stepping")
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(1 << 20))
        shell.write("go", "")
        assert "No space left" in finish(process, 3).stderr
    (disk / "ballast").unlink()
    assert "203 done" in shell.hcrt("resume", "--dir", "disk/d").stdout
    assert shell.read("marks").count("first") == 1
