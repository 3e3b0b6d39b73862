"""`hcrt report`."""

from pathlib import Path

import click

from hcrt.cli.common import dir_option, find_run
from hcrt.views.page import page
from hcrt.views.words import printable


@click.command()
@click.option(
    "-o",
    "--output",
    metavar="FILE.html",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Where to write it (default: report.html in the run directory).",
)
@dir_option
def report(output: Path | None, directory: Path | None) -> None:
    """Write one self-contained web page about a run, live, ended or simulated.

    It shows nodes against time with migrations and faults, utilisation, waits, link traffic and all jobs.

    \b
    Example:
      hcrt report --dir sweep -o sweep.html
    """
    rundir = find_run(directory)
    output = output or rundir.path / "report.html"
    output.write_text(page(rundir), encoding="utf-8")
    print(printable(f"Wrote {output.absolute()}"))
