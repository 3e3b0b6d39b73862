"""`hcrt run` and `hcrt resume`."""

import shlex
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from hcrt.cli.common import complain, dir_option, find_run, short_path
from hcrt.cli.progress import Progress
from hcrt.cli.settings import launch_options, make_settings, new_folder, stop_time
from hcrt.cli.summary import conclude
from hcrt.cli.supervisor import Supervisor
from hcrt.client.entry import Planned
from hcrt.client.jobfile import JobFile
from hcrt.client.launch import join_launch
from hcrt.errors import CubeLost, Refused
from hcrt.schedule.records import Command
from hcrt.schedule.state import RunState, counted
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import printable
from hcrt.wire.requests import Settings

_REOPENED = ("failed", "timeout", "skipped")


@click.command()
@click.argument("path", metavar="JOBS.toml", type=click.Path(readable=False, path_type=Path))
@launch_options
@click.option("--dry-run", is_flag=True, help="Check the file and list its jobs; write and run nothing.")
@dir_option
def run(path: Path, walltime: str | None, dry_run: bool, directory: Path | None, **given: Any) -> None:
    """Run the jobs of a job file.

    Exits with 0 if all are done, 1 if a job failed, 2 for bad input, and 3 if it stopped unfinished. With a
    --dir that holds a run of the same jobs, it resumes that run.

    \b
    Examples:
      hcrt run jobs.toml -n 8
      mpirun -n 9 hcrt run jobs.toml --dir sweep --walltime 2h
    """
    joined = join_launch()
    stop_at = stop_time(walltime)
    job_file = JobFile(path)
    if directory and (rundir := RunDirectory(directory)).exists() and not dry_run:
        run_state = _idle(rundir)
        if run_state.created is None or run_state.created.digest != job_file.digest:
            raise Refused(
                f"{directory} holds a run of other jobs than {path} describes: "
                "name a new --dir, or finish that run with `hcrt resume`"
            )
        sys.exit(
            _resume(rundir, run_state, make_settings(joined, run_state.launch, **given), joined, stop_at)
        )
    settings = make_settings(joined, None, **given)
    if not dry_run or joined or given["size"] or given["topology"]:  # A dry run may be for a larger machine.
        job_file.check_fit(settings)
    if dry_run:
        for number, job in enumerate(job_file.jobs, start=1):
            print(printable(_plan(number, job)))
        print(f"{counted(len(job_file.jobs), 'job')}; nothing was run")
        return
    now = time.time()
    job_file.stage(now)  # First, so that a run that exists has all its files.
    rundir = RunDirectory.create(directory or new_folder(), job_file.records(now))
    print(printable(f"Running {counted(len(job_file.jobs), 'job')} in {short_path(rundir)}"), flush=True)
    del job_file
    sys.exit(_finish(rundir, settings, joined, stop_at))


@click.command()
@click.option(
    "--failed", is_flag=True, help="Also run again the jobs that failed, timed out or were skipped."
)
@launch_options
@dir_option
def resume(failed: bool, walltime: str | None, directory: Path | None, **given: Any) -> None:
    """Finish an interrupted run. Jobs that are done are not run again.

    Size, topology, allocator, queue and preload are those of the run's last launch, unless they are given.
    In a Slurm allocation the size is the allocation's. Exit codes are those of `hcrt run`.

    \b
    Example:
      hcrt resume --failed -n 16 --dir sweep
    """
    joined = join_launch()
    stop_at = stop_time(walltime)
    rundir = find_run(directory, live=False)
    run_state = _idle(rundir)
    settings = make_settings(joined, run_state.launch, **given)
    if failed and (reopened := {job.id for job in run_state.jobs.values() if job.state in _REOPENED}):
        settings = replace(settings, reopen_failed=True)
        _refresh(run_state, reopened)
    sys.exit(_resume(rundir, run_state, settings, joined, stop_at))


def _idle(rundir: RunDirectory) -> RunState:
    if rundir.is_active():
        raise rundir.in_use()
    return load(rundir)


def _refresh(run_state: RunState, ids: set[int]) -> None:
    """Give the jobs that run again their mended inputs and templates."""
    created = run_state.created
    if created is None or created.job_file is None:
        return
    try:
        job_file = JobFile(Path(created.job_file))
        if job_file.digest != created.digest:
            raise Refused(f"{created.job_file} has changed, which takes a new `hcrt run`")
    except Refused as error:
        complain(f"the jobs run again as they were first described, with the files that they have: {error}")
    else:
        job_file.refresh(created.time, ids)


def _resume(
    rundir: RunDirectory, run_state: RunState, settings: Settings, joined: int | None, stop_at: float | None
) -> int:
    if not run_state.unfinished and not settings.reopen_failed:
        print(printable(f"Nothing is left to run in {short_path(rundir)}"))
        return conclude(rundir, run_state.jobs.values())
    done, total = run_state.counts["done"], len(run_state.jobs)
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
    return conclude(rundir, progress.run_state.jobs.values(), time.monotonic() - began)


def _progress(rundir: RunDirectory) -> Progress:
    if not sys.stdout.isatty():
        return Progress(rundir)
    from hcrt.cli.bar import Bar

    return Bar(rundir)


def _plan(number: int, job: Planned) -> str:
    task, options = job.task, job.options
    if isinstance(task, Command):
        work = shlex.join(task.argv)
    else:
        work = f"{task.target}({', '.join(f'{key}={value!r}' for key, value in task.kwargs.items())})"
    notes = [counted(options.ranks, "rank")]
    if options.cwd:
        notes.append(f"in {options.cwd.removeprefix(f'{job.entry.folder}/')}")
    if options.after:
        notes.append("after " + " ".join(f"{a}-{b}" if a < b else str(a) for a, b in options.after))
    return f"{number}  {options.name}  ({', '.join(notes)})  {work}"
