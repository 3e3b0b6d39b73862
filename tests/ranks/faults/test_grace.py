"""A job that is ended through no fault of its own gets its `grace` to save what it can."""

import os
import signal
import time
from pathlib import Path

import pytest

import hcrt
from hcrt.schedule.records import Checkpointed
from tests.helpers.cubes import by_value, record
from tests.helpers.faults import doomed_cube, journal
from tests.helpers.program import TIMEOUT, Shell, until

by_value(__name__)

# It takes longer over its restart file than a failed job is given. Its wrapper ends at once.
SOLVER = """trap 'sleep 1; echo saved > $1.restart; exit 0' TERM
touch $1.ready
while true; do sleep 0.05; done
"""


def solver(name):
    Path("solver.sh").write_text(SOLVER)
    return ["sh", "-c", f"sh solver.sh {name} > /dev/null 2>&1; true"]


def give_up_on_sigterm():
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
    Path("function.ready").touch()
    while not caught:
        time.sleep(0.01)
    return "half an answer"


def test_grace_at_a_time_limit_and_a_cancel_but_not_after_a_failure():
    with doomed_cube(7) as cube:
        limited = cube.options(timeout=1.5, grace="1m")
        late, function = limited.run(solver("late")), limited.submit(give_up_on_sigterm)
        cancelled, hurried = cube.run(solver("cancelled")), cube.options(grace=0).run(solver("hurried"))
        fails = "[ $HCRT_RANK = 0 ] && exec sh solver.sh failed; until ls failed.ready; do :; done; false"
        failed = cube.options(ranks=2, grace="1m").run(["sh", "-c", fails])
        until(lambda: os.path.exists("cancelled.ready") and os.path.exists("hurried.ready"))
        assert cancelled.kill() and hurried.kill()
        for job in (late, function):
            assert isinstance(job.exception(30), hcrt.JobTimeout)
        assert failed.exception(30) and record(cube, failed)["state"] == "failed"
        cube.options(ranks=7).run(["true"]).result(TIMEOUT)
    assert sorted(path.stem for path in Path().glob("*.restart")) == ["cancelled", "late"]


def test_grace_at_the_walltime(folder):
    shell = Shell(folder)
    shell.write("jobs.toml", f"[[job]]\ncommand = {solver('long')}\ngrace = '10m'\n")
    shell.hcrt("run", "jobs.toml", "-n", "1", "--dir", "run", "--walltime", "8", code=3)
    assert shell.read("long.restart") == "saved\n"


LOOP = """
import os, time, hcrt
open("input").close()
def step(total, i):
    time.sleep(0.01)
    if os.path.exists("fail") and os.path.exists("run/checkpoints/1/2.checkpoint"):
        raise ValueError
    return total + i
hcrt.iterate(step, 0, until=lambda _: not os.path.exists("fail"))
open("resumed", "w").write(str(hcrt.here().resumed))
"""


@pytest.mark.parametrize(("words", "resumed"), [([], "True"), (["--restart"], "False")])
def test_checkpoints_outlast_any_failure_until_a_restart(folder, words, resumed):
    shell = Shell(folder)
    shell.write("jobs.toml", "[[job]]\ncommand = 'python loop.py'\ncheckpoint_every = 0.01\n")
    for name, text in {"loop.py": LOOP, "input": "", "fail": ""}.items():
        shell.write(name, text)
    shell.hcrt("run", "jobs.toml", "-n", "1", "--dir", "run", code=1)
    assert journal(Checkpointed)
    os.unlink("fail")
    os.rename("input", "unmounted")
    shell.hcrt("resume", "--failed", "--dir", "run", code=1)
    os.rename("unmounted", "input")
    assert "--failed" in shell.hcrt("resume", "--restart", "--dir", "run", code=2).stderr
    shell.hcrt("resume", "--failed", *words, "--dir", "run")
    assert shell.read("resumed") == resumed
