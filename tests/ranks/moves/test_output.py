"""A job that is entered again prints what an undisturbed one does."""

import os
import subprocess
import sys

import pytest

import hcrt
from hcrt.schedule.records import Checkpointed
from hcrt.store import logs
from hcrt.store.rundir import RunDirectory
from tests.helpers import natural
from tests.helpers.cubes import until
from tests.helpers.moves import TIMEOUT, await_file
from tests.helpers.undisturbed import prepared

COMMAND = ["python", natural.__file__, "printing"]
LOOP = """
def step(_, i):
    open("waiting", "w").close()
    time.sleep(0.005)
hcrt.iterate(step, None, until=lambda _: os.path.exists("end"))
"""


@pytest.fixture
def plain(tmp_path):
    return subprocess.run([sys.executable, *COMMAND[1:]], cwd=tmp_path, capture_output=True, text=True)


def looping(stage, before, **options):
    job = stage.run(["python", "-c", f"import os, time, hcrt\n{before}{LOOP}"], **options)
    await_file(stage.folder / "waiting")
    stage.await_movable(job)
    return job


def test_a_move_repeats_no_line(stage, plain):
    folder = prepared(stage.folder / "job", "move")
    job = stage.run(COMMAND, cwd=folder, stdout="out")
    await_file(folder / "waiting")
    stage.await_movable(job)
    stage.cube.migrate(job)
    done = job.result(TIMEOUT)
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
    assert (folder / "out").read_text() == plain.stdout


def test_a_crash_repeats_and_loses_no_line(stage, plain):
    folder = prepared(stage.folder / "job", "crash")
    job = stage.run(COMMAND, cwd=folder, stdout="out", stderr="errors", retries=1, checkpoint_every=0.05)
    until(lambda: (folder / "waiting").exists() and stage.events(job, Checkpointed))
    os.remove(folder / "waiting")
    done = job.result(TIMEOUT)
    assert stage.record(job)["attempts"] == 2
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
    assert [(folder / name).read_text() for name in ("out", "errors")] == [plain.stdout, plain.stderr]
    last = logs.last_printed(RunDirectory(stage.cube.dir).log(job.id))
    assert last.decode() == plain.stdout.splitlines()[-1].strip()


def test_a_move_that_fails_prints_nothing(stage):
    job = looping(stage, "print('heading')\nassert not os.path.exists('waiting')")
    with pytest.raises(hcrt.Refused, match="AssertionError"):
        stage.cube.migrate(job)
    stage.touch("end")
    assert (job.result(TIMEOUT).stdout, job.result().stderr) == ("heading\n", "")


def test_an_attempt_that_fails_before_its_loop_shows_why(stage):
    before = (
        "print(os.getpid(), file=open('pid', 'w'), flush=True)\nassert not os.path.exists('broken'), 'why'"
    )
    job = looping(stage, before, retries=1, checkpoint_every=0.05)
    until(lambda: stage.events(job, Checkpointed))
    stage.touch("broken")
    os.kill(int((stage.folder / "pid").read_text()), 9)
    assert "AssertionError: why" in job.exception(TIMEOUT).stderr


def test_code_that_asks_whether_it_is_repeated_is_heard(stage):
    job = looping(stage, "print('again' if hcrt.here().resumed else 'first')")
    stage.cube.migrate(job)
    stage.touch("end")
    assert job.result(TIMEOUT).stdout == "first\nagain\n"
