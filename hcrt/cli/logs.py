"""`hcrt logs`, and the reading of a job's output for other verbs. All of it needs only the run directory."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from hcrt.cli.common import dir_flag, dir_option, find_job, find_run
from hcrt.errors import CubeLost, Refused
from hcrt.schedule.records import Ended, Record
from hcrt.store.journal import JournalReader, load
from hcrt.store.logs import Line, parse
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import END_STATES, label, printable, shown

_CHUNK = 1 << 20


def following(rundir: RunDirectory, journal: JournalReader) -> Iterator[list[Record]]:
    """Yield the journal's new records, through any relaunch, until the run has stopped."""
    began, active = time.monotonic(), True
    while active:
        active = rundir.is_active()  # Asked first, so that the last records are not missed.
        yield journal.read()
        time.sleep(min(0.002 + (time.monotonic() - began) / 20, 0.1))  # Short jobs are seen to end at once.


class LogReader:
    def __init__(self, rundir: RunDirectory, job: int) -> None:
        self._rundir, self._job = rundir, job
        self._offset = 0
        self.ending: Ended | None = None

    def read(self) -> Iterator[Line]:
        """Yield the lines that are new since the last call."""
        log = self._rundir.log(self._job)
        if not log.exists():
            return
        with log.open("rb") as file:
            file.seek(self._offset)
            while data := file.read(_CHUNK) + file.readline():
                self._offset += data.rfind(b"\n") + 1
                yield from parse(data)
                if not data.endswith(b"\n"):
                    return

    def follow(self, journal: JournalReader) -> Iterator[Line]:
        """Yield lines as they come, until the job's `ending` is among the journal's new records."""
        for records in following(self._rundir, journal):
            for record in records:
                if isinstance(record, Ended) and record.id == self._job:
                    self.ending = record
            yield from self.read()
            if self.ending:
                return
            sys.stdout.flush()
        raise CubeLost(
            f"the run stopped before job {self._job} ended: `hcrt resume {dir_flag(self._rundir)}`"
        )


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the job ends.")
@click.option("--rank", type=click.IntRange(0), metavar="R", help="Only this rank's output.")
@click.option("--raw", is_flag=True, help="The bytes as they were written, stdout and stderr apart.")
@dir_option
def logs(job: str, follow: bool, rank: int | None, raw: bool, directory: Path | None) -> None:
    """Print the output of a JOB, given by id or name.

    \b
    Example:
      hcrt logs heat-0.1-4 -f --rank 0
    """
    rundir = find_run(directory)
    journal = JournalReader(rundir)
    journal.skip()  # Before loading, so that an ending in between is in one or the other.
    found = find_job(load(rundir), job)
    ranks = found.options.ranks
    if rank is not None and rank >= ranks:
        raise Refused(f"{label(found)} has no rank {rank}: its last is {ranks - 1}")
    reader = LogReader(rundir, found.id)
    for line in reader.follow(journal) if follow and found.state not in END_STATES else reader.read():
        if rank in (None, line.rank):
            if raw:
                replay(line)
            else:
                print(*shown(line, with_rank=rank is None and ranks > 1), sep="\n")


def replay(line: Line, *, guard_terminal: bool = False) -> None:
    """Write a line to the stream that the job wrote it to."""
    stream = sys.stdout if line.stream == "o" else sys.stderr
    text = b"hcrt: " + line.text if line.stream == "h" else line.text
    if guard_terminal and stream.isatty():
        stream.write(printable(text, keep="\t\r\n"))
    else:
        stream.buffer.write(text)
        if stream is sys.stderr:
            stream.flush()
