"""A job that is moved, killed or stopped ends with the result and the files of an undisturbed run.

Either all that it needs is carried over, or it is not entered again, for a reason that names the cause.
"""

import os
import pkgutil
import subprocess
import sys

import pytest

import hcrt
from hcrt.schedule.records import Checkpointed, Noted, Requeued
from tests.helpers import natural
from tests.helpers.cubes import by_value, until
from tests.helpers.moves import TIMEOUT
from tests.helpers.program import BIN

by_value(__name__)

CARRIED = [
    "generator_and_history",
    "arrays_in_place",
    "globals_and_defaults",
    "objects",
    "clock_and_chance",
    "changing_input",
    "scientific_libraries",
    "mapped_files",
    "open_files",
    "files_opened_in_steps",
    "logging_and_reading",
    "several_loops",
    "ranks_together",
]
DECLINED = {
    "python_generator": "`squares`",
    "compressed": r"out\.[gx]z",
    "hdf5": r"out\.h5",
    "hdf5_in_steps": "`h5`",
    "database": r"out\.db",
    "c_library": "`libc",
    "other_program": "`/bin/sh`",
    "temporary_folder": "temporary folder /",
}


def call(name):
    result = pkgutil.resolve_name("tests.helpers.natural:result")(name)
    with open(f"result-{hcrt.here().rank}", "w") as file:
        file.write(result)


def ranks_of(name):
    return 2 if name == "ranks_together" else 1


def prepared(folder, *signs):
    folder.mkdir()
    (folder / "appended").write_text("from before\n")
    for sign in signs:
        (folder / sign).touch()
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in natural.SIGNS)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Return what a program leaves when plain Python runs it."""
    left = {}

    def run(name):
        if name not in left:
            folder = prepared(tmp_path_factory.mktemp(name) / "plain")
            launcher = [BIN / "mpiexec", "-n", "2"] if ranks_of(name) > 1 else []
            subprocess.run([*launcher, sys.executable, natural.__file__, name], cwd=folder, check=True)
            left[name] = contents(folder)
        return left[name]

    return run


def start(stage, name, sign, **options):
    """Start a function for a move and a script for a crash, and return the job once it waits for that."""
    folder = prepared(stage.folder / "job", sign)
    if sign == "move":
        job = stage.submit(ranks_of(name), call, name, cwd=folder, **options)
    else:
        job = stage.run(["python", natural.__file__, name], ranks=ranks_of(name), cwd=folder, **options)
    return job, folder


def move(stage, name):
    job, folder = start(stage, name, "move")
    until(lambda: (folder / "waiting").exists() or (job.done() and [job.result()]))
    stage.await_movable(job)
    return job, folder


def crash(stage, name, when):
    job, folder = start(stage, name, "crash", retries=1, checkpoint_every=0.05)
    until(lambda: (job.done() and [job.result()]) or ((folder / "waiting").exists() and when(job)))
    os.remove(folder / "waiting")
    job.result(TIMEOUT)
    return job, folder


def restarts(stage, job):
    return [record.reason for record in stage.events(job, Requeued) if "starts over" in record.reason]


@pytest.mark.parametrize("name", [*CARRIED, "counter_in_a_file"])
def test_a_move_changes_nothing(stage, undisturbed, name):
    job, folder = move(stage, name)
    stage.cube.migrate(job)
    job.result(TIMEOUT)
    assert contents(folder) == undisturbed(name)


@pytest.mark.parametrize("name", CARRIED)
def test_a_crash_after_a_checkpoint_changes_nothing(stage, undisturbed, name):
    job, folder = crash(stage, name, lambda job: stage.events(job, Checkpointed))
    assert contents(folder) == undisturbed(name)
    assert (stage.record(job)["attempts"], restarts(stage, job)) == (2, [])


@pytest.mark.parametrize(("name", "cause"), DECLINED.items())
def test_a_move_is_declined_and_the_cause_named(stage, undisturbed, name, cause):
    job, folder = move(stage, name)
    with pytest.raises(hcrt.Refused, match=cause):
        stage.cube.migrate(job)
    job.result(TIMEOUT)
    assert contents(folder) == undisturbed(name)


@pytest.mark.parametrize("name", ["python_generator", "compressed", "hdf5"])
def test_after_a_declined_checkpoint_a_job_starts_over(stage, undisturbed, name):
    _, folder = crash(stage, name, lambda job: stage.events(job, Noted))
    assert contents(folder) == undisturbed(name)
