"""Runs trials, each in new processes, an empty folder and a network namespace with loopback only."""

import compileall
import contextlib
import functools
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import click
import psutil

import hcrt
from hcrt.wire.system import adopt_orphans
from suite.trial import BIN

_ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_ENVIRONMENT = {
    "PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin",
    "PYTHONPATH": str(Path(__file__).parent.parent),
}


class TrialFailed(Exception):
    pass


def options(names, repeats):
    """Make a function the command of a benchmark that has these measurements."""

    def decorate(main):
        @click.command(help=main.__doc__, epilog=f"Names: {', '.join(names)}.")
        @click.argument("chosen", metavar="[NAME]...", nargs=-1, type=click.Choice(list(names)))
        @click.option("--repeats", type=click.IntRange(1), default=repeats, show_default=True)
        @click.option(
            "--scale",
            type=click.FloatRange(0, min_open=True),
            default=1.0,
            help="Multiplies counts and durations; 0.1 is enough to see that all works.",
        )
        def command(chosen, repeats, scale):
            # As pip does for every peer, and does not for an editable hcrt.
            for package in (hcrt.__file__, __file__):
                compileall.compile_dir(Path(package).parent, quiet=1)
            adopt_orphans()
            print(_setting(), f"Medians of {repeats}, at scale {scale:g}.", flush=True)
            sys.exit(0 if main(chosen or list(names), repeats, scale) else 1)

        return command

    return decorate


@functools.cache
def can_isolate():
    with contextlib.suppress(OSError):
        return not subprocess.run([*_ISOLATE, "true"], env=_ENVIRONMENT, capture_output=True).returncode
    return False


def run_trial(command, name, args, scale, env, timeout):
    """Start a program that calls `trial.serve`, and return the value of its function of that name."""
    with tempfile.TemporaryDirectory(prefix="hcrt-bench-") as folder, tempfile.TemporaryFile() as output:
        command = [*_ISOLATE, *command] if can_isolate() else command
        order = {
            "name": name,
            "args": args,
            "scale": scale,
            "harness": os.getpid(),
            "started": time.monotonic(),
        }
        env = env | dict(os.environ) | _ENVIRONMENT | {"BENCH_ORDER": json.dumps(order)}
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            ending = f"exit code {process.wait(timeout)}"
        except subprocess.TimeoutExpired:
            ending = f"no end in {timeout:.0f} s"
        finally:
            _kill_all(process)
        figure = Path(folder, "figure.json")
        if process.returncode or not figure.exists():
            output.seek(0)
            print(output.read()[-3000:].decode(errors="replace"), file=sys.stderr)
            raise TrialFailed(ending)
        return json.loads(figure.read_text())


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values):
    return f"({figure(min(values))} to {figure(max(values))})" if len(values) > 1 else ""


def _kill_all(trial):
    """End a trial, and whatever it has left running, which would slow the next."""
    trial.kill()
    trial.wait()
    left = psutil.Process().children(recursive=True)
    for child in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(left, timeout=5)


def _setting():
    versions = [f"Python {platform.python_version()}"]
    for package in ("hcrt", "mpich", "mpi4py", "numpy", "executorlib", "charm4py", "hyperqueue", "parsl"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    return f"{', '.join(versions)}.\n{cores} cores ({platform.machine()}), with a load of {load:.1f}."
