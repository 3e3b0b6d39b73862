"""An agent on another machine than the host's: it answers the first agent's calls to form a world."""

import contextlib
import time
from collections.abc import Callable

from hcrt.agent.agenda import Agenda
from hcrt.agent.rendezvous import Rendezvous

# Runs the agent's loop until a condition holds, and returns False if the agent has to end first.
Wait = Callable[[Callable[[], object]], bool]

PATIENCE = 15  # Times the silence after which a machine is given up. `hcrt resume` must come within it.


class Follower:
    def __init__(self, rendezvous: Rendezvous, agenda: Agenda) -> None:
        self._folder = rendezvous
        self._agenda = agenda
        self._is_new = True  # It has yet to be in a world.
        self._number = self._answered = rendezvous.latest("agenda")

    @property
    def is_called(self) -> bool:
        return self._folder.latest("call") > self._number

    def next_world(self, wait: Wait) -> Agenda | None:
        """Return None if this agent is left out, or has waited in vain."""
        folder, settings, since = self._folder, self._agenda.settings, time.monotonic()
        decided: Agenda | None = None

        def is_decided() -> bool:
            nonlocal decided
            with contextlib.suppress(OSError):  # A later call may have cleared a file away.
                if (call := folder.latest("call")) > self._answered:
                    folder.put("here", call)
                    self._answered = call
                if call > self._number and folder.has("agenda", call, ""):
                    decided, self._number = folder.get("agenda", call, "", Agenda), call
            if decided and (folder.own in decided.agents or not self._is_new):
                return True
            if self._is_new and not folder.has("new", 0, folder.own) and call == self._number:
                return True
            waited = (time.monotonic() - since) / settings.silence
            # Nobody can resume a temporary run.
            is_orphan = settings.temporary and not self._is_new and waited > 1 and self._has_lost_leader()
            return is_orphan or waited > PATIENCE

        if not self._is_new:
            with contextlib.suppress(OSError):
                folder.put("broken", self._number)
        if not (wait(is_decided) and decided and folder.own in decided.agents):
            return None
        self._agenda, self._is_new = decided, False
        return decided

    def _has_lost_leader(self) -> bool:
        return self._folder.silence(self._agenda.agents[0]) > self._agenda.settings.silence
