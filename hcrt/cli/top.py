"""`hcrt top`."""

import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console, Group
from rich.live import Live

from hcrt.cli.common import dir_option, find_run, short_path
from hcrt.views.scene import Scene
from hcrt.views.screen import frame

_PERIOD = 0.5
_KEYS = "q quit  m map"


@click.command()
@click.option("--once", is_flag=True, help="Print one frame and exit, as it does when not on a terminal.")
@dir_option
def top(once: bool, directory: Path | None) -> None:
    """Watch the cube: a map of its nodes, the running jobs, the queue with its reasons, moves and faults.

    Press q to quit, and m to give the map's room to the lists.

    \b
    Example:
      hcrt top --dir sweep
    """
    rundir = find_run(directory, live=True)
    scene, title, console = Scene(rundir), short_path(rundir), Console()
    if once or not (sys.stdin.isatty() and sys.stdout.isatty()) or console.is_dumb_terminal:
        scene.update()
        console.print(*frame(scene, title, *console.size), sep="\n")
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So the terminal is restored.
    with_map = True
    with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            scene.update()
            live.update(
                Group(*frame(scene, title, *console.size, with_map=with_map, keys=_KEYS)), refresh=True
            )
            if select.select([sys.stdin], [], [], _PERIOD)[0]:
                key = os.read(sys.stdin.fileno(), 1).lower()
                if key in (b"q", b""):
                    return
                with_map ^= key == b"m"


@contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
