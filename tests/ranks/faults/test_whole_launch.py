"""Launches that are ended as a whole, at any moment, and taken up again."""

import ast
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import hcrt
from hcrt.schedule.records import Checkpointed, Ended, Launched, Stopped
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from tests.helpers import work
from tests.helpers.cubes import ranks_of, running
from tests.helpers.faults import (
    agent_of,
    doomed_cube,
    journal,
    launch_in,
    node_processes,
    shared_memory,
    small_disk,
    template_of,
    workers_of,
)
from tests.helpers.program import TIMEOUT, Shell, all_ended, finish, signal_all, until

LOOPS = """
[defaults]
checkpoint_every = {period}

[[job]]
name = "function"
function = "work:mix"
ranks = 2

[[job]]
name = "script"
command = "python work.py"
ranks = 2
"""
SWEEPS = f"""
[[job]]
name = "c{{n}}"
sweep = {{ n = {list(range(30))} }}
command = ["sh", "-c", "echo c{{n}} >> marks; sleep 0.1"]

[[job]]
name = "f{{n}}"
sweep = {{ n = {list(range(30))} }}
function = "work:mark"
kwargs = {{ name = "f{{n}}" }}
after = "c{{n}}"
"""
RUN = ("run", "jobs.toml", "--dir", "run")
FIRST_VICTIMS = ["nodes", "template", "workers", "agent"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))]


@pytest.fixture
def shell(folder):
    shell = Shell(folder)
    shell.write("work.py", Path(work.__file__).read_text())
    return shell


def marks():
    return Counter(Path("marks").read_text().split() if os.path.exists("marks") else [])


def jobs():
    return load(RunDirectory("run")).jobs.values() if RunDirectory("run").exists() else []


def await_events(number):
    until(RunDirectory("run").exists)
    goal = len(journal(object)) + number
    until(lambda: len(journal(object)) >= goal)


def await_end(folder):
    until(lambda: not launch_in(folder) and not RunDirectory("run").is_live())


def end_all(folder, number, rng):
    """Signal every process in a random order, as a batch system might, and wait for them."""
    processes = launch_in(folder)
    signal_all(rng.sample(processes, len(processes)), number)
    if number == signal.SIGKILL:
        until(lambda: signal_all(left := launch_in(folder), number) or not left)
    await_end(folder)


def check_loops():
    """Both have the right answers. Return the steps from which their last attempts went on."""
    answers = [hcrt.results("run")["function"], ast.literal_eval(Path("answer").read_text())]
    assert [checksum for _, checksum, _ in answers] == [work.mixed(2, steps) for steps, _, _ in answers]
    return [first for _, _, first in answers]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_that_is_ended_at_random_moments_loses_nothing(shell, folder, seed):
    rng = random.Random(seed)
    shell.write("jobs.toml", LOOPS.format(period=0.05) + SWEEPS)
    runs_when_done = {}
    for number in rng.sample([signal.SIGTERM, signal.SIGKILL] * 2, 4):
        saved = {job.id: (job.checkpoint, len(work.entries(job.id))) for job in jobs() if job.checkpoint}
        with shell.begin(*RUN, "-n", str(rng.choice([3, 5, 6]))) as process:
            if rng.random() < 0.3:
                time.sleep(rng.uniform(0, 1))  # While it starts.
            else:
                await_events(rng.randrange(1, 25))
                time.sleep(rng.uniform(0, 0.05))
            end_all(folder, number, rng)
            _, errors = process.communicate(timeout=TIMEOUT)
            assert process.returncode in (3, -number) and "Traceback" not in errors, errors
        assert {job.state for job in jobs()} <= {"queued", "done"}
        runs_when_done = {
            job.name: marks()[job.name] for job in jobs() if job.state == "done"
        } | runs_when_done
        for job, (step, attempts) in saved.items():
            assert all(first >= step for first in work.entries(job)[attempts:])
    newest = [job.checkpoint or 0 for job in jobs()][:2] or [0, 0]
    shell.write("go", "")
    assert "62 done" in shell.hcrt(*RUN, "-n", "4").stdout
    assert all(first >= step for first, step in zip(check_loops(), newest, strict=True))
    assert len(marks()) == 60
    assert {name: marks()[name] for name in runs_when_done} == runs_when_done
    assert sorted(ended.id for ended in journal(Ended)) == list(range(1, 63))
    assert list(Path("run").glob("checkpoints/*")) == []


@pytest.mark.parametrize("first", FIRST_VICTIMS)
def test_the_first_victims_of_a_killed_launch_fail_no_job(shell, folder, first):
    shell.write("jobs.toml", LOOPS.format(period=0))
    with shell.begin(*RUN, "-n", "4") as process:
        until(lambda: work.entries(1) and work.entries(2))
        everything = launch_in(folder)
        memory = shared_memory(everything)
        nodes = list(node_processes(load(RunDirectory("run")).node_records()).values())
        agent, workers = nodes[0].parent(), [worker for node in nodes for worker in workers_of(node)]
        victims = {"nodes": nodes, "template": [template_of(agent)], "workers": workers, "agent": [agent]}[
            first
        ]
        assert len(workers) == 4
        signal_all(victims, signal.SIGKILL)
        time.sleep(0.05)  # Time enough for the host to hear of it.
        signal_all(everything, signal.SIGKILL)
        process.wait()
    await_end(folder)
    assert [job.state for job in jobs()] == ["queued", "queued"]
    assert [file for file in memory if os.path.exists(file)] == []


def test_sigterm_and_the_walltime_save_the_very_step_that_was_reached(shell, folder):
    shell.write("jobs.toml", LOOPS.format(period=0))
    with shell.begin(*RUN, "-n", "4") as process:
        until(lambda: work.entries(1) and work.entries(2))
        end_all(folder, signal.SIGTERM, random.Random(0))
        finish(process, 3)
    steps = [job.checkpoint for job in jobs()]
    assert all(steps) and len(journal(Checkpointed)) == 2
    assert (
        "the walltime is nearly over"
        in shell.hcrt("resume", "-n", "5", "--walltime", "4", "--dir", "run", code=3).stdout
    )
    steps = [job.checkpoint for job in jobs()]
    shell.write("go", "")
    shell.hcrt("resume", "-n", "2", "--dir", "run")
    assert check_loops() == steps


def test_no_acknowledged_submission_is_lost(shell, folder):
    acknowledged = {}

    def submit(cube):
        with suppress(hcrt.CubeLost):
            for number in count():
                acknowledged[cube.run(["sh", "-c", f"echo {number} >> marks"]).id] = str(number)

    with shell.begin("start", "--foreground", "-n", "2", "--dir", "run") as process:
        process.stdout.readline()
        with hcrt.connect("run") as cube, ThreadPoolExecutor(1) as thread:
            processes = launch_in(folder)
            submitting = thread.submit(submit, cube)
            until(lambda: len(acknowledged) > 20)
            signal_all(processes, signal.SIGKILL)
            submitting.result(TIMEOUT)
    await_end(folder)
    shell.hcrt("resume", "--dir", "run")
    assert acknowledged.keys() <= {job.id for job in jobs() if job.state == "done"}
    assert set(acknowledged.values()) <= marks().keys()


@pytest.mark.parametrize("victim", ["agent", "mpiexec"])
def test_futures_raise_when_their_cube_is_lost(victim):
    with doomed_cube(2, mpiexec_args=["-bind-to", "none"] if victim == "mpiexec" else []) as cube:
        job = cube.options(ranks=2).submit(work.mix)
        queued = cube.submit(abs, 1)
        running(cube, job)
        processes = ranks_of(cube)
        memory = shared_memory(processes)
        {"agent": agent_of(cube), "mpiexec": processes[0]}[victim].kill()
        for future in (job, queued):
            assert isinstance(future.exception(TIMEOUT), hcrt.CubeLost)
        with pytest.raises(hcrt.CubeLost):
            cube.submit(abs, 1)
        assert all_ended(processes)
    assert [file for file in memory if os.path.exists(file)] == []


def test_a_standing_cube_whose_agent_dies_comes_back_with_its_jobs(shell):
    shell.hcrt("start", "-n", "2", "--dir", "run")
    with hcrt.connect("run") as cube:
        job = cube.options(ranks=2, checkpoint_every=0.05).run([sys.executable, "work.py"])
        until(lambda: journal(Checkpointed))
        agent_of(cube).kill()
        assert isinstance(job.exception(TIMEOUT), hcrt.CubeLost)
    until(lambda: len(work.entries(1)) == 2)
    shell.write("go", "")
    shell.hcrt("wait", "--dir", "run")
    shell.hcrt("stop", "--dir", "run")
    steps, checksum, first = ast.literal_eval(shell.read("answer"))
    assert checksum == work.mixed(2, steps) and first >= journal(Checkpointed)[0].step
    assert (len(journal(Launched)), len(journal(Stopped))) == (2, 1)


def test_output_that_fills_the_disk_leaves_whole_lines(shell, folder):
    shell.write("jobs.toml", '[[job]]\ncommand = ["sh", "-c", "[ -e go ] && echo last || yes 123456"]\n')
    with small_disk(folder / "disk"):
        (folder / "disk/ballast").write_bytes(bytes(64 << 10))
        errors = shell.hcrt("run", "jobs.toml", "-n", "1", "--dir", "disk/run", code=3).stderr
        assert "No space left on device" in errors and "disk/run/" in errors
        os.unlink("disk/ballast")
        shell.write("go", "")
        shell.hcrt("resume", "--dir", "disk/run")
        assert shell.hcrt("logs", "1", "--dir", "disk/run").stdout.endswith("last\n")
        assert shell.read("disk/run/logs/1.log").splitlines()[-1] == "0o last"
