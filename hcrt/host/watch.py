"""Decides which nodes are alive."""

import contextlib
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from hcrt.fabric.links import Links
from hcrt.wire import system
from hcrt.wire.loop import Loop
from hcrt.wire.roster import Roster
from hcrt.wire.spawning import FENCE

_PERIOD = 1.0
# On this machine the kernel says whether a silent node is stopped or merely starved. Elsewhere silence is all
# there is to go by, and it must outlast a busy machine and a network's hiccup.
# Silence is counted in the host's own checks, so the time that a whole run spends suspended does not count.
_STOPPED_CHECKS, _REMOTE_CHECKS = 3, 20
# A launch that is being killed loses its processes one by one. Jobs fail for want of a dead node only if the
# host outlives it by this long.
_MOURNING = 1.0


class Watch:
    def __init__(
        self,
        loop: Loop,
        roster: Roster,
        links: Links,
        forget: Callable[[int], None],
        on_down: Callable[[int, str, bool], None],
        on_up: Callable[[int], None],
    ) -> None:
        self.silent: set[int] = set()  # The ranks that are down, but may come back.
        self.dead: set[int] = set()
        self._loop = loop
        self._roster = roster
        self._links = links
        self._forget = forget
        self._on_down = on_down
        self._on_up = on_up
        self._checked = time.monotonic()
        self._missed: Counter[int] = Counter()  # Checks in a row.
        self._pidfds: dict[int, int] = {}
        for rank in filter(self._roster.nearby, self._roster.nodes):
            try:
                self._pidfds[rank] = system.process_handle(self._roster.members[rank].pid)
            except ProcessLookupError:
                self._loop.after(0, partial(self._died, rank))
            else:
                self._loop.watch(self._pidfds[rank], partial(self._died, rank))
        self._loop.every(_PERIOD, self._check)

    def heard_again(self, rank: int) -> None:
        self.silent.remove(rank)
        self._on_up(self._roster.nodes[rank])

    def kill_silent(self) -> None:
        """A stopped node would keep the launch from ending, even one that is not yet declared down."""
        for rank, pidfd in self._pidfds.items():
            member = self._roster.members[rank]
            if _is_stopped(member.pid):
                _fence(member.fork_server)
                with contextlib.suppress(ProcessLookupError):
                    system.kill_by_handle(pidfd)

    def _died(self, rank: int) -> None:
        if (pidfd := self._pidfds.pop(rank, None)) is not None:
            self._loop.unwatch(pidfd)
            os.close(pidfd)
        self.silent.discard(rank)
        self.dead.add(rank)
        self._forget(rank)
        self._declare_dead(rank, for_good=False)
        self._loop.after(_MOURNING, partial(self._declare_dead, rank, for_good=True))

    def _declare_dead(self, rank: int, for_good: bool) -> None:
        self._on_down(self._roster.nodes[rank], "its process died", for_good)

    def _check(self) -> None:
        since, self._checked = self._checked, time.monotonic()
        for rank in self._roster.nodes.keys() - self.silent - self.dead:
            member, nearby = self._roster.members[rank], rank in self._pidfds
            missing = self._links.heard(rank) < since and (not nearby or _is_stopped(member.pid))
            self._missed[rank] = self._missed[rank] + 1 if missing else 0
            if nearby and self._missed[rank] == _STOPPED_CHECKS:
                _fence(member.fork_server)
                self._give_up(rank, "its process is stopped")
            elif self._missed[rank] == _REMOTE_CHECKS:
                self._give_up(rank, f"it has been silent for {_REMOTE_CHECKS * _PERIOD:.0f} s")

    def _give_up(self, rank: int, reason: str) -> None:
        del self._missed[rank]
        self.silent.add(rank)
        self._on_down(self._roster.nodes[rank], reason, False)


def _fence(fork_server: int) -> None:
    """Have a stopped node's workers killed: they must not run beside the jobs' next attempts."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(fork_server, FENCE)
        os.kill(fork_server, signal.SIGCONT)  # It may have been stopped along with its node.


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in b"Tt"
    except OSError:
        return False
