"""`hcrt migrate`, `compact` and `drain`."""

from pathlib import Path

import click

from hcrt.cli.common import dir_option, find_job
from hcrt.cli.live import ask, live_run
from hcrt.client.options import as_text
from hcrt.store.journal import load
from hcrt.views.words import label, printable, subcubes
from hcrt.wire.requests import Compact, Drain, Migrate


@click.command()
@click.argument("job")
@click.option(
    "--to", metavar="SUBCUBE", type=as_text, help="Where to, as in 1xx0; by default, any free nodes."
)
@dir_option
def migrate(job: str, to: str | None, directory: Path | None) -> None:
    """Move a running JOB to other nodes. To change machines, it must loop with hcrt.iterate.

    \b
    Example:
      hcrt migrate heat --to 1xx0
    """
    rundir = live_run(directory)
    run_state = load(rundir)
    found = find_job(run_state, job)
    names = ask(rundir, Migrate(found.id, to))
    assert run_state.network
    nodes = tuple(map(run_state.network.parse_node, names))
    print(f"{label(found)} moved to {run_state.network.describe(nodes)}")


@click.command()
@dir_option
def compact(directory: Path | None) -> None:
    """Pack the running jobs together, so that the free nodes form large subcubes.

    \b
    Example:
      hcrt compact
    """
    rundir = live_run(directory)
    moved = ask(rundir, Compact())
    run_state = load(rundir)
    for job in moved:
        print(f"{label(run_state.jobs[job])} moved to {subcubes(run_state.jobs[job])}")
    if not moved:
        print("no job moved")


@click.command()
@click.argument("node", type=as_text)
@click.option("--undo", is_flag=True, help="Put the node back in service.")
@dir_option
def drain(node: str, undo: bool, directory: Path | None) -> None:
    """Give a NODE no more jobs, and move its job away as soon as there is room.

    \b
    Example:
      hcrt drain 0110
    """
    rundir = live_run(directory)
    stays = ask(rundir, Drain(node, undo))
    if stays is None or undo:
        print(f"node {node} is {'back in service' if undo else 'drained'}")
    else:
        job = load(rundir).jobs[stays]
        why = f" ({printable(job.note)})" if job.note else ""
        print(f"node {node} takes no more jobs; {label(job)} stays on it until it ends or can move{why}")
