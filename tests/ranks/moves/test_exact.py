"""A job that is moved at random moments gives the answer that it gives unmoved."""

import pkgutil
import random
import subprocess
import sys
import time

import pytest

from hcrt.store import logs
from hcrt.store.rundir import RunDirectory
from tests.helpers.cubes import by_value
from tests.helpers.moves import TIMEOUT
from tests.helpers.paths import ROOT
from tests.helpers.program import BIN

by_value(__name__)

SCRIPT = str(ROOT / "tests/helpers/variants.py")
VARIANTS = ["drifting", "talking", "two_loops", "seeded", "unseeded", "sets"]
FACES = ["0**", "1**", "*0*", "*1*", "**0", "**1"]  # Each overlaps four of the other five.


def call(variant, steps):
    return pkgutil.resolve_name("tests.helpers.variants:result")(variant, steps)


def start(stage, kind, variant, steps, folder):
    if kind == "function":
        return stage.submit(FACES[0], call, variant, steps, cwd=folder)
    return stage.run(["python", SCRIPT, variant, str(steps)], ranks=4, on=FACES[0], cwd=folder)


def hurry(folder):
    folder.mkdir(exist_ok=True)
    for name in ("first", "second"):
        (folder / name).touch()


def results(job):
    return [getattr(value, "stdout", value).strip() for value in job.rank_results(TIMEOUT)]


@pytest.mark.parametrize("moves", [2, pytest.param(50, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
@pytest.mark.parametrize("kind", ["function", "script"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_moves_change_no_bit_and_repeat_no_step(stage, variant, kind, moves):
    draws, steps, place = random.Random(variant + kind), 200 + 30 * moves, FACES[0]
    job = start(stage, kind, variant, steps, stage.folder)
    stage.await_movable(job)
    for move in range(moves):
        if variant == "two_loops" and move == moves // 2:
            stage.touch("first")
        time.sleep(draws.uniform(0, 0.03))
        place = draws.choice([face for face in FACES if face != place])
        stage.cube.migrate(job, place)
    hurry(stage.folder)
    moved = results(job)

    hurry(stage.folder / "unmoved")
    assert moved == results(start(stage, "function", variant, steps, stage.folder / "unmoved"))
    assert (stage.record(job)["migrations"], stage.record(job)["attempts"]) == (moves, 1)
    loops, numbers = ["first", "second"][: 1 + (variant == "two_loops")], list(map(str, range(steps)))
    log = list(logs.parse(RunDirectory(stage.cube.dir).log(job.id).read_bytes()))
    for rank in range(4):
        for name in loops:
            assert (stage.folder / f"{name}-steps-{rank}").read_text().split() == numbers
        printed = b"".join(line.text for line in log if (line.rank, line.stream) == (rank, "e"))
        assert printed.decode().split() == numbers * len(loops)


@pytest.mark.parametrize(("launcher", "ranks"), [([], 1), ([BIN / "mpiexec", "-n", "2"], 2)])
def test_outside_hcrt_iterate_is_just_a_loop(stage, launcher, ranks):
    hurry(stage.folder)
    argv = [*launcher, sys.executable, SCRIPT, "two_loops", "20"]
    plain = subprocess.run(argv, cwd=stage.folder, capture_output=True, text=True, timeout=TIMEOUT)
    assert plain.returncode == 0, plain.stderr
    inside = results(stage.submit(ranks, call, "two_loops", 20, cwd=stage.folder))
    assert [result in plain.stdout for result in inside] == [True] * ranks
