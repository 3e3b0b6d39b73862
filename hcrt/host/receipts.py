"""Tells nodes what they need not keep for a later host: what the journal, the logs and the clients have."""

from collections import defaultdict
from functools import partial

from hcrt.fabric.control import ToNode
from hcrt.host.lifecycle.machine import LifeCycle
from hcrt.host.recorder import Recorder
from hcrt.host.sessions import Listener
from hcrt.wire.blob import LARGE
from hcrt.wire.control import OutputReceipt, Settled
from hcrt.wire.loop import Loop

_PERIOD = 1.0


class Receipts:
    def __init__(
        self, loop: Loop, life: LifeCycle, recorder: Recorder, listener: Listener, send: ToNode
    ) -> None:
        self.holders: set[int] = set()  # The nodes that may keep something.
        self.is_due = False
        self.large: set[int] = set()  # The crews whose runs have sent a large result.
        self._life = life
        self._recorder = recorder
        self._listener = listener
        self._send = send
        self._outputs: dict[tuple[int, int], OutputReceipt] = {}  # By node and crew.
        self._size = 0
        self._is_waiting = False
        self._last_runs: tuple[int, int] = 0, 0
        loop.every(_PERIOD, partial(setattr, self, "is_due", True))

    @property
    def is_idle(self) -> bool:
        return not (self._is_waiting or self.is_due)

    def released(self, crew: int) -> None:
        """A run has ended. If its results are large, its workers want to use their memory again at once."""
        if crew in self.large:
            self.large.remove(crew)
            self.is_due = True

    def logged(self, node: int, receipt: OutputReceipt, size: int) -> None:
        self._outputs[node, receipt.crew] = receipt
        self._size += size
        self.is_due |= self._size >= LARGE

    def issue(self) -> None:
        """Call this once the recorder has been handed the round's records, and the clients' news."""
        if self._is_waiting:
            return
        life, receipts = self._life, defaultdict[int, list[OutputReceipt]](list)
        for (node, _), receipt in self._outputs.items():
            # Until its start is recorded, a log does not show where the attempt begins.
            if life.core.jobs[receipt.job].state != "queued":
                receipts[node].append(receipt)
        messages = [(node, Settled(each)) for node, each in receipts.items()]
        if (runs := (life.core.released, len(self.holders))) != self._last_runs:
            closing = Settled([], next(life.core.serials), tuple(run.serial for run in life.runs.values()))
            messages += [(node, closing) for node in self.holders]
            self.holders &= {node for run in life.runs.values() for node in run.crew.nodes}
            self._last_runs = runs[0], len(self.holders)
        self._outputs, self._size, self.is_due, self._is_waiting = {}, 0, False, bool(messages)
        if messages:
            self._recorder.when_written(partial(self._listener.when_sent, partial(self._deliver, messages)))

    def _deliver(self, messages: list[tuple[int, Settled]]) -> None:
        self._is_waiting = False
        for node, message in messages:
            self._send(node, message)
