"""The options of the verbs that begin a launch, and the settings that they come to."""

import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import click

from hcrt.cli.common import RUNS, Verb
from hcrt.client.launch import checked
from hcrt.client.options import as_text, as_words, parse_duration
from hcrt.errors import Refused
from hcrt.ranks.batch import allocation, default_size
from hcrt.schedule.checks import QUEUES
from hcrt.schedule.records import Launched
from hcrt.wire.requests import Settings

_OPTIONS = (
    click.option(
        "-n",
        "--size",
        type=click.IntRange(1),
        help="Nodes (default: the allocation's, or one for each core).",
    ),
    click.option("--walltime", metavar="T", help="Checkpoint and stop in good time before this has passed."),
    click.option("--topology", metavar="SPEC", help="hypercube (default), torus-cube:LxMxN or tree-cube:D."),
    click.option("--allocator", metavar="A", help="auto (default), gray[:H], buddy[:H], complete or flat."),
    click.option("--queue", type=click.Choice(QUEUES), help="Default: backfill."),
    click.option(
        "--preload", metavar="MODULE", multiple=True, help="Import once, for all jobs; may be repeated."
    ),
    click.option("--mpiexec-args", metavar="WORDS", help="More arguments for mpiexec, in one quoted string."),
)


def launch_options(verb: Verb) -> Verb:
    for option in reversed(_OPTIONS):
        verb = option(verb)
    return verb


def make_settings(joined: int | None, last: Launched | None, **given: Any) -> Settings:
    """Return settings, still without a folder, from the options, or else as in the run's last launch.

    `joined` is the number of nodes of the launcher that this process runs under, if any.
    """
    size = given["size"]
    if joined and size not in (None, joined):
        raise Refused(f"the launcher's {joined + 1} ranks make {joined} nodes, not {size}: leave --size out")
    earlier = last or Settings("")
    topology = given["topology"] or earlier.topology
    resizable = topology == "hypercube"  # Others fix their own size.
    last_size = (default_size() if allocation() else len(last.sites)) if last and resizable else None
    return checked(
        Settings(
            "",
            size or joined or last_size,
            topology,
            given["allocator"] or earlier.allocator,
            given["queue"] or earlier.queue,
            _modules(given["preload"]) or earlier.preload,
            as_words(given["mpiexec_args"] or ()),
        )
    )


def _modules(preload: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for names in preload for name in as_text(names).replace(",", " ").split())


def stop_time(walltime: str | None) -> float | None:
    """Return when, on the monotonic clock, a launch must begin to stop to be gone by its walltime."""
    if walltime is None:
        return None
    try:
        seconds = parse_duration(walltime)
    except Refused as error:
        raise Refused(f"--walltime: {error}") from None
    return time.monotonic() + seconds - min(seconds / 5, 60)


def new_folder() -> Path:
    """Make an empty folder under hcrt-runs/, named for this moment."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    RUNS.mkdir(exist_ok=True)
    for number in count(1):
        folder = RUNS / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            continue
        break
    return folder
