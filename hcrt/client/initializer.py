"""A cube's `initializer`, which every process calls before its first job.

A script's functions travel by value, each with copies of the globals that it uses. So that a job sees what
the initializer has done, it gets the initializer's own copy of each global that this assigns or could change.
"""

import dis
import os
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from hcrt.client.job import Shared
from hcrt.wire import calls
from hcrt.wire.pickles import PLAIN, Pickler


class Initializer(Pickler):
    def __init__(
        self, function: Callable[..., object], args: Sequence[Any], share: Callable[[Any], Shared]
    ) -> None:
        super().__init__()
        # By the identity of each module's globals: one of its functions, and the names that jobs share.
        self._scopes: dict[int, tuple[FunctionType, set[str]]] = {}
        self.dump(function)
        self.token = os.urandom(8).hex()
        self.share = share((function, tuple(args), [first for first, _ in self._scopes.values()]))

    def reducer_override(self, item: Any) -> Any:
        reduced = super().reducer_override(item)
        if type(item) is FunctionType and reduced is not NotImplemented:
            _, names = self._scopes.setdefault(id(item.__globals__), (item, set()))
            used = reduced[2][1]["__globals__"]
            names.update(_assigned(item.__code__), (name for name in used if _can_change(used[name])))
        return reduced

    def adapt(self, function: FunctionType, reduced: Any) -> Any:
        """Return how a job's function is pickled, given how cloudpickle would do it."""
        if (scope := self._scopes.get(id(function.__globals__))) is None:
            return reduced
        make, args, state, _, _, set_state = reduced
        for name in scope[1]:
            state[1]["__globals__"].pop(name, None)
        place = self.token, list(self._scopes).index(id(function.__globals__)), scope[1]
        return make, args, (set_state, state, *place), None, None, calls.set_initialized_state


def _can_change(value: object) -> bool:
    return type(value) not in PLAIN and not isinstance(value, ModuleType | FunctionType)


def _assigned(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL")
    for inner in code.co_consts:
        yield from _assigned(inner) if isinstance(inner, CodeType) else ()
