"""The batch script under a real Slurm, one of whose machines fails."""

import signal
from pathlib import Path

import psutil
import pytest

from hcrt.schedule.records import Launched
from tests.helpers import work
from tests.helpers.faults import journal
from tests.helpers.program import Shell, signal_all, until
from tests.helpers.slurm import slurm_on

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2", "gamma": "10.77.0.3"}
JOBS = '[[job]]\nname = "mix-{i}"\nsweep = { i = [1, 2, 3] }\nfunction = "work:mix"\n'


@pytest.mark.timeout(300)
@pytest.mark.parametrize("loss", ["off", pytest.param("processes", marks=pytest.mark.slow)])
def test_only_the_job_of_the_lost_machine_runs_again(tmp_path, tmp_path_factory, monkeypatch, loss):
    monkeypatch.chdir(tmp_path)
    shell = Shell(tmp_path)
    shell.write("jobs.toml", JOBS)
    shell.write("work.py", Path(work.__file__).read_text())
    with slurm_on(tmp_path_factory.mktemp("slurm"), ADDRESSES) as slurm:
        job = slurm.submit(
            shell, "--nodes=3", "--ntasks-per-node=1", "--export=ALL,HCRT_DIR=run,HCRT_SILENCE=6"
        )
        until(lambda: all(map(work.entries, (1, 2, 3))))
        victim = next(
            node["job"] for node in shell.json("nodes", "--dir", "run") if node["machine"] == "beta"
        )
        beta = slurm.machines["beta"]
        if loss == "off":
            beta.switch_off()
            slurm.run("scontrol", "update", "NodeName=beta", "State=DOWN", "Reason=off")
        else:
            processes = map(psutil.Process, beta.processes())
            signal_all([each for each in processes if not each.name().startswith("slurm")], signal.SIGKILL)
        until(
            lambda: (
                len(launches := journal(Launched)) > 1
                and len(launches[-1].sites) == (2 if loss == "off" else 3)
            )
        )
        shell.write("go", "")
        until(lambda: set(shell.states("--dir", "run").values()) == {"done"})
        until(
            lambda: (
                "3 done" in shell.read("out")
                and not any(
                    "python" in psutil.Process(pid).name() for pid in slurm.machines["gamma"].processes()
                )
            )
        )
        assert slurm.show(job, "RestartCnt") == "0"
    attempts = [job["attempts"] for job in shell.json("jobs", "--dir", "run")]
    assert attempts == [1 + (number == victim) for number in (1, 2, 3)]
    for steps, checksum, _ in (row["result"] for row in shell.json("export", "--dir", "run")):
        assert checksum == work.mixed(1, steps)
