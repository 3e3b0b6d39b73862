"""A job that is moved and killed at random moments has the result, output and files of a plain run.

Each seed strings natural loops together. HCRT_SEEDS=100-200 runs other seeds than the few of every test run.
"""

import contextlib
import os
import random
import time

import psutil
import pytest

import hcrt
from tests.helpers import natural
from tests.helpers.undisturbed import contents, plain_run, prepared

SEEDS = range(*map(int, os.environ.get("HCRT_SEEDS", "0-3").split("-")))
PROGRAMS = [
    "generator_and_history",
    "arrays_in_place",
    "globals_and_defaults",
    "objects",
    "sets_in_their_order",
    "mapped_files",
    "open_files",
    "files_opened_in_steps",
    "several_loops",
    "counter_in_a_file",
    "updated_in_place",
    "captured_output",
    "printing",
    "installed_package",
    "rerun_in_a_clean_folder",
    "caches_and_views",
    "deleted_variables",
]
RARE = ["python_generator", "compressed", "database"]  # From each of these on, all saving is declined.
INTERRUPTIONS = 8


def kill_worker(folder):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd().startswith(str(folder)):
                process.kill()


@pytest.mark.parametrize("seed", SEEDS)
def test_moves_and_kills_change_nothing(cube, tmp_path, capfd, seed):
    draws = random.Random(seed)
    names = ",".join(draws.sample(PROGRAMS, 4) + draws.sample(RARE, draws.random() < 0.3))
    folder = prepared(tmp_path / "job")
    options = cube.options(cwd=folder, retries=INTERRUPTIONS, checkpoint_every=0.01, env={"NAP": "0.015"})
    job = options.run(["python", natural.__file__, names])
    for _ in range(INTERRUPTIONS):
        time.sleep(draws.uniform(0, 0.2))
        if draws.random() < 0.4:
            kill_worker(folder)
        else:
            with contextlib.suppress(hcrt.Refused):  # It is between attempts or loops, or has ended.
                cube.migrate(job)
    printed = job.result(60).stdout
    capfd.readouterr()  # The cube has echoed every attempt.
    record = cube.jobs()[job.id - 1]
    assert record["migrations"] + record["attempts"] > 1
    assert contents(folder) == plain_run(tmp_path / "plain", names), names
    assert printed == capfd.readouterr().out
