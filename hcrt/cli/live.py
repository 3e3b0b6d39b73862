"""Reaching the host of a live run."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from hcrt.cli.common import dir_flag, find_run, short_path
from hcrt.client.connection import Connection, last_words
from hcrt.errors import CubeLost, Refused
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.wire.requests import Request

_RELEASE_SECONDS = 60
_LISTEN_SECONDS = 3  # A host that has held the run for longer, and does not answer, is on another machine.


def live_run(directory: Path | None) -> RunDirectory:
    rundir = find_run(directory, live=True)
    if not await_host(rundir):
        raise Refused(
            f"{short_path(rundir)} is not live: start it again with `hcrt start {dir_flag(rundir)}`"
        )
    return rundir


def await_host(rundir: RunDirectory) -> bool:
    """Wait while the run is being launched, or launched again. Return whether a host then answers."""
    JournalReader(rundir)  # It refuses a folder that is no run at all.
    absent_at = time.monotonic()
    while rundir.is_active():
        try:
            Connection(rundir).close()
            return True
        except CubeLost:
            if not rundir.is_live():
                absent_at = time.monotonic()
            elif time.monotonic() - absent_at > _LISTEN_SECONDS:
                raise
        time.sleep(0.02)
    return False


def ask(rundir: RunDirectory, request: Request) -> Any:
    with closing(Connection(rundir)) as connection:
        return connection.ask(request)


def await_release(rundir: RunDirectory, *, supervisor_too: bool = False) -> None:
    """Wait until the host, which is ending, has let go of the run."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while rundir.is_active() if supervisor_too else rundir.is_live():
        if time.monotonic() > deadline:
            raise CubeLost(f"the host of {short_path(rundir)} does not end{last_words(rundir)}")
        time.sleep(0.005)
