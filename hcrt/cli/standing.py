"""`hcrt start`, `resize` and `stop`."""

import os
import signal
import sys
import time
from contextlib import closing, suppress
from multiprocessing import connection as pipes
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from hcrt.cli.common import dir_flag, dir_option, find_run, short_path
from hcrt.cli.live import ask, await_host, await_release, live_run
from hcrt.cli.settings import launch_options, make_settings, new_folder, stop_time
from hcrt.cli.summary import UNFINISHED
from hcrt.cli.supervisor import Supervisor
from hcrt.client.connection import Connection, last_words
from hcrt.client.launch import join_launch
from hcrt.client.options import as_words
from hcrt.errors import CubeLost, Refused
from hcrt.schedule.records import FORMAT, Created
from hcrt.schedule.state import counted
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import printable
from hcrt.wire.requests import Resize, Stop


@click.command()
@launch_options
@click.option("--foreground", is_flag=True, help="Stay until the cube stops, as under a launcher.")
@dir_option
def start(walltime: str | None, foreground: bool, directory: Path | None, **given: Any) -> None:
    """Start a cube that waits for jobs, and return once it is ready.

    With a --dir that holds a run, it takes that run up again, with its unfinished jobs.

    \b
    Examples:
      hcrt start -n 8 --preload scipy
      mpirun -n 9 hcrt start --foreground
    """
    joined = join_launch()
    stop_at = stop_time(walltime)
    if directory and (rundir := RunDirectory(directory)).exists():
        if rundir.is_active():
            raise rundir.in_use()
        settings = make_settings(joined, load(rundir).launch, **given)
    else:
        settings = make_settings(joined, None, **given)
        rundir = RunDirectory.create(directory or new_folder(), [Created(time.time(), FORMAT)])
    supervisor = Supervisor(replace(settings, dir=str(rundir.path)), joined=bool(joined), stop_at=stop_at)
    ready = printable(f"A cube of {counted(settings.size or 0, 'node')} is ready in {short_path(rundir)}")
    if foreground or joined:
        supervisor.run(lambda: print(ready, flush=True))
        sys.exit(UNFINISHED if _tell_stopped(rundir) else 0)
    ours, theirs = pipes.Pipe(duplex=False)
    if not (server := os.fork()):
        _serve(rundir, supervisor, theirs)
        return
    theirs.close()
    try:
        failure = ours.recv()
    except KeyboardInterrupt:
        os.kill(server, signal.SIGTERM)
        raise
    except EOFError:
        failure = CubeLost(f"the cube did not start{last_words(rundir)}")
    if failure:
        raise failure
    print(ready)


def _serve(rundir: RunDirectory, supervisor: Supervisor, starter: pipes.Connection) -> None:
    """Leave the terminal and supervise the cube. The starter hears None once it is ready, or why not."""
    os.setsid()
    with open(os.devnull) as nothing, rundir.launch_log.open("a") as log:
        for fd, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), fd)
    try:
        supervisor.run(lambda: starter.send(None))
    except (Refused, CubeLost) as error:
        with suppress(BrokenPipeError):  # It has gone, if the cube was once ready.
            starter.send(error)
        raise


@click.command()
@click.option("-n", "--size", required=True, type=click.IntRange(1), help="The number of nodes.")
@click.option(
    "--mpiexec-args", metavar="WORDS", help="The machines, as for `hcrt start`; by default, the same."
)
@dir_option
def resize(size: int, mpiexec_args: str | None, directory: Path | None) -> None:
    """Grow or shrink a live cube, while its jobs run on.

    Jobs on nodes that go are moved if they can be, and otherwise finish first.

    \b
    Examples:
      hcrt resize -n 12
      hcrt resize -n 12 --mpiexec-args "-hosts alpha:5,beta:4,gamma:4"
    """
    rundir = live_run(directory)
    ask(rundir, Resize(size, as_words(mpiexec_args or ())))
    print(printable(f"{short_path(rundir)} has {counted(size, 'node')}"))


@click.command()
@dir_option
def stop(directory: Path | None) -> None:
    """Stop a live run. Running jobs are checkpointed if they can be, and are queued again.

    \b
    Example:
      hcrt stop --dir sweep
    """
    rundir = find_run(directory, live=True)
    if not await_host(rundir):
        print(printable(f"{short_path(rundir)} is not live: there is nothing to stop"))
        return
    with closing(Connection(rundir)) as connection, suppress(CubeLost):  # The launch's end is the answer.
        connection.ask(Stop("hcrt stop"))
    await_release(rundir, supervisor_too=True)
    _tell_stopped(rundir)


def _tell_stopped(rundir: RunDirectory) -> int:
    """Say that the run has stopped, and return how many jobs it leaves unfinished."""
    left = load(rundir).unfinished
    hint = f", with {counted(left, 'job')} unfinished: hcrt resume {dir_flag(rundir)}" if left else ""
    print(printable(f"Stopped {short_path(rundir)}{hint}"))
    return left
