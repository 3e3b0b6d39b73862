"""`hcrt run` on two machines, one of which is lost."""

import signal

import psutil
import pytest

from hcrt.schedule.records import Launched
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from tests.helpers.faults import host_on, journal
from tests.helpers.program import Shell, finish, until
from tests.helpers.scripts import begin_script

SILENCE = {"HCRT_SILENCE": "6"}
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
    return Shell(tmp_path, JOBS)


@pytest.fixture
def run(shell, machines):
    """Three nodes, one of them on beta, each with a job that has a checkpoint."""
    words = "alpha:2,beta:1", "jobs.toml", "--dir", "run"
    with begin_script(shell, "machines", *words, env=machines.environment | SILENCE) as process:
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


def lose_the_first_machine(shell, machines, run):
    run.send_signal(signal.SIGSTOP)  # It counts as being there, and must not see the others go.
    machines["alpha"].crash()
    run.kill()
    until(lambda: not RunDirectory(shell.path / "run").is_active())


def check_nothing_is_left(*machines):
    until(lambda: not any(machine.processes() for machine in machines))
    assert [file for machine in machines for file in machine.shared_memory()] == []


def test_a_run_goes_on_without_a_machine_that_is_switched_off(shell, machines, run):
    machines["beta"].switch_off()
    until(lambda: len(shell.json("nodes", "--dir", "run")) == 2)
    shell.write("go", "")
    finish(run, 0)
    check_finished_from_checkpoints(shell, jobs=1)
    check_nothing_is_left(machines["alpha"])


def test_after_the_loss_of_the_first_machine_resume_attaches_to_what_still_runs(shell, machines, run):
    survivor = next(node["job"] for node in shell.json("nodes", "--dir", "run") if node["machine"] == "beta")
    lose_the_first_machine(shell, machines, run)
    resume = "resume", "--dir", "run", "--mpiexec-args", "-hosts alpha:3,beta:1"
    with shell.begin(*resume, env=machines.environment | SILENCE) as process:
        until(lambda: len(journal(Launched, shell.path / "run")) == 2)
        shell.write("go", "")
        finish(process, 0)
    check_finished_from_checkpoints(shell, jobs=2)
    assert shell.json("jobs", "--dir", "run")[survivor - 1]["attempts"] == 1
    check_nothing_is_left(*machines)


def test_a_resume_without_a_machine_ends_what_still_runs_there(shell, machines, run):
    lose_the_first_machine(shell, machines, run)
    with shell.begin("resume", "--dir", "run", "-n", "3", env=SILENCE) as process:
        until(lambda: not machines["beta"].processes())
        shell.write("go", "")
        finish(process, 0)
    check_finished_from_checkpoints(shell, jobs=3)
    check_nothing_is_left(*machines)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_an_agent_that_nobody_comes_for_ends_with_its_workers(shell, machines, run):
    lose_the_first_machine(shell, machines, run)
    psutil.wait_procs(list(map(psutil.Process, machines["beta"].processes())), timeout=110)
    assert not machines["beta"].processes()


def test_without_a_run_directory_that_all_see_the_loss_of_a_node_costs_a_relaunch(shell, machines, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    machines["beta"].run("mount", "-t", "tmpfs", "nothing", hidden)
    words = "alpha:2,beta:1", "jobs.toml", "--dir", "hidden/run"
    with begin_script(shell, "machines", *words, env=machines.environment) as process:
        shell.await_file("stepping")
        assert (
            "see its run directory" in shell.hcrt("resize", "-n", "2", "--dir", "hidden/run", code=2).stderr
        )
        pid = next(
            node["pid"] for node in shell.json("nodes", "--dir", "hidden/run") if node["machine"] == "beta"
        )
        machines["beta"].run("sh", "-c", f"kill -9 {pid}")
        shell.write("go", "")
        finish(process, 0)
    assert shell.read("marks") == "first\n"
    check_nothing_is_left(*machines)


def test_a_start_that_is_interrupted_leaves_nothing_on_any_machine(shell, machines):
    # The rank on beta never gets to MPI_Init, so the others wait inside it.
    shell.write(
        "sitecustomize.py",
        "import os, sys, time\nif os.uname().nodename == 'beta':\n"
        " os.register_at_fork(after_in_child=lambda: 'hcrt.ranks.start' in sys.modules and time.sleep(99))",
    )
    env = machines.environment | {"PYTHONPATH": str(shell.path)}
    with begin_script(shell, "machines", "alpha:2,beta:1", "jobs.toml", env=env) as process:
        until(machines["alpha"].shared_memory)
        process.send_signal(signal.SIGINT)
        finish(process, 3)
    check_nothing_is_left(*machines)


@pytest.mark.slow
def test_a_node_that_is_cut_off_holds_its_worker_before_the_job_runs_elsewhere(shell, machines, run):
    def held():
        return [pid for pid in machines["beta"].processes() if psutil.Process(pid).status() == "stopped"]

    machines.cut("beta")
    (worker,) = until(held)
    assert len(journal(Launched, shell.path / "run")) == 1
    until(lambda: len(journal(Launched, shell.path / "run")) == 2)
    assert not psutil.pid_exists(worker)
    machines.mend("beta")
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
    host = host_on(machines["alpha"])
    host.suspend()
    until(lambda: any(psutil.Process(pid).status() == "stopped" for pid in machines["beta"].processes()))
    host.resume()
    shell.write("go", "")
    finish(run, 0)
    assert {job["attempts"] for job in shell.json("jobs", "--dir", "run")} == {1}
