"""Keeps a node that is cut off from the host from running jobs that the host has given to others."""

import time
from collections.abc import Callable

from hcrt.fabric.links import Links
from hcrt.wire.loop import Callback, Loop
from hcrt.wire.roster import HOST

# A host with nothing to say still returns credits for every eighth beat, and gives a node up after 20 beats.
# Silence is counted in the node's own checks, so the time that a whole run spends suspended does not count.
_HOLD_CHECKS, _LEAVE_CHECKS, _QUIT_CHECKS = 15, 30, 300


class Lease:
    """For a node on another machine than the host's, where only silence tells that the host is gone.

    Workers are stopped rather than killed, since the host may only be slow. One that has given the node up
    terminates them, and that command arrives before they are woken.
    """

    def __init__(
        self,
        loop: Loop,
        period: float,
        links: Links,
        suspend: Callable[[bool], object],
        leave: Callback | None,
    ) -> None:
        """`leave` is given if the agent can wait for another host."""
        self._leave = leave
        self._suspend = suspend
        self._links = links
        self._checked = time.monotonic()
        self._missed = 0
        loop.every(period, self._check)

    def _check(self) -> None:
        since, self._checked = self._checked, time.monotonic()
        was_held = self._missed >= _HOLD_CHECKS
        self._missed = self._missed + 1 if self._links.heard(HOST) < since else 0
        if self._missed == _LEAVE_CHECKS and self._leave:
            self._leave()
        if self._missed == _QUIT_CHECKS:
            raise SystemExit("a node has lost its host")
        if self._missed == _HOLD_CHECKS:
            self._suspend(True)
        elif was_held and not self._missed:
            self._suspend(False)
