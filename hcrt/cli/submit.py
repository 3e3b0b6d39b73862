"""`hcrt submit`, `wait` and `cancel`."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from hcrt.cli.common import complain, dir_option, find_jobs, find_run, is_id
from hcrt.cli.live import ask, live_run
from hcrt.cli.logs import LogReader, following, replay
from hcrt.cli.summary import conclude
from hcrt.client.connection import own_job, submitter
from hcrt.client.options import as_words, make_options
from hcrt.errors import Refused
from hcrt.schedule.records import Command, Options
from hcrt.schedule.state import RunState, counted
from hcrt.store.journal import JournalReader, load
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import END_STATES, label
from hcrt.wire.requests import Cancel, NewJob, Submit

_TIMED_OUT = 124  # As timeout(1) has it.


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--ranks", metavar="K", help="MPI ranks (default 1).")
@click.option("--wait", "waiting", is_flag=True, help="Print the job's output, and exit with its code.")
@click.option("--name", help="What lists and other verbs call it.")
@click.option("--timeout", metavar="T", help="Time limit: seconds, or as in 10m.")
@click.option("--grace", metavar="T", help="From SIGTERM to SIGKILL at a limit, cancel or stop (10s).")
@click.option("--retries", metavar="N", help="Times to run it again if it fails.")
@click.option("--priority", metavar="P", help="Higher starts first (default 0).")
@click.option("--after", metavar="JOB", multiple=True, help="Start once this job is done; may be repeated.")
@click.option("--after-any", metavar="JOB", multiple=True, help="Like --after, however that job ends.")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Set a variable; may be repeated.")
@click.option("--cwd", type=click.Path(exists=True, file_okay=False), help="Run in this folder.")
@click.option("--stdin", type=click.Path(dir_okay=False), help="A file for rank 0 to read.")
@click.option("--stdout", metavar="FILE", help="Also write its stdout to this file, in its folder.")
@click.option("--stderr", metavar="FILE", help="Also write its stderr to this file, in its folder.")
@click.option("--outputs", metavar="FILE", multiple=True, help="A file that it must leave; may be repeated.")
@click.option("--fresh", is_flag=True, help="Use new processes.")
@click.option("--split/--no-split", default=True, help="Whether several subcubes will do (they do).")
@click.option("--on", metavar="SUBCUBE", help="Run within this subcube, as in 1xx0.")
@click.option("--threads", metavar="N", help="Cores for each rank.")
@click.option("--gpus", metavar="N", help="GPUs for each rank. A fraction such as 0.25 shares one.")
@click.option("--memory", metavar="SIZE", help="Memory that each rank claims and may not exceed, such as 2G.")
@click.option("--checkpoint-every", metavar="T", help="Period of an iterate job's checkpoints; 0 for none.")
@click.option("--launcher", metavar="COMMAND", help="Its own start command, with {ranks} and {machines}.")
@dir_option
@click.argument("command", nargs=-1, required=True)
def submit(
    command: Sequence[str],
    waiting: bool,
    after: Sequence[str],
    after_any: Sequence[str],
    env: Sequence[str],
    directory: Path | None,
    **given: Any,
) -> None:
    """Queue a COMMAND on a live cube, and print the job's id.

    It runs once for each rank, with no shell, in this folder and this environment.

    \b
    Example:
      hcrt submit --ranks 4 --timeout 10m -- python heat.py --alpha 0.1
    """
    rundir = live_run(directory)
    given |= {key: os.path.abspath(given[key]) for key in ("cwd", "stdin") if given[key]}
    given |= {"after": _ids(rundir, after), "after_any": _ids(rundir, after_any)}
    options = make_options(Options(), env=dict(map(_variable, env)), **given)
    task = Command(as_words(command))
    here = submitter()
    _check_files(task, options, (here.env | dict(options.env)).get("PATH"))
    journal = JournalReader(rundir)
    journal.skip()
    job = ask(rundir, Submit([NewJob(task, options)], here, parent=own_job(rundir)))
    if waiting:
        sys.exit(_attend(rundir, job, journal))
    print(job)


def _ids(rundir: RunDirectory, words: Sequence[str]) -> list[int]:
    if all(map(is_id, words)):  # The host checks ids, which spares reading a long journal.
        return list(map(int, words))
    return [job.id for job in find_jobs(load(rundir), words)]


def _variable(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not equals:
        raise Refused(f'--env: write "{setting}" as NAME=VALUE')
    return name, value


def _check_files(task: Command, options: Options, path: str | None) -> None:
    program = (options.launcher or task.argv)[0]
    if "/" not in program and not shutil.which(program, path=path):
        raise Refused(f'no program "{program}" is on PATH; a command is separate words, and has no shell')
    if options.after or options.after_any:  # An earlier job may make the files.
        return
    if "/" in program and not shutil.which(os.path.join(options.cwd or "", program)):
        raise Refused(f"{program} is missing, or cannot be executed")
    if options.stdin and not os.path.exists(options.stdin):
        raise Refused(f"--stdin: {options.stdin} does not exist")


def _attend(rundir: RunDirectory, job: int, journal: JournalReader) -> int:
    """Stand in for the job, as if it ran in the foreground. Return its exit code."""
    log = LogReader(rundir, job)
    try:
        for line in log.follow(journal):
            replay(line, guard_terminal=True)
    except KeyboardInterrupt:
        ask(live_run(rundir.path), Cancel([job]))
        complain(f"job {job} cancelled")
        raise
    assert log.ending
    state, code = log.ending.state, log.ending.exit_code
    if state == "done":
        return 0
    sys.stdout.flush()
    complain(f"job {job} {state}: {log.ending.reason}")
    if state == "timeout":
        return _TIMED_OUT
    return (128 - code if code < 0 else code % 256 or 1) if code else 1


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...")
@dir_option
def wait(jobs: Sequence[str], directory: Path | None) -> None:
    """Wait until these jobs, or all jobs, have ended.

    A JOB is an id, a name, or a pattern of names. Exits with 0 if all are done, 1 if any is not, and 3 if
    the run stopped first.

    \b
    Example:
      hcrt wait mesh 'heat-*'
    """
    rundir = find_run(directory, live=True)
    run_state, named = RunState(), None
    for records in following(rundir, JournalReader(rundir)):
        for record in records:
            run_state.apply(record)
        if jobs and named is None:
            named = find_jobs(run_state, jobs)
        if all(job.state in END_STATES for job in named) if named else not run_state.unfinished:
            break
    else:
        run_state.requeue_running("the launch died")
    sys.exit(conclude(rundir, named or run_state.jobs.values()))


@click.command()
@click.argument("jobs", nargs=-1, metavar="JOB...")
@click.option("--all", "every", is_flag=True, help="Cancel every job that has not ended.")
@dir_option
def cancel(jobs: Sequence[str], every: bool, directory: Path | None) -> None:
    """End jobs, queued or running. Jobs that wait for them are skipped.

    A JOB is an id, a name, or a pattern of names.

    \b
    Example:
      hcrt cancel 7 'heat-0.2-*'
    """
    if bool(jobs) == every:
        raise click.UsageError("name the jobs to cancel, or give --all")
    rundir = live_run(directory)
    run_state = load(rundir)
    found = list(run_state.jobs.values()) if every else find_jobs(run_state, jobs)
    ended = ask(rundir, Cancel([job.id for job in found if job.state not in END_STATES]))
    if len(found) == 1:
        print(label(found[0]), "cancelled" if ended else "had already ended")
    else:
        print(counted(len(ended), "job"), "cancelled")
