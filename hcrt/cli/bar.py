"""The progress of a run on a terminal: a bar, and the running jobs with their subcubes."""

import time
from itertools import islice

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hcrt.cli.progress import Progress
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import elapsed, headline, printable, shorten, subcubes, tally

_RUNNING_ROWS = 12


class Bar(Progress):
    def __init__(self, rundir: RunDirectory) -> None:
        super().__init__(rundir)
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stderr=False)

    def update(self) -> None:
        super().update()
        self._live.start()
        self._live.update(
            Group(*self._running(), self._bar(), _line(tally(self.run_state.counts))), refresh=True
        )

    def say(self, text: str) -> None:
        self._console.print(Text(self.stamped(text)))

    def report(self) -> None:
        """The bar already says it."""

    def close(self) -> None:
        self._live.stop()

    def _running(self) -> list[Text]:
        now, running = time.time(), self.run_state.running
        jobs = list(islice(running.values(), max(min(_RUNNING_ROWS, self._console.height - 6), 1)))
        places = [shorten(subcubes(job), 30) for job in jobs]
        width = max(map(len, places), default=0)
        lines = [
            _line(
                f"{elapsed(job, now):>7}  {place:<{width}}  {shorten(job.name, 40)}  "
                f"{'moving ' if job.state == 'moving' else ''}{headline(job.note)}",
                "yellow" if job.state == "moving" else "cyan",
            )
            for job, place in zip(jobs, places, strict=True)
        ]
        if len(running) > len(jobs):
            lines.append(_line(f"{'':7}  and {len(running) - len(jobs)} more"))
        return [_line(""), *lines]

    def _bar(self) -> Table:
        total = len(self.run_state.jobs) - self.run_state.removed
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(total, total - self.run_state.unfinished, width=24), _line(self.status()))
        return row


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")
