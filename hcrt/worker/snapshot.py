"""All that one rank of a job needs to go on elsewhere, or later. Checkpoints hold it as packed here."""

import itertools
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from hcrt.wire import pickles
from hcrt.wire.blob import Blob
from hcrt.worker import generators
from hcrt.worker.mailbox import Letters

Frozen = Sequence[pickles.Part]


class Snapshot(NamedTuple):
    mark: generators.Mark  # The random generators as the job was first entered.
    point: int
    finished: list[Frozen]  # What each earlier loop returned.
    state: Frozen
    letters: Letters | None
    source: Blob | None = None  # Owns the memory that `state` lies in.

    def pack(self, room: Blob | None = None) -> Blob:
        groups = [*self.finished, self.state]
        heading = pickle.dumps((self.mark, self.point, self.letters, [len(group) for group in groups]))
        return pickles.pack([heading, *itertools.chain.from_iterable(groups)], room)

    @classmethod
    def unpack(cls, blob: Blob) -> "Snapshot":
        parts = iter(pickles.unpack(blob.view))
        mark, point, letters, counts = pickle.loads(next(parts))
        *finished, state = (list(itertools.islice(parts, count)) for count in counts)
        return cls(mark, point, [[bytes(part) for part in group] for group in finished], state, letters, blob)


class _StatePickler(pickles.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # A script defines its classes again when it is entered again, and the state must be of those.
        if isinstance(item, type | types.FunctionType) and item.__module__ == "__main__":
            found: Any = sys.modules["__main__"]
            for name in item.__qualname__.split("."):
                found = getattr(found, name, None)
            if found is item:
                return NotImplemented
        return super().reducer_override(item)


def freeze(state: object) -> Frozen:
    """Pickle a state with the global random generators. Large arrays are referred to, not copied."""
    return _StatePickler().parts((state, generators.get_state()))


def thaw(frozen: Frozen) -> Any:
    state, random_state = pickles.assemble(frozen)
    generators.set_state(random_state)
    return state


def estimate_size(item: Any, depth: int = 3) -> int:
    """Guess the bytes of a state's pickle in constant time."""
    if isinstance(size := getattr(item, "nbytes", None), int):
        return size
    if depth and isinstance(item, dict | list | tuple) and item:
        sample = list(itertools.islice(item.values() if isinstance(item, dict) else item, 8))
        return sum(estimate_size(member, depth - 1) for member in sample) * len(item) // len(sample)
    if depth and type(getattr(item, "__dict__", None)) is dict:
        return estimate_size(item.__dict__, depth)
    return sys.getsizeof(item, 0)
