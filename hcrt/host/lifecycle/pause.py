"""Brings every rank of a job to the same safe point, and has them save their state there.

Each rank holds at the first safe point that it comes to. The target is the furthest point that any rank has
reached or is bound to reach, and rises as the host learns more. So a rank is never held for long at a step
that a peer has already entered, and no step costs a collective.
"""

from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path

from hcrt.host.lifecycle.core import Core, Send
from hcrt.host.lifecycle.crews import Crew
from hcrt.host.lifecycle.phases import SLOWEST_RATE
from hcrt.host.lifecycle.run import Run
from hcrt.wire.blob import Blob
from hcrt.wire.control import NEVER, HoldAt, ModuleMessage, Position, Save, Saved


class Pause:
    def __init__(self, core: Core, run: Run, timeout: float = inf) -> None:
        """Ranks that seldom talk can be hours apart. With a `timeout` they must meet within it."""
        assert run.pace
        self.point = 0
        self.saves: dict[int, tuple[Saved, Sequence[Blob]]] = {}  # By rank.
        self._core = core
        self._run = run
        self._crew = run.crew
        self._pace = run.pace
        self._serial = next(core.serials)  # It tells this pause's messages from those of earlier ones.
        self._holding: set[int] = set()
        self._meet_by = core.steady + timeout
        self._crew.send(HoldAt(self._crew.id, self._serial, 0))
        self._allow_steps()

    @property
    def is_held(self) -> bool:
        return len(self._holding) == len(self._crew.nodes)

    @property
    def is_saved(self) -> bool:
        return len(self.saves) == len(self._crew.nodes)

    def handle(self, rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> str:
        """Take in a message of the crew, and say why the pause has failed if it has."""
        match message:
            case Position(pause=self._serial) if not self.is_held:
                if message.point > self.point:
                    self.point = message.point
                    self._holding.clear()
                    self._crew.send(HoldAt(self._crew.id, self._serial, self.point))
                if message.holding and message.point == self.point:
                    self._holding.add(rank)
                self._allow_steps()
            case Saved(pause=self._serial):
                if message.error:
                    return f"rank {rank} {message.error}"
                self.saves[rank] = message, blobs
        return ""

    def save(self, successor: Crew | None = None, files: Mapping[int, Path] | None = None) -> None:
        """Send each rank's state to the same rank of another crew, to its file, or else to the host."""
        for rank, node in enumerate(self._crew.nodes):
            save = Save(self._crew.id, self._serial)
            if successor:
                save.node, save.successor = successor.nodes[rank], successor.id
            elif files and rank in files:
                save.file = str(files[rank])
            self._core.commands.append(Send([node], save))
        self._run.enter("saving", self._pace.state_bytes * len(self._crew.nodes) / SLOWEST_RATE)

    def end(self) -> None:
        """Let the job go on."""
        self._crew.send(HoldAt(self._crew.id, self._serial, NEVER))
        self._run.enter("running")

    def why_late(self) -> str:
        """Say what a pause that has reached its deadline was waiting for."""
        seconds = f"{self._run.allowed:.0f} s"
        if self._run.phase == "saving":
            return f"its state was not saved in {seconds}"
        if self._core.steady >= self._meet_by:
            return "its slowest rank did not catch up with its fastest"
        # Which of them hangs, and which only wait for it, cannot be told from here.
        late = sorted(set(range(len(self._crew.nodes))) - self._holding)
        listed = ", ".join(map(str, late[:8])) + ", ..." * (len(late) > 8)
        return f"a step did not end in {seconds}, on rank {listed}"

    def _allow_steps(self) -> None:
        steps = 3 * self._pace.step_seconds
        self._run.enter("pausing", steps, most=self._meet_by - self._core.steady)
