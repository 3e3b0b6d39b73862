"""Notices when some ranks of a job have left and the others have not, which is how MPI jobs hang."""

from collections.abc import Collection

from hcrt.host.lifecycle.crews import Crew
from hcrt.wire.control import Gone, Joined, ModuleMessage, Returned

REVIEW_DELAY = 0.5  # Ranks that end within this long of each other have ended together.


class Stragglers:
    def __init__(self) -> None:
        self.note = ""  # What the journal says of them.
        self.returned: set[int] = set()
        self._joined: set[int] = set()
        self._unfinalised: list[int] = []  # They exited with code 0, but never finalised MPI.

    def handle(self, rank: int, message: ModuleMessage) -> None:
        if isinstance(message, Joined):
            self._joined.add(rank)
        elif isinstance(message, Gone | Returned):
            self.returned.add(rank)
        if isinstance(message, Gone) and not message.finalised:
            self._unfinalised.append(rank)

    def deadlock(self, crew: Crew) -> str:
        """Say why the ranks that are left can never end, if that is so."""
        if not (self._unfinalised and self._joined.intersection(crew.present.values()) - self.returned):
            return ""
        rank = self._unfinalised[0]
        missed = "MPI_Finalize" if rank in self._joined else "MPI_Init"
        return f"rank {rank} exited without calling {missed}, and its peers wait for it"

    def describe(self, crew: Crew) -> str:
        # On one machine the only PMI barrier is that of MPI_Finalize.
        returned = self.returned | crew.at_barrier.keys()
        others = set(crew.present.values()) - returned
        return f"{_ranks(returned)} returned, and {_ranks(others)} not" if returned and others else ""


def _ranks(ranks: Collection[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    listed = ", ".join(map(str, sorted(ranks)[:8])) + more
    return f"rank {listed} has" if len(ranks) == 1 else f"ranks {listed} have"
