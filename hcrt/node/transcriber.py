"""Keeps a transcript for each of a node's modules, until the host says that all of it is safe elsewhere."""

from collections.abc import Sequence

from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    NEVER,
    BarrierIn,
    Batch,
    Failed,
    Gone,
    HoldAt,
    Joined,
    ModuleMessage,
    Output,
    Report,
    Returned,
    Settled,
    Spawn,
    Terminate,
    Usage,
)
from hcrt.wire.mail import Undelivered
from hcrt.wire.requests import Message
from hcrt.wire.roster import Place
from hcrt.wire.transcript import Transcript


class Transcriber:
    def __init__(self, places: dict[int, Place]) -> None:
        self.current: dict[int, Transcript] = {}  # By crew, for as long as the node holds the module.
        self.earlier: list[Transcript] = []
        self._places = places

    def command(self, command: ModuleMessage) -> None:
        if isinstance(command, Spawn):
            own = [self._places[node] for node in command.own]
            order = command if command.work else None
            self.current[command.crew] = Transcript(command.crew, command.rank, own, order=order)
        elif not (transcript := self.current.get(command.crew)):
            return
        elif isinstance(command, Batch):
            self._begin(transcript, command)
        elif isinstance(command, Terminate) and transcript.terminated_at is None:
            transcript.terminated_at = len(transcript.events)
        elif isinstance(command, HoldAt):
            transcript.hold = command
            transcript.was_let_go |= command.point == NEVER

    def event(self, crew: int, event: Message, blobs: Sequence[Blob]) -> None:
        if not (transcript := self.current.get(crew)):
            return
        match event:
            case Output():
                event.serial = transcript.serial = transcript.serial + 1
                if transcript.order:
                    transcript.outputs.append(event)
            case Report(outcomes=b"", idle=False, unstarted=0):
                pass
            case Report() | Failed() | Joined() | Returned() | BarrierIn() | Undelivered():
                transcript.events.append((event, list(blobs)))
            case Usage():
                transcript.usage = event
            case Gone():
                transcript.events.append((event, []))
                del self.current[crew]
                if transcript.order:
                    self.earlier.append(transcript)

    def arrive(self, transcript: Transcript, own: Sequence[int]) -> None:
        transcript.own, transcript.move = [self._places[node] for node in own], 0
        self.current[transcript.crew] = transcript

    def settle(self, settled: Settled) -> None:
        for receipt in settled.receipts:
            if transcript := self.current.get(receipt.crew):
                transcript.outputs = [each for each in transcript.outputs if each.serial > receipt.serial]
                transcript.logged = receipt.job, receipt.lines
        if settled.before:
            self._drop(settled.before, set(settled.open))

    def _drop(self, before: int, open: set[int]) -> None:
        def is_settled(transcript: Transcript) -> bool:
            order = transcript.order
            return order is not None and order.run < before and order.run not in open

        self.earlier = [transcript for transcript in self.earlier if not is_settled(transcript)]
        for old in filter(is_settled, list(self.current.values())):
            self.current[old.crew] = Transcript(old.crew, old.rank, old.own, old.serial)

    def _begin(self, old: Transcript, batch: Batch) -> None:
        if old.order:
            self.earlier.append(old)
        early = [] if old.order else old.events  # A crew that was started ahead may be at a barrier.
        self.current[old.crew] = Transcript(old.crew, old.rank, old.own, old.serial, batch, early)
