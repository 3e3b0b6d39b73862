"""`hcrt run` and `hcrt resume`."""

import gc
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from hcrt.cli.common import complain, dir_option, find_run, short_path
from hcrt.cli.live import await_host, await_release
from hcrt.cli.progress import Progress
from hcrt.cli.revising import IdleRun, mention_earlier_run, revise_live, tell
from hcrt.cli.settings import launch_options, make_settings, new_folder, stop_time
from hcrt.cli.summary import SOME_FAILED, conclude
from hcrt.cli.supervisor import Supervisor
from hcrt.client.connection import await_stopping_host
from hcrt.client.entry import Planned
from hcrt.client.jobfile import JobFile
from hcrt.client.launch import join_launch
from hcrt.client.revision import Revision
from hcrt.errors import CubeLost
from hcrt.schedule.records import Command, Options
from hcrt.schedule.state import counted
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import printable
from hcrt.wire.requests import TOO_MANY_FAILURES, Settings

_REOPENED = ("failed", "timeout", "skipped")
_max_failures = click.option(
    "--max-failures", metavar="N", type=click.IntRange(1), help="Start nothing more once N jobs have failed."
)


@click.command()
@click.argument("path", metavar="JOBS.toml", type=click.Path(readable=False, path_type=Path))
@launch_options
@_max_failures
@click.option("--dry-run", is_flag=True, help="List what would run, and why; write and run nothing.")
@dir_option
def run(
    path: Path,
    walltime: str | None,
    max_failures: int | None,
    dry_run: bool,
    directory: Path | None,
    **given: Any,
) -> None:
    """Run the jobs of a job file.

    Exits with 0 if all are done, 1 if a job failed, 2 for bad input, and 3 if it stopped unfinished. With a
    --dir that holds a run of this file, live or not, it runs only what is unfinished, new or changed.

    \b
    Examples:
      hcrt run jobs.toml -n 8
      mpirun -n 9 hcrt run jobs.toml --dir sweep --walltime 2h
    """
    joined = join_launch()
    stop_at = stop_time(walltime)
    rundir = RunDirectory(directory) if directory and RunDirectory(directory).exists() else None
    with _without_collections():
        job_file = JobFile(path)
        if rundir and dry_run:
            return _list_changes(Revision(job_file, load(rundir), short_path(rundir)))
        if rundir and not joined and _revised_live(rundir, job_file):
            sys.exit(_attend(rundir))
        idle = IdleRun(rundir) if rundir else None
        settings = make_settings(joined, idle.state.launch if idle else None, **given)
        settings = replace(settings, max_failures=max_failures or 0)
        if idle:
            revision = Revision(job_file, idle.state, short_path(idle.rundir))
            job_file.check_fit(settings, revision.to_run)
            tell(revision)
            idle.revise(revision)
    if idle:
        sys.exit(_resume(idle, settings, joined, stop_at))
    if not dry_run or joined or given["size"] or given["topology"]:  # A dry run may be for a larger machine.
        job_file.check_fit(settings, job_file.jobs)
    mention_earlier_run(job_file, directory)
    if dry_run:
        for number, job in enumerate(job_file.jobs, start=1):
            print(printable(_plan(number, job, job.options)))
        print(f"{counted(len(job_file.jobs), 'job')}; nothing was run")
        return
    now = time.time()
    records = list(job_file.records(now))  # Ahead of the copies, so that an edit in between is seen later.
    job_file.stage(job_file.jobs, now)  # Ahead of the journal, so that a run that exists has all its files.
    rundir = RunDirectory.create(directory or new_folder(), records)
    print(printable(f"Running {counted(len(job_file.jobs), 'job')} in {short_path(rundir)}"), flush=True)
    del job_file, records
    sys.exit(_finish(rundir, settings, joined, stop_at))


@click.command()
@click.option(
    "--failed", is_flag=True, help="Also run again the jobs that failed, timed out or were skipped."
)
@click.option("--restart", is_flag=True, help="With --failed: from their beginning, not from checkpoints.")
@launch_options
@_max_failures
@dir_option
def resume(
    failed: bool,
    restart: bool,
    walltime: str | None,
    max_failures: int | None,
    directory: Path | None,
    **given: Any,
) -> None:
    """Finish an interrupted run. Jobs that are done are not run again.

    Size, topology, allocator, queue and preload are those of the run's last launch, unless they are given.
    In a batch job the size is the allocation's. Exit codes are those of `hcrt run`.

    \b
    Example:
      hcrt resume --failed -n 16 --dir sweep
    """
    joined = join_launch()
    if restart and not failed:
        raise click.UsageError("--restart is for the jobs that --failed runs again: give both")
    stop_at = stop_time(walltime)
    rundir = find_run(directory, live=False)
    await_stopping_host(rundir)
    idle = IdleRun(rundir)
    settings = make_settings(joined, idle.state.launch, **given)
    jobs = [job for job in idle.state.jobs.values() if not job.removed]
    reopened = {job.id for job in jobs if failed and job.state in _REOPENED}
    with _without_collections():
        idle.mend({job.id for job in jobs if job.ended is None}, reopened)
    settings = replace(
        settings, reopen_failed=bool(reopened), restart=restart, max_failures=max_failures or 0
    )
    sys.exit(_resume(idle, settings, joined, stop_at))


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, whose searches of a large file's jobs would find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _list_changes(revision: Revision) -> None:
    for id, job in revision.jobs.items():
        if reason := revision.reasons.get(id) or revision.left_over(id):
            print(printable(f"{_plan(id, job, revision.options[id])}  # {reason}"))
    for old in revision.removed:
        print(printable(f"{old.id}  {old.name}  # it is removed, and keeps its records"))
    count = sum(id in revision.reasons or bool(revision.left_over(id)) for id in revision.jobs)
    print(f"{count:,} of {counted(len(revision.jobs), 'job')} would run; nothing was run")


def _revised_live(rundir: RunDirectory, job_file: JobFile) -> bool:
    """Return whether the run has a host, which now follows the job file."""
    await_stopping_host(rundir)
    if not await_host(rundir):
        return False
    try:
        revise_live(rundir, job_file)
    except CubeLost:  # The launch was just ending.
        await_release(rundir, supervisor_too=True)
        return False
    return True


def _attend(rundir: RunDirectory) -> int:
    """Show the progress of a run that another process has launched, until it has no job left."""
    print(
        printable(f"{short_path(rundir)} is live, and goes on with that. Ctrl-C leaves it running."),
        flush=True,
    )
    with closing(_progress(rundir)) as progress:
        while progress.run_state.unfinished and rundir.is_active():
            time.sleep(0.05)
            progress.update()
    return conclude(rundir, load(rundir).jobs.values())


def _resume(idle: IdleRun, settings: Settings, joined: int | None, stop_at: float | None) -> int:
    rundir, run_state = idle.rundir, idle.state
    if not run_state.unfinished and not settings.reopen_failed:
        print(printable(f"Nothing is left to run in {short_path(rundir)}"))
        return conclude(rundir, run_state.jobs.values())
    done, total = run_state.counts["done"], run_state.counts.total()
    print(printable(f"Resuming {short_path(rundir)}, with {done:,} of {total:,} jobs done"), flush=True)
    return _finish(rundir, settings, joined, stop_at)


def _finish(rundir: RunDirectory, settings: Settings, joined: int | None, stop_at: float | None) -> int:
    began = time.monotonic()
    with closing(_progress(rundir)) as progress:
        settings = replace(settings, dir=str(rundir.path))
        try:
            Supervisor(settings, joined=bool(joined), stop_at=stop_at, progress=progress).run()
        except CubeLost as error:
            progress.update()
            progress.close()
            complain(str(error))
            progress.run_state.requeue_running("the launch died")
    stopped = progress.run_state.stopped
    if gave_up := stopped is not None and stopped.reason == TOO_MANY_FAILURES:
        print(f"Stopped: {TOO_MANY_FAILURES} {settings.max_failures}")
    code = conclude(rundir, progress.run_state.jobs.values(), time.monotonic() - began)
    return SOME_FAILED if gave_up else code


def _progress(rundir: RunDirectory) -> Progress:
    # Open MPI's mpirun gives its processes a terminal even when its own output goes to a file.
    if not sys.stdout.isatty() or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return Progress(rundir)
    from hcrt.cli.bar import Bar

    return Bar(rundir)


def _plan(number: int, job: Planned, options: Options) -> str:
    task = job.task
    if isinstance(task, Command):
        work = shlex.join(task.argv)
    else:
        work = f"{task.target}({', '.join(f'{key}={value!r}' for key, value in task.kwargs.items())})"
    notes = [counted(options.ranks, "rank")]
    if options.cwd:
        notes.append(f"in {options.cwd.removeprefix(f'{job.entry.folder}/')}")
    for words, ranges in (("after", options.after), ("after any end of", options.after_any)):
        if ranges:
            notes.append(f"{words} {' '.join(f'{a}-{b}' if a < b else str(a) for a, b in ranges)}")
    return f"{number}  {options.name}  ({', '.join(notes)})  {work}"
