"""`hcrt run` on two machines, one of which is lost."""

import signal

import psutil
import pytest

from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from tests.helpers.program import Shell, finish, until
from tests.helpers.scripts import begin_script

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
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.write("jobs.toml", JOBS)
    return shell


@pytest.fixture
def run(shell, machines):
    """Three nodes, one of them on beta, each with a job that has a checkpoint."""
    words = "alpha:2,beta:1", "jobs.toml", "--dir", "run"
    with begin_script(shell, "machines", *words, env=machines.environment) as process:
        shell.await_file("stepping")
        until(
            lambda: (
                sum(bool(job.checkpoint) for job in load(RunDirectory(shell.path / "run")).jobs.values()) == 3
            )
        )
        assert sorted(node["machine"] for node in shell.json("nodes", "--dir", "run")) == [
            "alpha",
            "alpha",
            "beta",
        ]
        yield process


def check_finished_from_checkpoints(shell, jobs):
    assert shell.read("marks") == "first\n"
    rows = shell.json("export", "--dir", "run")
    assert {row["state"] for row in rows} == {"done"}
    assert sum(row["result"] > 0 for row in rows[1:]) == jobs


def check_nothing_is_left(*machines):
    until(lambda: not any(machine.processes() for machine in machines))
    assert [file for machine in machines for file in machine.shared_memory()] == []


def test_after_the_loss_of_a_machine_the_run_is_resumed_on_the_other(shell, machines, run):
    machines["beta"].switch_off()
    assert "A machine does not answer" in finish(run, 3).stderr
    check_nothing_is_left(machines["alpha"])
    shell.write("go", "")
    shell.hcrt("resume", "--dir", "run", "-n", "2", env=machines.environment)
    check_finished_from_checkpoints(shell, jobs=3)


def test_the_death_of_a_node_on_another_machine_costs_a_relaunch_at_most(shell, machines, run):
    pid = next(node["pid"] for node in shell.json("nodes", "--dir", "run") if node["machine"] == "beta")
    machines["beta"].run("sh", "-c", f"kill -9 {pid}")
    shell.write("go", "")
    finish(run, 0)
    assert set(shell.states("--dir", "run").values()) == {"done"}
    assert shell.read("marks") == "first\n"
    check_nothing_is_left(*machines)


def test_a_start_that_is_interrupted_leaves_nothing_on_any_machine(shell, machines):
    # The rank on beta never gets to MPI_Init, so the others wait inside it.
    shell.write(
        "sitecustomize.py",
        "import os, time\nif os.uname().nodename == 'beta':\n"
        "    os.register_at_fork(after_in_child=lambda: time.sleep(100))",
    )
    env = machines.environment | {"PYTHONPATH": str(shell.path)}
    with begin_script(shell, "machines", "alpha:2,beta:1", "jobs.toml", env=env) as process:
        until(machines["alpha"].shared_memory)
        process.send_signal(signal.SIGINT)
        finish(process, 3)
    check_nothing_is_left(*machines)


@pytest.mark.slow
def test_a_node_that_is_cut_off_holds_its_worker_before_the_job_runs_elsewhere(shell, machines, run):
    def state():
        return next(
            node["state"] for node in shell.json("nodes", "--dir", "run") if node["machine"] == "beta"
        )

    def held():
        return [pid for pid in machines["beta"].processes() if psutil.Process(pid).status() == "stopped"]

    machines.cut("beta")
    (worker,) = until(held)
    assert state() == "busy"
    until(lambda: state() == "down")
    machines.mend("beta")
    until(lambda: not psutil.pid_exists(worker))
    shell.write("go", "")
    finish(run, 0)
    assert set(shell.states("--dir", "run").values()) == {"done"}
    check_nothing_is_left(*machines)


@pytest.mark.slow
def test_a_run_ends_on_the_machines_that_still_answer(shell, machines, run):
    machines.cut("beta")
    shell.write("go", "")
    finish(run, 0)
    check_finished_from_checkpoints(shell, jobs=1)
    check_nothing_is_left(machines["alpha"])


@pytest.mark.slow
def test_a_held_worker_goes_on_if_the_host_was_only_slow(shell, machines, run):
    processes = map(psutil.Process, machines["alpha"].processes())
    host = next(p for p in processes if any(file.path.endswith("journal.jsonl") for file in p.open_files()))
    host.suspend()
    until(lambda: any(psutil.Process(pid).status() == "stopped" for pid in machines["beta"].processes()))
    host.resume()
    shell.write("go", "")
    finish(run, 0)
    assert {job["attempts"] for job in shell.json("jobs", "--dir", "run")} == {1}
