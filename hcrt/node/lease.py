"""Keeps a node that is cut off from the host from running jobs that the host has given to others."""

import signal
import time
from collections.abc import Callable

from hcrt.fabric.links import Links
from hcrt.wire.loop import Loop
from hcrt.wire.roster import HOST

_PERIOD = 1.0
# A host with nothing to say still returns credits for every eighth beat, and it gives a node up after 20 s.
# Silence is counted in the node's own checks, so the time that a whole run spends suspended does not count.
_HOLD_CHECKS, _QUIT_CHECKS = 15, 300


class Lease:
    """For a node on another machine than the host's, where only silence tells that the host is gone.

    Workers are stopped rather than killed, since the host may only be slow. One that has given the node up
    terminates them, and that command arrives before they are woken.
    """

    def __init__(self, loop: Loop, links: Links, signal_workers: Callable[[int], object]) -> None:
        self._signal_workers = signal_workers
        self._links = links
        self._checked = time.monotonic()
        self._missed = 0
        loop.every(_PERIOD, self._check)

    def _check(self) -> None:
        since, self._checked = self._checked, time.monotonic()
        was_held = self._missed >= _HOLD_CHECKS
        self._missed = self._missed + 1 if self._links.heard(HOST) < since else 0
        if self._missed == _QUIT_CHECKS:
            raise SystemExit("a node has lost its host")
        if self._missed == _HOLD_CHECKS:
            self._signal_workers(signal.SIGSTOP)
        elif was_held and not self._missed:
            self._signal_workers(signal.SIGCONT)
