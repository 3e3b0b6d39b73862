"""The cube's own ranks on this machine: forking them, serving their PMI, and noticing when one is lost."""

import gc
import logging
import os
import signal
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import msgspec

from hcrt.agent.world import World
from hcrt.ranks.meeting import Meeting
from hcrt.wire import descendants, system
from hcrt.wire.agent import (
    Broken,
    Claim,
    Fetch,
    Formed,
    Keep,
    Leave,
    Left,
    Measure,
    Rejoin,
    Silent,
    Suspend,
    Verdict,
)
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel, encode
from hcrt.wire.control import (
    BarrierIn,
    BarrierOut,
    Detach,
    Drop,
    Failed,
    Forget,
    ModuleMessage,
    Spawn,
    Terminate,
)
from hcrt.wire.loop import Loop
from hcrt.wire.requests import Message, Resize, Stop

log = logging.getLogger(__name__)

_FromRank = (
    Verdict
    | Spawn
    | Terminate
    | Formed
    | Broken
    | Silent
    | Leave
    | Left
    | Suspend
    | Resize
    | Stop
    | Measure
    | BarrierOut
    | Detach
    | Claim
    | Forget
    | Rejoin
    | Keep
    | Fetch
    | Drop
)
# A node is down once it has been stopped for this many of the agent's own checks. So the time that a whole
# run spends suspended does not count, and neither does a node's being short of CPU.
_CHECK_PERIOD, _STOPPED_CHECKS = 1.0, 4


class LocalRanks:
    def __init__(
        self,
        loop: Loop,
        meeting: Meeting,
        world: str,
        machines: Sequence[int],
        handle: Callable[[int, Any, list[Blob]], object],
        on_stopped: Callable[[int], object],
    ) -> None:
        self.pids: dict[int, int] = {}  # The rank of each that lives.
        self.stopped: Counter[int] = Counter()  # For how many checks each stopped one has been so.
        self._loop = loop
        self._meeting = meeting
        self._handle = handle
        self._on_stopped = on_stopped
        self.world = World(loop, world, 0, machines, self._on_pmi, lambda _: self.pids)
        self._channels: dict[int, LoopChannel] = {}
        self._at_barrier: dict[int, dict[str, str]] = {}
        self._discarded: set[int] = set()
        self._checking = False

    def fork(
        self, rank: int, cpus: Sequence[int], kept: set[int], live: Callable[[socket.socket], NoReturn]
    ) -> None:
        """The rank inherits only the descriptors that are `kept`, and so none of a running worker's."""
        ours, theirs = socket.socketpair()
        self._channels[rank] = LoopChannel(self._loop, ours, _FromRank, partial(self._handle, rank), _ignore)
        pmi, agent = self.world.connect(rank), os.getpid()
        variables = self.world.variables(rank, os.environ)
        gc.freeze()  # Or each rank's collections would copy every page that holds an object.
        if not (pid := os.fork()):
            system.die_with_parent()
            if os.getppid() != agent:
                os._exit(1)
            signal.set_wakeup_fd(-1)
            system.close_all_but({*kept, theirs.fileno(), pmi})
            os.sched_setaffinity(0, cpus)
            os.environ.update(variables, PMI_FD=str(pmi), PMI_RANK=str(rank))
            live(theirs)
        self.pids[pid] = rank
        theirs.close()
        os.close(pmi)

    def send(self, rank: int, message: Message, blobs: Sequence[Blob] = ()) -> None:
        if channel := self._channels.get(rank):
            channel.send(message, blobs)

    def discard(self, rank: int) -> None:
        """Kill a rank, and hear nothing more of what it has said."""
        self._discarded.add(rank)
        self._channels[rank].close()
        descendants.kill(pid for pid, its_rank in self.pids.items() if its_rank == rank)

    def signal(self, number: int) -> None:
        descendants.kill(self.pids, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        while self.pids:
            os.waitpid(self.pids.popitem()[0], 0)
        self.stopped.clear()
        while self._channels:
            rank, channel = self._channels.popitem()
            channel.close()
            self.world.disconnect(rank)
        self.world.close()

    def changed(self, pid: int, status: int) -> int | None:
        """Take note of what `waitpid` says of a rank. If it has ended, hear its last words and return it."""
        rank = self.pids[pid]
        self.stopped.pop(rank, None)
        if os.WIFSTOPPED(status):
            self.stopped[rank] = 0
            if not self._checking:
                self._check()
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            return None
        del self.pids[pid]
        channel = self._channels[rank]
        was_discarded = rank in self._discarded
        while not channel.closed and channel.serve():
            pass
        channel.close()
        if status and not was_discarded:
            how = system.describe_exit(os.waitstatus_to_exitcode(status))
            log.warning("%s (pid %d) %s", f"the node of rank {rank}" if rank else "the host", pid, how)
        return rank

    def _check(self) -> None:
        for rank in list(self.stopped):
            self.stopped[rank] += 1
            if self.stopped[rank] >= _STOPPED_CHECKS:
                self._on_stopped(rank)
        self._checking = bool(self.stopped)
        if self._checking:
            self._loop.after(_CHECK_PERIOD, self._check)

    def _on_pmi(self, rank: int, event: ModuleMessage) -> None:
        if isinstance(event, Failed):
            log.error("rank %d %s", rank, event.cause)
            descendants.kill((pid for pid, its_rank in self.pids.items() if its_rank == rank), signal.SIGABRT)
        if not (isinstance(event, BarrierIn) and self.pids):
            return
        self._at_barrier[rank] = event.values
        if len(self._at_barrier) == len(self._channels):
            ranks, self._at_barrier = self._at_barrier, {}
            own = {key: value for values in ranks.values() for key, value in values.items()}
            everyone = map(msgspec.msgpack.decode, self._meeting.allgather(encode(own)))
            self.world.release(ranks, {key: value for values in everyone for key, value in values.items()})


def _ignore() -> None:
    pass
