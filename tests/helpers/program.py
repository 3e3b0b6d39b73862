"""Runs the installed `hcrt` program as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ENV = {name: value for name, value in os.environ.items() if name not in ("HCRT_DIR", "COLUMNS", "LINES")} | {
    "PATH": f"{BIN}:{os.environ['PATH']}"
}
TIMEOUT = 60

WORK = '''
import os, time
from pathlib import Path

import hcrt


def total(x):
    from mpi4py import MPI
    return {"sum": MPI.COMM_WORLD.allreduce(x)}


def mark(name):
    with open("marks", "a") as marks:
        print(name, file=marks)


def count():
    """Step until the file `go` appears. Return the step at which this attempt began."""
    first = {}

    def step(done, i):
        first.setdefault(hcrt.here().attempt, i)
        Path("stepping").touch()
        time.sleep(0.01)
        return os.path.exists("go")

    hcrt.iterate(step, lambda: False, until=bool)
    return first[hcrt.here().attempt]
'''


class Shell:
    """A folder to type commands in."""

    def __init__(self, path, jobs=None):
        self.path = path
        (path / "work.py").write_text(WORK)
        if jobs:
            self.write("jobs.toml", jobs)

    def write(self, name, text):
        (self.path / name).write_text(text)

    def read(self, name):
        return (self.path / name).read_text()

    @contextmanager
    def begin(self, *words, before=(), env=None, **how):
        how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | how
        argv = [*before, BIN / "hcrt", *words]
        with subprocess.Popen(
            argv,
            cwd=self.path,
            env=ENV | (env or {}),
            errors="surrogateescape",
            start_new_session=True,
            **how,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    signal_all([*family(process), process], 9)

    def hcrt(self, *words, code=0, **how):
        with self.begin(*words, **how) as process:
            return finish(process, code)

    def json(self, *words):
        return json.loads(self.hcrt(*words, "--json").stdout)

    def states(self, *words):
        return {job["name"]: job["state"] for job in self.json("jobs", *words)}

    def await_file(self, name):
        until((self.path / name).exists)

    def move(self, *words):
        return self.hcrt("migrate", *words).stdout


def finish(process, code):
    stdout, stderr = process.communicate(timeout=TIMEOUT)
    assert process.returncode == code, f"{stdout}\n{stderr}"
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return outcome


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        # A zombie's other threads may still be exiting, and hold its files and locks until then.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def all_ended(processes):
    return until(lambda: not any(is_alive(process.pid) for process in processes))
