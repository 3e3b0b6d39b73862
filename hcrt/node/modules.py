"""The modules that a node holds, from their spawning or attaching until their exit or detaching."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hcrt.node.inbox import Inbox
from hcrt.node.module import Module, OwnModule, failure_of
from hcrt.node.outbox import Outbox
from hcrt.node.records import ModuleRecord, Records
from hcrt.node.shares import ShareFetcher
from hcrt.node.uplink import Uplink
from hcrt.wire import descendants, system
from hcrt.wire.agent import NEVER_STARTED, Attached, Claim, Exited, Released, Remark
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel
from hcrt.wire.control import (
    Attach,
    BarrierOut,
    Detach,
    Failed,
    Forget,
    Gone,
    ModuleMessage,
    Reattached,
    Recall,
    Spawn,
    Terminate,
)


class _Awaited(NamedTuple):
    """A command that waits for the agent's answer, and the later ones for that crew, which wait behind it."""

    command: Spawn | Detach | Attach
    later: list[tuple[ModuleMessage, Sequence[Blob]]]
    record: ModuleRecord | None = None


class Modules:
    def __init__(
        self,
        uplink: Uplink,
        agent: Channel,
        inbox: Inbox,
        outbox: Outbox,
        shares: ShareFetcher,
        records: Records,
    ) -> None:
        self.records = records
        self._uplink = uplink
        self._agent = agent
        self._parts = inbox, outbox, shares, agent
        self._awaited: dict[int, _Awaited] = {}  # By crew, as below.
        self._modules: dict[int, Module] = {}

    def handle_host(self, command: ModuleMessage, blobs: Sequence[Blob]) -> None:
        crew = command.crew
        if isinstance(command, Forget):
            self.records.forget(command)
            self._agent.send(command)
        elif awaited := self._awaited.get(crew):
            awaited.later.append((command, blobs))
            if isinstance(command, Terminate) and isinstance(awaited.command, Spawn):  # It may never start.
                self._agent.send(command)
        elif isinstance(command, Spawn) or (isinstance(command, Detach) and crew in self._modules):
            self._awaited[crew] = _Awaited(command, [])
            self._agent.send(command)
        elif isinstance(command, Attach) and (record := self.records.take(command)):
            self._awaited[crew] = _Awaited(command, [], record)
            self._uplink.transcriber.arrive(record.transcript, command.own)
            place = ",".join(map(self._uplink.network.name, command.nodes))
            self._agent.send(Claim(crew, command.rank, command.own, place))
        elif isinstance(command, BarrierOut):
            self._agent.send(command)
        elif module := self._modules.get(crew):
            if isinstance(command, Recall) and module.has_ended:
                return  # Its exit will be the answer, however late the agent tells of it.
            module.handle(command, blobs)
            if isinstance(command, Terminate):
                self._agent.send(command)

    def handle_agent(self, event: Any, blobs: Sequence[Blob]) -> None:
        match event:
            case Attached():
                self._attach(event, blobs, self._awaited[event.crew])
                self._go_on(event.crew)
            case Released():
                module, command = self._modules.pop(event.crew), self._awaited[event.crew].command
                assert isinstance(command, Detach)
                self.records.send(command, module.rank, module.detach())
                del self._uplink.transcriber.current[event.crew]
                self._go_on(event.crew)
            case Exited():
                self._exited(event)
                self._go_on(event.crew)
            case Remark() | Failed() if event.crew in self._modules:
                self._modules[event.crew].handle_agent(event)

    def __len__(self) -> int:
        return len(self._modules.keys() | self._awaited.keys())

    def detach_all(self, move: int) -> None:
        """Give every worker back to the agent, with no further job of its batch left to start."""
        for crew in self._modules.keys() | self._awaited.keys():
            self.handle_host(Recall(crew), ())
            self.handle_host(Detach(crew, move, self._uplink.address), ())

    def kill_remnants(self) -> None:
        """The agent has died, so the kernel kills each worker's process group. End what has left those."""
        for module in self._modules.values():
            descendants.kill(pids := descendants.tagged(module.attached.tag))
            system.unlink_mpi_memory(module.attached.world, [module.attached.pid, *pids])

    def _attach(self, attached: Attached, ends: Sequence[Blob], awaited: _Awaited) -> None:
        command, uplink = awaited.command, self._uplink
        assert not isinstance(command, Detach)
        module = self._modules[attached.crew] = (
            OwnModule(uplink, command.rank, attached, ends, *self._parts)
            if ends[2:]
            else Module(uplink, command.rank, attached, ends)
        )
        if isinstance(command, Attach) and awaited.record:
            module.resume(awaited.record)
            uplink.tell(Reattached(attached.crew, command.move))

    def _exited(self, exited: Exited) -> None:
        if module := self._modules.pop(exited.crew, None):
            module.handle_agent(exited)
            return
        if exited.error == NEVER_STARTED:  # The next host is not to hear of it.
            self._uplink.transcriber.current[exited.crew].order = None
        failure = failure_of(exited.code)
        failure.crew = exited.crew
        if exited.error:
            failure.cause = f"could not start: {exited.error}"
        self._uplink.tell(failure)
        self._uplink.tell(Gone(exited.crew, False))

    def _go_on(self, crew: int) -> None:
        if awaited := self._awaited.pop(crew, None):
            for command in awaited.later:
                self.handle_host(*command)
