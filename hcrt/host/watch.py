"""Decides which nodes are alive."""

import contextlib
import os
import signal
import time
from functools import partial
from typing import TYPE_CHECKING

from hcrt.wire.spawning import FENCE

if TYPE_CHECKING:
    from hcrt.host.host import Host

_PERIOD = 1.0
# On this machine the kernel says whether a silent node is stopped or merely starved. Elsewhere silence is all
# there is to go by, and it must outlast a busy machine and a network's hiccup.
_STOPPED_SILENCE, _REMOTE_SILENCE = 3.0, 20.0


class Watch:
    def __init__(self, host: "Host") -> None:
        self.silent: set[int] = set()  # The ranks that are down, but may come back.
        self.dead: set[int] = set()
        self._host = host
        self._awake_since = self._checked = time.monotonic()
        self._pidfds: dict[int, int] = {}
        for rank in filter(host.roster.nearby, host.roster.nodes):
            try:
                self._pidfds[rank] = os.pidfd_open(host.roster.members[rank].pid)
            except ProcessLookupError:
                host.loop.after(0, partial(self._died, rank))
            else:
                host.loop.watch(self._pidfds[rank], partial(self._died, rank))
        host.loop.after(_PERIOD, self._check)

    def is_up(self, node: int) -> bool:
        rank = self._host.roster.ranks[node]
        return rank not in self.silent and rank not in self.dead

    def heard_again(self, rank: int) -> None:
        self.silent.remove(rank)
        self._host.node_up(self._host.roster.nodes[rank])

    def kill_silent(self) -> None:
        """A stopped node would keep the launch from ending."""
        for rank in self.silent & self._pidfds.keys():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfds[rank], signal.SIGKILL)

    def _died(self, rank: int) -> None:
        if (pidfd := self._pidfds.pop(rank, None)) is not None:
            self._host.loop.unwatch(pidfd)
            os.close(pidfd)
        self.silent.discard(rank)
        self.dead.add(rank)
        self._host.courier.forget(rank)
        self._host.node_down(self._host.roster.nodes[rank], "its process died", for_good=True)

    def _check(self) -> None:
        host, now = self._host, time.monotonic()
        if now - self._checked > 3 * _PERIOD:  # The host itself was suspended, so it has heard nobody.
            self._awake_since = now
        self._checked = now
        for rank in host.roster.nodes.keys() - self.silent - self.dead:
            silence, member = now - max(host.links.heard(rank), self._awake_since), host.roster.members[rank]
            if rank not in self._pidfds:
                if silence > _REMOTE_SILENCE:
                    self._give_up(rank, f"it has been silent for {silence:.0f} s")
            elif silence > _STOPPED_SILENCE and _is_stopped(member.pid):
                with contextlib.suppress(ProcessLookupError):  # Its workers must not run beside the rerun.
                    os.kill(member.fork_server, FENCE)
                self._give_up(rank, "its process is stopped")
        host.loop.after(_PERIOD, self._check)

    def _give_up(self, rank: int, reason: str) -> None:
        self.silent.add(rank)
        self._host.node_down(self._host.roster.nodes[rank], reason, for_good=False)


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in b"Tt"
    except OSError:
        return False
