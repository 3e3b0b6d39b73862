"""The scripts for PBS and LSF, given the variables and the answers that those systems document."""

import pytest

from tests.helpers.program import BIN, Shell, finish
from tests.helpers.scripts import LAUNCH

JOBS = '[[job]]\nfunction = "work:total"\nranks = 5\nkwargs = { x = 2 }\n'


@pytest.mark.parametrize(
    ("script", "variables", "query", "answer", "run"),
    [
        (
            "pbs.qsub",
            {
                "PBS_JOBID": "17.server",
                "PBS_NODEFILE": "nodes",
                "PBS_O_WORKDIR": ".",
                "HCRT_RUN": "jobs.toml",
            },
            "qstat",
            "Job Id: 17.server\n    Resource_List.ncpus = 5\n    Resource_List.walltime = 04:00:00\n",
            "--dir hcrt-runs/pbs-17 --walltime 04:00:00",
        ),
        (
            "lsf.bsub",
            {"LSB_JOBID": "17", "LSB_JOBINDEX": "0", "LSB_MCPU_HOSTS": "alpha 3 beta 2"},
            "bjobs",
            "3:09 L\n",
            "--dir hcrt-runs/lsf-17 --walltime 11341",
        ),
    ],
    ids=["PBS", "LSF"],
)
def test_the_script_fills_its_machines(tmp_path, machines, script, variables, query, answer, run):
    shell = Shell(tmp_path)
    shell.write("jobs.toml", JOBS)
    shell.write("nodes", "alpha\nalpha\nalpha\nbeta\nbeta\n")
    for name, text in {
        query: f"printf '{answer}'",
        "hcrt": f'echo "$@" >words; exec {BIN}/hcrt "$@"',
    }.items():
        shell.write(name, f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = variables | {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(machines.ssh)}
    start = f'cd {tmp_path} && PATH={tmp_path}:$PATH exec {LAUNCH / script} "$@"'
    with shell.begin("jobs.toml", before=(*machines["alpha"].enter, "sh", "-c", start), env=env) as process:
        finish(process, 0)
    assert shell.read("words") == f"run {run} jobs.toml\n"
    assert sorted(node["machine"] for node in shell.json("nodes")) == ["alpha"] * 3 + ["beta"] * 2
    assert shell.json("export")[0]["result"] == {"sum": 10}
