"""A real Slurm on test machines. It needs Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.program import BIN, ENV, Desk, until
from tests.clusters.machines import Machines, can_make_machines
from tests.clusters.scripts import LAUNCH

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=alpha({address})
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
NodeName={names} NodeAddr={addresses} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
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


class Slurm:
    def __init__(self, folder, machine):
        self.env = ENV | {"SLURM_CONF": str(folder / "slurm.conf")}
        self.machine = machine

    def words(self, desk):
        """What goes before a command that is typed on the first machine."""
        return *self.machine.enter, "env", "-C", desk.path, f"SLURM_CONF={self.env['SLURM_CONF']}"

    def run(self, *argv, cwd="/"):
        argv = [*self.machine.enter, "env", "-C", cwd, *argv]
        return subprocess.run(argv, env=self.env, stdout=subprocess.PIPE, text=True).stdout.strip()

    def submit(self, desk, *options):
        script = LAUNCH / "slurm.sbatch", "jobs.toml"
        return self.run("sbatch", "--parsable", "--output=out", *options, *script, cwd=desk.path)

    def show(self, job, field):
        return self.run("squeue", "--noheader", "--states=all", "--jobs", job, f"--Format={field}")

    def await_state(self, job, state):
        until(lambda: self.show(job, "State") == state)


@contextmanager
def slurm_on(folder, addresses):
    if not (can_make_machines() and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged")))):
        pytest.skip("it needs Slurm, munge, and the right to make namespaces")
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(
            folder=folder,
            address=addresses["alpha"],
            names=",".join(addresses),
            addresses=",".join(addresses.values()),
        )
    )
    (folder / "key").write_bytes(os.urandom(32))
    (folder / "key").chmod(0o600)
    with Machines(folder, tuple(addresses)) as machines:
        slurm = Slurm(folder, machines["alpha"])
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("log", "pid", "seed"))
        slurm.run("munged", "--force", f"--socket={folder}/munge", f"--key-file={folder}/key", *files)
        slurm.run("slurmctld")
        for machine in machines:
            Slurm(folder, machine).run("slurmd")
        until(lambda: slurm.run("sinfo", "--noheader", "--format=%T %D") == f"idle {len(addresses)}")
        yield slurm


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_on(tmp_path_factory.mktemp("slurm"), {"alpha": "127.0.0.1"}) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def slurm_of_two(tmp_path_factory):
    with slurm_on(tmp_path_factory.mktemp("slurm"), {"alpha": "10.77.0.1", "beta": "10.77.0.2"}) as slurm:
        yield slurm


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    desk.write("jobs.toml", JOBS)
    return desk


def machines_of(desk):
    return sorted(node["machine"] for node in desk.json("nodes"))


def results(desk):
    return [row["result"] for row in desk.json("export")]


def test_the_script_requeues_itself_at_the_time_limit_until_the_work_is_done(slurm, desk):
    job = slurm.submit(desk, "--ntasks=4", "--time=1")
    desk.await_file("stepping")
    assert machines_of(desk) == ["alpha"] * 4
    slurm.await_state(job, "PENDING")
    assert "walltime" in desk.read("out")
    desk.write("go", "")
    slurm.await_state(job, "COMPLETED")
    assert slurm.show(job, "RestartCnt") == "1"
    assert desk.read("marks") == "first\n"
    _, total, first_step = results(desk)
    assert total == {"sum": 42} and first_step > 0


def test_a_cancelled_script_stays_cancelled_and_a_new_one_goes_on_in_a_larger_allocation(slurm, desk):
    job = slurm.submit(desk, "--ntasks=3")
    desk.await_file("stepping")
    slurm.run("scancel", job)
    slurm.await_state(job, "CANCELLED")
    assert desk.states() == {"first": "done", "total": "done", "count": "queued"}
    desk.write("go", "")
    job = slurm.submit(
        desk, "--ntasks=2", "--cpus-per-task=2", f"--export=ALL,HCRT_DIR=hcrt-runs/slurm-{job}"
    )
    slurm.await_state(job, "COMPLETED")
    assert machines_of(desk) == ["alpha"] * 4
    assert desk.read("marks") == "first\n"
    assert results(desk)[2] > 0


def test_the_script_spans_the_machines_of_its_allocation(slurm_of_two, desk):
    desk.write("go", "")
    slurm_of_two.await_state(slurm_of_two.submit(desk, "--nodes=2", "--ntasks-per-node=2"), "COMPLETED")
    assert machines_of(desk) == ["alpha", "alpha", "beta", "beta"]
    assert results(desk) == [None, {"sum": 42}, 0]


@pytest.mark.parametrize(("cluster", "nodes"), [("slurm", 1), ("slurm_of_two", 2)])
def test_under_srun(request, desk, cluster, nodes):
    srun = *request.getfixturevalue(cluster).words(desk), "srun", f"--nodes={nodes}", "--ntasks=4"
    desk.write("go", "")
    assert "srun --mpi=pmi2" in desk.hcrt("run", "jobs.toml", before=(*srun, "--mpi=none"), code=2).stderr
    desk.hcrt("run", "jobs.toml", before=(*srun, "--mpi=pmi2"))
    assert len(machines_of(desk)) == 3 and len(set(machines_of(desk))) == nodes
    assert results(desk) == [None, {"sum": 42}, 0]


def test_scancel_checkpoints_a_launch_of_srun(slurm, desk):
    srun = *slurm.words(desk), "srun", "--mpi=pmi2", "--ntasks=4", "--job-name=doomed"
    with desk.begin("run", "jobs.toml", before=srun) as process:
        desk.await_file("stepping")
        slurm.run("scancel", "--name=doomed")
        process.communicate(timeout=60)
    desk.write("go", "")
    desk.hcrt("resume")
    assert results(desk)[2] > 0


def test_a_cube_inside_a_step_keeps_to_the_steps_cores(slurm_of_two, desk):
    code = "import hcrt\nwith hcrt.Cube() as cube: print(sorted(node['machine'] for node in cube.nodes()))"
    step = "srun", "--nodes=1", "--ntasks=1", "--cpus-per-task=2", BIN / "python", "-c", code
    output = slurm_of_two.run("salloc", "-Q", "--nodes=2", "--ntasks-per-node=2", *step, cwd=desk.path)
    assert output == "['alpha', 'alpha']"


@pytest.mark.parametrize(("launcher", "nodes"), [("", 4), ("srun --overlap --mpi=pmi2 --ntasks=4", 3)])
def test_typed_into_the_shell_of_an_interactive_step(slurm, desk, launcher, nodes):
    desk.write("go", "")
    # The step's other tasks have no terminal, and end at once.
    shell = "sh", "-c", f'[ -t 0 ] || exit 0; {launcher} "$0" "$@"'
    srun = *slurm.words(desk), "srun", "--pty", "--mpi=pmi2", "--ntasks=4", *shell
    ours, terminal = os.openpty()
    try:
        desk.hcrt("run", "jobs.toml", before=srun, stdin=terminal, stdout=terminal)
    finally:
        os.close(ours)
        os.close(terminal)
    assert machines_of(desk) == ["alpha"] * nodes
    assert results(desk) == [None, {"sum": 42}, 0]
