"""A job that is moved, killed or stopped ends with the result and the files of an undisturbed run.

Either all that it needs is carried over, or it is not entered again, for a reason that names the cause.
"""

import gzip
import json
import os
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import h5py
import pytest

import hcrt
from hcrt.schedule.records import Checkpointed, Noted, Requeued
from tests.helpers import natural
from tests.helpers.cubes import by_value, until
from tests.helpers.moves import TIMEOUT, await_file
from tests.helpers.program import Shell, finish
from tests.helpers.undisturbed import contents, plain_run, prepared

by_value(__name__)

CARRIED = [
    "generator_and_history",
    "arrays_in_place",
    "globals_and_defaults",
    "objects",
    "sets_in_their_order",
    "clock_and_chance",
    "values_in_the_expression",
    "deleted_variables",
    "changing_input",
    "scientific_libraries",
    "mapped_files",
    "open_files",
    "files_opened_in_steps",
    "passing_files",
    "logging_and_reading",
    "several_loops",
    "ranks_together",
    "counter_in_a_file",
    "late_counter_in_a_file",
    "steps_that_look_at_files",
    "used_up_and_rotated",
    "updated_in_place",
    "timed_folder",
    "pool_that_writes",
    "caches_and_views",
    "settings_of_libraries",
    "installed_package",
    "hdf5_in_steps",
    "hdf5_between_loops",
    "input_made_once",
    "captured_output",
    "resized_and_set_on_a_module",
    "saved_in_the_background",
    *(
        pytest.param(name, marks=pytest.mark.skipif(not find_spec(library), reason=f"needs {library}"))
        for name, library in {"tensors_and_optimiser": "torch", "compiled_draws": "numba"}.items()
    ),
]
DECLINED = {
    "python_generator": "`squares`",
    "writer_thread": "thread that is running `collect`",
    "compressed": r"out\.[gx]z",
    "hdf5": r"out\.h5",
    "handler_in_a_step": "logger `natural`",
    "netcdf_before_the_loop": "`Dataset`",
    "database": r"out\.db",
    "database_before_the_loop": r"runs\.db before its loop",
    "finished_stages_are_skipped": "another `stage`",
    "counted_by_id": "`id` of an object in `counts`",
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


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Return what a program leaves when plain Python runs it."""
    left = {}

    def run(name):
        if name not in left:
            left[name] = plain_run(tmp_path_factory.mktemp(name) / "plain", name, ranks_of(name))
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


def crash(stage, name, when, **options):
    job, folder = start(stage, name, "crash", retries=1, checkpoint_every=0.05, **options)
    until(lambda: (job.done() and [job.result()]) or ((folder / "waiting").exists() and when(job)))
    os.remove(folder / "waiting")
    job.result(TIMEOUT)
    return job, folder


def restarts(stage, job):
    return [record.reason for record in stage.events(job, Requeued) if "starts over" in record.reason]


@pytest.mark.parametrize("name", CARRIED)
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


def test_what_cannot_be_undone_after_a_checkpoint_makes_a_job_start_over(stage, undisturbed):
    job, folder = crash(stage, "late_program", lambda job: stage.events(job, Checkpointed))
    assert contents(folder) == undisturbed("late_program")
    assert "runs `/bin/sh` in its loop" in restarts(stage, job)[0]


def test_a_job_that_skips_finished_stages_starts_over(stage, undisturbed):
    _, folder = crash(stage, "finished_stages_are_skipped", lambda job: stage.events(job, Checkpointed))
    assert contents(folder) == undisturbed("finished_stages_are_skipped")


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("reading_input", ("0", [str(i + 1) for i in range(natural.STEPS)])),
        ("a_loop_for_each_line", ("1\n", natural.STEPS)),
    ],
)
def test_a_job_reads_on_in_its_input(stage, name, result):
    (stage.folder / "in").write_text("".join(f"{i}\n" for i in range(99)))
    job, folder = crash(stage, name, lambda job: stage.events(job, Checkpointed), stdin="../in")
    assert ((folder / "result-0").read_text(), restarts(stage, job)) == (repr(result), [])


def test_a_job_moves_from_a_crew_in_which_earlier_jobs_have_imported_libraries(stage, undisturbed):
    stage.submit("000", lambda: [__import__(name).__name__ for name in ("pandas", "h5py", "tqdm")]).result(
        TIMEOUT
    )
    job = stage.submit("000", call, "captured_output", cwd=(folder := prepared(stage.folder / "job", "move")))
    await_file(folder / "waiting")
    stage.await_movable(job)
    stage.cube.migrate(job)
    job.result(TIMEOUT)
    assert contents(folder) == undisturbed("captured_output")


def test_an_obstacle_is_shown_before_any_checkpoint_is_due(stage):
    for name in ("python_generator", "hdf5", "other_program"):
        job = stage.submit(1, call, name, cwd=prepared(stage.folder / name, "move"))
        until(lambda job=job, name=name: re.search(DECLINED[name], stage.record(job)["reason"]))


@pytest.mark.parametrize("name", ["open_files", "files_opened_in_steps", "mapped_files", "timed_folder"])
def test_a_move_that_is_given_up_leaves_the_files_unharmed(stage, undisturbed, name):
    def job():
        if os.environ["HCRT_RESUMED"] == "1":  # It does all that comes before its loop, and dies there.
            hcrt.iterate = lambda *_: os._exit(3)
        call(name)

    folder = prepared(stage.folder / "job", "move")
    doomed = stage.submit(1, job, cwd=folder)
    await_file(folder / "waiting")
    stage.await_movable(doomed)
    with pytest.raises(hcrt.Refused, match="entered again, rank 0 exited with code 3"):
        stage.cube.migrate(doomed)
    doomed.result(TIMEOUT)
    assert contents(folder) == undisturbed(name)


def test_lines_of_another_job_in_the_same_file_are_never_cut(stage):
    def job(word, crashes):
        def step(_, i):
            with open("shared", "a") as file:
                print(word, i, file=file)
            if crashes and i == 2 and hcrt.here().attempt == 1:
                Path("waiting").touch()
                await_file("die")
                os._exit(1)

        hcrt.iterate(step, None, 5)

    crashing = stage.submit(1, job, "first", True, cwd=stage.folder, retries=1)
    await_file(stage.folder / "waiting")
    stage.submit(1, job, "second", False, cwd=stage.folder).result(TIMEOUT)
    stage.touch("die")
    crashing.result(TIMEOUT)
    lines = (stage.folder / "shared").read_text().splitlines()
    assert set(lines) == {f"{word} {i}" for word in ("first", "second") for i in range(5)}


def stopped(shell, folder, script, names):
    """Run each program as a job in a folder of its own, and stop the run when all are half-way."""
    for name in names:
        prepared(folder / name, "stop")
    tables = (
        f'[[job]]\nname = "{name}"\ncwd = "{name}"\ncommand = {json.dumps(["python", str(script), name])}\n'
        for name in names
    )
    shell.write("jobs.toml", "".join(tables))
    with shell.begin("run", "jobs.toml", "-n", "4", "--dir", "d") as process:
        for name in names:
            shell.await_file(f"{name}/waiting")
        shell.hcrt("stop", "--dir", "d")
        finish(process, 3)


def test_a_stop_closes_files_and_a_resume_finishes_them(tmp_path, undisturbed):
    shell, names = Shell(tmp_path), ["open_files", "hdf5", "left_to_the_exit", "generator_and_history"]
    stopped(shell, tmp_path, natural.__file__, names)
    so_far = [str(i) for i in range(natural.SAVED_AT)]
    assert (tmp_path / "open_files/text").read_text().endswith("é 4\nend\n")
    with h5py.File(tmp_path / "hdf5/out.h5") as file:
        assert list(file) == so_far
    with h5py.File(tmp_path / "left_to_the_exit/never-closed.h5") as file:
        assert list(file.attrs) == so_far
    assert gzip.decompress((tmp_path / "left_to_the_exit/out.gz").read_bytes()).decode().split() == so_far
    assert (tmp_path / "left_to_the_exit/exit handler").exists()
    reasons = {job["name"]: job["reason"] for job in shell.json("jobs", "--dir", "d")}
    assert "starts over" in reasons["hdf5"] and "out.h5" in reasons["hdf5"]
    assert "starts over" not in reasons["open_files"]

    shell.hcrt("resume", "--dir", "d")
    for name in ("open_files", "hdf5", "generator_and_history"):
        assert contents(tmp_path / name) == undisturbed(name)


def test_a_job_starts_over_if_its_code_or_its_output_has_changed(tmp_path):
    shell, script = Shell(tmp_path), tmp_path / "script.py"
    source = Path(natural.__file__).read_text()
    script.write_text(source)
    stopped(shell, tmp_path, script, ["generator_and_history", "open_files"])
    script.write_text(source.replace("default_rng(1)", "default_rng(7)"))
    os.remove(tmp_path / "open_files/binary")
    shell.hcrt("resume", "--dir", "d")
    journal = shell.read("d/journal.jsonl")
    assert (
        "script.py, which has been edited since" in journal and "binary, which has changed since" in journal
    )
    for name in ("generator_and_history", "open_files"):
        assert contents(tmp_path / name) == plain_run(tmp_path / f"plain-{name}", name, script=script)
