"""Composes jobs of habits, runs each alone and under hcrt, and returns all that can be compared."""

import importlib
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import hcrt
from hcrt.store import logs
from tests.helpers.habits import HABITS, PORTRAIT, RACES
from tests.helpers.program import BIN

MODES = "script", "by value", "imported"
# What hcrt's manual says that a job finds.
ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}

_SOURCE = """\
import os, sys

KEPT = []

def main(folder):
    seen, rank, keep = [], 0, KEPT.append
    see = lambda *values: seen.append(repr(values))
    out = lambda name: f"{{folder}}/{{rank}}-{{name}}"
{body}
    with open(out("value"), "w") as value:
        value.write("\\n".join(seen))
    return "\\n".join(seen)

if __name__ == "__main__":
    main(sys.argv[1])
"""
_USES_MPI = "from mpi4py import MPI; comm = MPI.COMM_WORLD; rank = comm.rank"


class Plan(NamedTuple):
    habits: tuple[str, ...]
    ranks: int = 1

    @property
    def source(self):
        uses_mpi = self.ranks > 1 or any(HABITS[name].mpi for name in self.habits)
        parts = [_USES_MPI * uses_mpi, PORTRAIT, *(HABITS[name].source for name in self.habits)]
        return _SOURCE.format(body=textwrap.indent("\n".join(parts), "    "))


class Effects(NamedTuple):
    exit_code: int
    stdout: list[str]  # Its characters, sorted, since ranks and buffers interleave.
    files: dict[str, object]  # Each rank's value is among them.


def compose(seed, jobs=4):
    """Yield the plans of a seed, each with the way in which hcrt is to run it."""
    rng = random.Random(seed)
    for _ in range(jobs):
        ranks = rng.choice([1, 1, 1, 2])
        usable = {name: habit for name, habit in HABITS.items() if ranks == 1 or not habit.alone}
        names = rng.sample([name for name, habit in usable.items() if not (habit.ends or habit.library)], 3)
        for trait, chance in ("library", 0.08), ("ends", 0.15):
            if (choices := [name for name, habit in usable.items() if getattr(habit, trait)]) and (
                rng.random() < chance
            ):
                names.append(rng.choice(choices))
        if all(set(names) & group for group in RACES):
            names.pop()
        yield Plan(tuple(names), ranks), rng.choice(MODES)


class Bench:
    """A folder to run plans in. All of its jobs have the same working directory, and so share crews."""

    def __init__(self, cube, root):
        self._cube, self._root, self._count = cube, root, 0
        (root / "root").write_text("input")

    def alone(self, plan):
        script, folder = self._prepare(plan)
        launcher = [BIN / "mpiexec", "-n", str(plan.ranks)] if plan.ranks > 1 else []
        done = subprocess.run(
            [*launcher, sys.executable, script, folder],
            cwd=self._root,
            env=os.environ | ENV | {"UCX_TLS": "self,sm"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
        )
        code = done.returncode
        return Effects(128 - code if code < 0 else code, sorted(done.stdout), _read(folder))

    def under_hcrt(self, plan, mode):
        script, folder = self._prepare(plan)
        pool = self._cube.options(
            ranks=plan.ranks, cwd=self._root, on="*" if plan.ranks > 1 else "0", timeout=30
        )
        if mode == "script":
            job = pool.run([sys.executable, script, folder])
        elif mode == "imported":
            job = pool.submit(eval, f"__import__({script.stem!r}).main({str(folder)!r})")
        else:
            exec(plan.source, scope := {"__name__": "absent"})
            job = pool.submit(scope["main"], str(folder))
        error, files = job.exception(), _read(folder)  # At once: a job is over when its work is written.
        if not error and mode != "script":
            assert job.rank_results() == [files[f"{rank}-value"].decode() for rank in range(plan.ranks)]
        code = error.returncode if isinstance(error, hcrt.JobFailed) else int(bool(error))
        log = (
            logs.parse(path.read_bytes())
            if (path := Path(self._cube.dir, f"logs/{job.id}.log")).exists()
            else ()
        )
        return Effects(
            code, sorted(b"".join(line.text for line in log if line.stream == "o").decode()), files
        )

    def _prepare(self, plan):
        self._count += 1
        script, folder = self._root / f"job_{self._count}.py", self._root / f"out_{self._count}"
        script.write_text(plan.source)
        folder.mkdir()
        return script, folder


def _read(folder):
    return {"a folder" if path.is_dir() else path.name: _content(path) for path in folder.iterdir()}


def _content(path):
    if path.is_dir():
        return None  # A temporary one, whose name is random.
    if path.suffix != ".h5":
        return path.read_bytes()
    try:
        with importlib.import_module("h5py").File(path) as file:
            return file["x"][:].tolist()
    except (OSError, KeyError):
        return "unreadable"
