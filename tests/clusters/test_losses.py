"""`hcrt run` on two machines, one of which is lost."""

import signal

import psutil
import pytest

from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from tests.cli.program import Desk, finish, until
from tests.clusters.scripts import begin_script

JOBS = """
[[job]]
name = "first"
function = "work:mark"
kwargs = { name = "first" }

[[job]]
name = "count-{i}"
sweep = { i = [1, 2, 3] }
function = "work:count"
checkpoint_every = 0.1
after = ["first"]
"""


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    desk.write("jobs.toml", JOBS)
    return desk


@pytest.fixture
def run(desk, machines):
    """Three nodes, one of them on beta, each with a job that has a checkpoint."""
    words = "alpha:2,beta:1", "jobs.toml", "--dir", "run"
    with begin_script(desk, "machines", *words, env=machines.environment) as process:
        desk.await_file("stepping")
        until(
            lambda: (
                sum(bool(job.checkpoint) for job in load(RunDirectory(desk.path / "run")).jobs.values()) == 3
            )
        )
        assert sorted(node["machine"] for node in desk.json("nodes", "--dir", "run")) == [
            "alpha",
            "alpha",
            "beta",
        ]
        yield process


def check_finished_from_checkpoints(desk, jobs):
    assert desk.read("marks") == "first\n"
    rows = desk.json("export", "--dir", "run")
    assert {row["state"] for row in rows} == {"done"}
    assert sum(row["result"] > 0 for row in rows[1:]) == jobs


def check_nothing_is_left(*machines):
    until(lambda: not any(machine.processes() for machine in machines))
    assert [file for machine in machines for file in machine.shared_memory()] == []


def test_after_the_loss_of_a_machine_the_run_is_resumed_on_the_other(desk, machines, run):
    machines["beta"].switch_off()
    assert "A machine does not answer" in finish(run, 3).stderr
    check_nothing_is_left(machines["alpha"])
    desk.write("go", "")
    desk.hcrt("resume", "--dir", "run", "-n", "2", env=machines.environment)
    check_finished_from_checkpoints(desk, jobs=3)


def test_the_death_of_a_node_on_another_machine_costs_a_relaunch_at_most(desk, machines, run):
    pid = next(node["pid"] for node in desk.json("nodes", "--dir", "run") if node["machine"] == "beta")
    machines["beta"].run("sh", "-c", f"kill -9 {pid}")
    desk.write("go", "")
    finish(run, 0)
    assert set(desk.states("--dir", "run").values()) == {"done"}
    assert desk.read("marks") == "first\n"
    check_nothing_is_left(*machines)


def test_a_start_that_is_interrupted_leaves_nothing_on_any_machine(desk, machines):
    # The rank on beta never gets to MPI_Init, so the others wait inside it.
    desk.write("sitecustomize.py", "import os, time\nif os.uname().nodename == 'beta':\n    time.sleep(100)")
    env = machines.environment | {"PYTHONPATH": str(desk.path)}
    with begin_script(desk, "machines", "alpha:2,beta:1", "jobs.toml", env=env) as process:
        until(machines["alpha"].shared_memory)
        process.send_signal(signal.SIGINT)
        finish(process, 3)
    check_nothing_is_left(*machines)


@pytest.mark.slow
def test_a_node_that_is_cut_off_holds_its_worker_before_the_job_runs_elsewhere(desk, machines, run):
    def state():
        return next(node["state"] for node in desk.json("nodes", "--dir", "run") if node["machine"] == "beta")

    def held():
        return [pid for pid in machines["beta"].processes() if psutil.Process(pid).status() == "stopped"]

    machines.cut("beta")
    (worker,) = until(held)
    assert state() == "busy"
    until(lambda: state() == "down")
    machines.mend("beta")
    until(lambda: not psutil.pid_exists(worker))
    desk.write("go", "")
    finish(run, 0)
    assert set(desk.states("--dir", "run").values()) == {"done"}
    check_nothing_is_left(*machines)


@pytest.mark.slow
def test_a_run_ends_on_the_machines_that_still_answer(desk, machines, run):
    machines.cut("beta")
    desk.write("go", "")
    finish(run, 0)
    check_finished_from_checkpoints(desk, jobs=1)
    check_nothing_is_left(machines["alpha"])


@pytest.mark.slow
def test_a_held_worker_goes_on_if_the_host_was_only_slow(desk, machines, run):
    processes = map(psutil.Process, machines["alpha"].processes())
    host = next(p for p in processes if any(file.path.endswith("journal.jsonl") for file in p.open_files()))
    host.suspend()
    until(lambda: any(psutil.Process(pid).status() == "stopped" for pid in machines["beta"].processes()))
    host.resume()
    desk.write("go", "")
    finish(run, 0)
    assert {job["attempts"] for job in desk.json("jobs", "--dir", "run")} == {1}
