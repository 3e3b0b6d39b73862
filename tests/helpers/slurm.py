"""A real Slurm on test machines. It needs Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import shutil
import stat
import subprocess
from contextlib import contextmanager

import pytest

from tests.helpers.machines import Machines, can_make_machines
from tests.helpers.program import ENV, until
from tests.helpers.scripts import LAUNCH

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
TmpFS={folder}/spool-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
LaunchParameters=use_interactive_step
GresTypes=gpu
NodeName={names} NodeAddr={addresses} CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder, machine):
        self.env = ENV | {"SLURM_CONF": str(folder / "slurm.conf")}
        self.machine = machine

    def words(self, shell):
        """What goes before a command that is typed on the first machine."""
        return *self.machine.enter, "env", "-C", shell.path, f"SLURM_CONF={self.env['SLURM_CONF']}"

    def run(self, *argv, cwd="/"):
        argv = [*self.machine.enter, "env", "-C", cwd, *argv]
        return subprocess.run(argv, env=self.env, stdout=subprocess.PIPE, text=True).stdout.strip()

    def submit(self, shell, *options):
        script = LAUNCH / "slurm.sbatch", "jobs.toml"
        return self.run("sbatch", "--parsable", "--output=out", *options, *script, cwd=shell.path)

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
    for number in range(2):  # Slurm asks no more of a GPU than a device file.
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR, os.stat(os.devnull).st_rdev)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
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
        slurm.machines = machines
        yield slurm
