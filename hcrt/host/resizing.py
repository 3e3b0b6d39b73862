"""The host's part in `hcrt resize`: it empties the nodes that go, and then makes way for a new host."""

import time
from collections.abc import Callable

from hcrt.errors import Refused
from hcrt.host.sessions import Session
from hcrt.schedule.checks import check_size
from hcrt.schedule.nodeset import node_set
from hcrt.schedule.records import Options
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import counted
from hcrt.wire.agent import Resized
from hcrt.wire.requests import Message, Resize


class Resizing:
    """The client asks the new host again, which finds that there is nothing left to do."""

    def __init__(self, scheduler: Scheduler, tell_agent: Callable[[Message], object]) -> None:
        self._scheduler = scheduler
        self._tell_agent = tell_agent
        self._asker: tuple[Session, int] | None = None
        self._leaving: tuple[int, ...] | None = None  # Once the agent has found room for the new size.
        self._drained: list[int] = []

    @property
    def is_ready(self) -> bool:
        return self._leaving is not None and not self._scheduler.is_in_use(node_set(self._leaving))

    def serve(self, session: Session, ticket: int, request: Resize) -> None:
        run_state = self._scheduler.run_state
        assert run_state.launch
        if self._asker and self._leaving is None:
            raise Refused("the cube is being resized: try again when that is done")
        check_size(Options(), request.size, run_state.launch.topology, run_state.launch.allocator)
        for job in run_state.jobs.values() if request.size < self._scheduler.network.size else ():
            if job.state == "queued" and (size := job.options.ranks * job.options.threads) > request.size:
                raise Refused(f"job {job.id} needs {counted(size, 'node')}: wait for it, or cancel it")
        self._give_up("a later resize has taken its place")
        self._asker = session, ticket
        self._tell_agent(request)

    def laid_out(self, layout: Resized) -> None:
        assert self._asker
        if layout.error:
            self._give_up(layout.error)
        elif layout.is_current:
            self._asker[0].reply(self._asker[1])
            self._asker = None
        else:
            self._leaving, states = layout.leaving, self._scheduler.run_state.node_states
            self._drained = [node for node in layout.leaving if states[node] == "up"]
            for node in self._drained:
                self._scheduler.drain(time.time(), node)

    def _give_up(self, why: str) -> None:
        if self._asker:
            self._asker[0].refuse(self._asker[1], why)
        while self._drained:
            self._scheduler.undrain(time.time(), self._drained.pop())
        self._asker = self._leaving = None
