"""hcrt under a real Slurm."""

import os
import subprocess

import pytest

from tests.helpers.open_mpi import SETTINGS, as_hcrts_library
from tests.helpers.program import BIN, ENV, Shell
from tests.helpers.slurm import slurm_on

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

JOBS = """
[[job]]
name = "first"
function = "work:mark"
kwargs = { name = "first" }

[[job]]
name = "total"
function = "work:total"
ranks = 3
kwargs = { x = 14 }

[[job]]
name = "count"
function = "work:count"
after = ["first", "total"]
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_on(tmp_path_factory.mktemp("slurm"), {"alpha": "127.0.0.1"}) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def slurm_of_two(tmp_path_factory):
    with slurm_on(tmp_path_factory.mktemp("slurm"), {"alpha": "10.77.0.1", "beta": "10.77.0.2"}) as slurm:
        yield slurm


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, JOBS)


def machines_of(shell):
    return sorted(node["machine"] for node in shell.json("nodes"))


def results(shell):
    return [row["result"] for row in shell.json("export")]


def test_the_script_requeues_itself_at_the_time_limit_until_the_work_is_done(slurm, shell):
    job = slurm.submit(shell, "--ntasks=4", "--time=1")
    shell.await_file("stepping")
    assert machines_of(shell) == ["alpha"] * 4
    slurm.await_state(job, "PENDING")
    assert "walltime" in shell.read("out")
    shell.write("go", "")
    slurm.await_state(job, "COMPLETED")
    assert slurm.show(job, "RestartCnt") == "1"
    assert shell.read("marks") == "first\n"
    _, total, first_step = results(shell)
    assert total == {"sum": 42} and first_step > 0


def test_a_cancelled_script_stays_cancelled_and_a_new_one_goes_on_in_a_larger_allocation(slurm, shell):
    job = slurm.submit(shell, "--ntasks=3")
    shell.await_file("stepping")
    slurm.run("scancel", job)
    slurm.await_state(job, "CANCELLED")
    assert shell.states() == {"first": "done", "total": "done", "count": "queued"}
    shell.write("go", "")
    job = slurm.submit(
        shell, "--ntasks=2", "--cpus-per-task=2", f"--export=ALL,HCRT_DIR=hcrt-runs/slurm-{job}"
    )
    slurm.await_state(job, "COMPLETED")
    assert machines_of(shell) == ["alpha"] * 4
    assert shell.read("marks") == "first\n"
    assert results(shell)[2] > 0


def test_the_script_spans_the_machines_of_its_allocation(slurm_of_two, shell):
    shell.write("go", "")
    slurm_of_two.await_state(slurm_of_two.submit(shell, "--nodes=2", "--ntasks-per-node=2"), "COMPLETED")
    assert machines_of(shell) == ["alpha", "alpha", "beta", "beta"]
    assert results(shell) == [None, {"sum": 42}, 0]


@pytest.mark.parametrize("library", ["MPICH", "Open MPI"])
@pytest.mark.parametrize("mpi", ["pmi2", "pmix", "none"])
@pytest.mark.parametrize(("cluster", "nodes"), [("slurm", 1), ("slurm_of_two", 2)])
def test_under_srun(request, shell, cluster, nodes, mpi, library):
    srun = *request.getfixturevalue(cluster).words(shell), "srun", f"--nodes={nodes}", "--ntasks=4"
    shell.write("go", "")
    env = SETTINGS | as_hcrts_library("4") if library == "Open MPI" else {}
    shell.hcrt("run", "jobs.toml", before=(*srun, f"--mpi={mpi}"), env=env)
    assert len(machines_of(shell)) == 3 and len(set(machines_of(shell))) == nodes
    assert results(shell) == [None, {"sum": 42}, 0]
    assert not list(shell.path.glob(".hcrt*"))


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_signal_to_the_batch_shell_alone_checkpoints_the_run(slurm_of_two, shell, nodes):
    """That is all that scancel and preemption send it under proctrack/cgroup."""
    job = slurm_of_two.submit(shell, f"--nodes={nodes}", "--ntasks=4")
    shell.await_file("stepping")
    slurm_of_two.run("scancel", "--batch", "--signal=TERM", job)
    slurm_of_two.await_state(job, "FAILED")
    shell.write("go", "")
    shell.hcrt("resume")
    assert results(shell)[2] > 0


def test_each_machine_has_its_own_gpus(slurm_of_two, shell):
    holder = slurm_of_two.run(
        "sbatch", "--parsable", "-o/dev/null", "-walpha", "--gpus=1", "--wrap=sleep 100"
    )
    slurm_of_two.await_state(holder, "RUNNING")
    job = '[[job]]\nranks = 2\ncommand = ["sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES"]\n'
    shell.write("jobs.toml", f'{job}name = "a"\ngpus = 1\n{job}name = "b"\n')
    ours = slurm_of_two.submit(shell, "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1")
    slurm_of_two.await_state(ours, "COMPLETED")
    slurm_of_two.run("scancel", holder)
    for name in "ab":
        output = shell.hcrt("logs", name).stdout
        assert "alpha 1" in output and "beta 0" in output


def test_the_shell_of_salloc_has_the_whole_allocation(slurm_of_two, shell):
    shell.write("go", "")
    shell.write("shell", f"#!/bin/sh\necho $SLURM_STEP_ID >step\nexec {BIN}/hcrt run jobs.toml >out 2>&1\n")
    (shell.path / "shell").chmod(0o755)
    salloc = (
        *slurm_of_two.words(shell),
        f"SHELL={shell.path}/shell",
        "salloc",
        "--nodes=2",
        "--ntasks-per-node=2",
    )
    ours, terminal = os.openpty()
    try:
        subprocess.run(["setsid", "-wc", *salloc], env=ENV, stdin=terminal, stdout=terminal, stderr=terminal)
    finally:
        os.close(ours)
        os.close(terminal)
    assert shell.read("step") == "4294967290\n"
    assert machines_of(shell) == ["alpha", "alpha", "beta", "beta"], shell.read("out")


def test_scancel_checkpoints_a_launch_of_srun(slurm, shell):
    srun = *slurm.words(shell), "srun", "--mpi=pmi2", "--ntasks=4", "--job-name=doomed"
    with shell.begin("run", "jobs.toml", before=srun) as process:
        shell.await_file("stepping")
        slurm.run("scancel", "--name=doomed")
        process.communicate(timeout=60)
    shell.write("go", "")
    shell.hcrt("resume")
    assert results(shell)[2] > 0


@pytest.mark.parametrize("arguments", [[], ["-bind-to", "none"]])
def test_a_cube_inside_a_step_keeps_to_the_steps_cores(slurm_of_two, shell, arguments):
    show = "print([node['machine'] for node in cube.nodes()])"
    code = f"import hcrt\nwith hcrt.Cube(mpiexec_args={arguments}) as cube: {show}"
    since_23_11 = "HYDRA_BOOTSTRAP=slurm", "HYDRA_LAUNCHER_EXTRA_ARGS=--external-launcher"
    step = (
        "srun",
        "--nodes=1",
        "--ntasks=1",
        "--cpus-per-task=2",
        "env",
        *since_23_11,
        BIN / "python",
        "-c",
        code,
    )
    output = slurm_of_two.run("salloc", "-Q", "--nodes=2", "--ntasks-per-node=2", *step, cwd=shell.path)
    assert output == "['alpha', 'alpha']"


@pytest.mark.parametrize(("launcher", "nodes"), [("", 4), ("srun --overlap --mpi=pmi2 --ntasks=4", 3)])
def test_typed_into_the_shell_of_an_interactive_step(slurm, shell, launcher, nodes):
    shell.write("go", "")
    # The step's other tasks have no terminal, and end at once.
    typed = "sh", "-c", f'[ -t 0 ] || exit 0; {launcher} "$0" "$@"'
    srun = *slurm.words(shell), "srun", "--pty", "--mpi=pmi2", "--ntasks=4", *typed
    ours, terminal = os.openpty()
    try:
        shell.hcrt("run", "jobs.toml", before=srun, stdin=terminal, stdout=terminal)
    finally:
        os.close(ours)
        os.close(terminal)
    assert machines_of(shell) == ["alpha"] * nodes
    assert results(shell) == [None, {"sum": 42}, 0]
