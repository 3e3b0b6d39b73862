"""The single-threaded event loop of an agent, of the host and of each node."""

import heapq
import itertools
import os
import select
import signal
import time
from collections.abc import Callable, Iterable

Callback = Callable[[], object]

_MOST_EVENTS = 64
# Waking a CPU that has gone to sleep costs more than handling a message. So while events come at shorter
# intervals than this, the loop stays awake for the next, and offers its CPU to others meanwhile.
_AWAKE_SECONDS = 0.0005
# If that was in vain, or another process kept the CPU, it sleeps in every wait for so many times as long.
_REST_FACTOR = 16


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Waits for file descriptors, timers, and one source that has to be polled: MPI."""

    def __init__(self) -> None:
        # Called before every wait, after `settle`. It may run handlers, and returns the longest time
        # that the loop may then sleep: None for no limit, and 0 whenever it ran a handler.
        self.poller: Callable[[], float | None] = lambda: None
        # Called once after each round of events, so that their consequences are sent in one go.
        self.settle: Callback = lambda: None
        self._epoll = select.epoll()
        self._watchers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sweep_at = 1024
        self._expects_event = False
        self._rests_until = 0.0

    def watch(self, fd: int, callback: Callback, *, writing: bool = False) -> None:
        """Call back while fd is readable or closed, and with `writing` also while it is writable."""
        events = select.EPOLLIN | (select.EPOLLOUT if writing else 0)
        (self._epoll.modify if fd in self._watchers else self._epoll.register)(fd, events)
        self._watchers[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._epoll.unregister(fd)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], object]) -> None:
        """Call back from the loop for these signals. Several of a kind may come as one."""

        def read() -> None:
            for number in set(os.read(signals, 4096)):
                callback(number)

        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        self.watch(signals, read)

    def after(self, seconds: float, callback: Callback) -> Timer:
        if len(self._timers) > self._sweep_at:  # Cancelled time limits would pile up for hours.
            self._timers[:] = [entry for entry in self._timers if entry[2].callback]
            heapq.heapify(self._timers)
            self._sweep_at = 1024 + 2 * len(self._timers)
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def every(self, period: float, callback: Callback) -> None:
        """Call back at each multiple of a period, so that one waking serves all that is periodic."""

        def repeat() -> None:
            callback()
            self.every(period, callback)

        self.after(period - time.monotonic() % period, repeat)

    def run(self, until: Callable[[], object]) -> None:
        timers, watchers = self._timers, self._watchers
        while True:
            self.settle()
            timeout = self.poller()
            if until():
                return
            while timers and timers[0][2].callback is None:
                heapq.heappop(timers)
            if timers and timeout != 0:
                due = min(max(timers[0][0] - time.monotonic(), 0), 3600)
                timeout = due if timeout is None else min(timeout, due)
            for fd, _ in self._epoll.poll(0, _MOST_EVENTS) if timeout == 0 else self._wait(timeout):
                if callback := watchers.get(fd):  # An earlier callback may have unwatched it.
                    callback()
            now = time.monotonic()
            while timers and timers[0][0] <= now:
                if callback := heapq.heappop(timers)[2].callback:
                    callback()

    def _wait(self, timeout: float | None) -> list[tuple[int, int]]:
        """Return the next events, or none at or before the timeout."""
        began = now = time.monotonic()
        if timeout and timeout < 0.001:  # epoll would round this up to a millisecond.
            select.select([self._epoll], [], [], timeout)
            return self._epoll.poll(0, _MOST_EVENTS)
        if self._expects_event and began > self._rests_until:
            while not (events := self._epoll.poll(0, _MOST_EVENTS)) and now - began < _AWAKE_SECONDS:
                os.sched_yield()
                now = time.monotonic()
            if now - began >= _AWAKE_SECONDS:
                self._rests_until = now + _REST_FACTOR * (now - began)
        else:
            events = self._epoll.poll(timeout, _MOST_EVENTS)
            now = time.monotonic()
        self._expects_event = bool(events) and now - began < _AWAKE_SECONDS
        return events
