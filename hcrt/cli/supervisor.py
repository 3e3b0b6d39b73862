"""Keeps a launch going until its work is done or it has to stop, and starts it again if it dies."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FrameType

from msgspec.structs import replace

from hcrt.cli.live import ask, await_release
from hcrt.cli.progress import Progress
from hcrt.client.connection import last_words
from hcrt.client.launch import Launch
from hcrt.errors import CubeLost, Refused
from hcrt.schedule.records import Options, Stopped, Submitted
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.wire.requests import Settings, Wait

RELAUNCHES = 3

_TICK = 0.1
# What ends the watch, unless it is a reason to stop.
_FINISHED, _GONE = "finished", "gone"


class Supervisor:
    """With `progress` it ends the launch once no job is left. Without, the launch is a standing cube."""

    def __init__(
        self, settings: Settings, *, joined: bool, stop_at: float | None, progress: Progress | None = None
    ) -> None:
        self._settings = settings
        self._rundir = RunDirectory(settings.dir)
        self._joined = joined  # The ranks are then a user's launcher's, and not ours to start or kill.
        self._starting = False
        self._stop_at = stop_at
        self._progress = progress
        self._events: SimpleQueue[str] = SimpleQueue()  # The one kind of queue that a signal handler may use.
        self._reason_to_stop = ""

    def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Return once the launch has stopped in good order, or raise CubeLost."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(signal.SIGHUP, self._on_signal)
        most = 0 if self._joined else RELAUNCHES
        with self._rundir.supervised():
            for relaunches in range(most + 1):
                if relaunches:
                    self._say(f"the launch died; starting it again ({relaunches} of {most})")
                if self._launch_once(on_ready):
                    return
                if self._reason_to_stop:
                    break
                self._settings, on_ready = replace(self._settings, reopen_failed=False), lambda: None
        times = f" {relaunches + 1} times" if relaunches else ""
        raise CubeLost(f"the launch died{times}{last_words(self._rundir)}")

    def _launch_once(self, on_ready: Callable[[], object]) -> bool:
        """Return whether the launch ended in good order."""
        journal = JournalReader(self._rundir)
        self._starting = True
        try:
            launch = Launch(self._settings)
        finally:
            self._starting = False
        waiter = threading.Thread(target=self._await_end, args=(launch,), daemon=True)
        try:
            journal.skip()
            on_ready()
            waiter.start()
            outcome = self._watch()
            if outcome not in (_FINISHED, _GONE):
                self._reason_to_stop = outcome
                self._say(f"stopping: {outcome}")
                launch.stop(outcome)
                waiter.join()
        finally:
            launch.close()
        await_release(self._rundir)
        if self._progress:
            self._progress.update()
            return outcome == _FINISHED or self._progress.run_state.stopped is not None
        return any(isinstance(record, Stopped) for record in journal.read())

    def _await_end(self, launch: Launch) -> None:
        try:
            if self._progress:
                ask(self._rundir, Wait())
                self._events.put(_FINISHED)
                return
            launch.wait(None)
        except (CubeLost, Refused, OSError):
            pass
        self._events.put(_GONE)

    def _watch(self) -> str:
        journal, began, early = JournalReader(self._rundir), time.monotonic(), 0.0
        while True:
            if self._progress:
                self._progress.update()
            if self._stop_at is not None:  # It leaves time for the default grace, but not for a longer one.
                graces = (record.options.grace for record in journal.read() if type(record) is Submitted)
                early = max(early, max(graces, default=0) - Options().grace)
                if time.monotonic() >= self._stop_at - min(early, (self._stop_at - began) / 2):
                    return "the walltime is nearly over"
            with suppress(Empty):
                return self._events.get(timeout=_TICK)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._reason_to_stop = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        if self._starting and not self._joined:  # A start can hang, as on a machine that does not answer.
            raise CubeLost(f"{self._reason_to_stop} ended the launch before it was ready")
        self._events.put(self._reason_to_stop)

    def _say(self, news: str) -> None:
        if self._progress:
            self._progress.say(news)
        else:
            print(news, flush=True)
