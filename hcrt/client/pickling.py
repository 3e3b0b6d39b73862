"""Pickles a call as it is submitted, and notes which jobs and shares it refers to."""

import dis
import functools
import operator
import pickle
import sys
from collections.abc import Callable
from concurrent.futures import Future
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from hcrt.client.captures import refuse_captured_rank, unseeded_generators
from hcrt.client.endings import command_result
from hcrt.client.initializer import Initializer
from hcrt.client.job import Job, Shared
from hcrt.errors import Refused
from hcrt.store.results import stored_result
from hcrt.wire import calls
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.pickles import PLAIN, Pickler

_MOST_REMEMBERED = 256
_LONGEST_CONSTANT = 1 << 16
_REACH_VARIABLES = frozenset({"globals", "exec", "eval", "__globals__", "f_globals", "_getframe"})
_REACH_ATTRIBUTES = frozenset({"setattr", "vars", "__dict__"})


class _Applied:
    """Stands for what a function returns when the worker calls it, as it opens the pickle."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class CallPickler(Pickler):
    def __init__(self, owner: object, parallel: bool, initializer: Initializer | None = None) -> None:
        super().__init__()
        self.jobs: list[Job[Any]] = []  # Those without a result yet.
        self.shares: list[Shared] = []
        self._owner = owner
        self._parallel = parallel
        self._unseeded: set[int] = set()
        self._initializer = initializer

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Future):
            if item.done() and not item.cancelled() and item.exception() is None:
                return calls.identity, (item.result(),)
            if not (isinstance(item, Job) and item.client is self._owner):
                raise Refused("an argument is another executor's future, with no result: pass its result()")
            self.jobs.append(item)
            if item.argv:
                return command_result, (item.argv, _Applied(calls.result_of, item.id))  # That is its log.
            if item.kept_in:
                return stored_result, (item.kept_in, item.id)
            return calls.result_of, (item.id,)
        if isinstance(item, Shared):
            if item.client is not self._owner:
                raise Refused("an argument was shared with another cube: share it with this one")
            self.shares.append(item)
            return calls.shared, (item.id,)
        if type(item) is FunctionType and not _is_importable(item):
            captured = captured_by(item)
            self._unseeded.update(map(id, unseeded_generators(item, captured)))
            if self._parallel:
                refuse_captured_rank(item, captured)
        if id(item) in self._unseeded:  # The job makes its own.
            bits = getattr(item, "bit_generator", None)
            return type(item), (_Applied(type(bits)),) if bits else ()
        reduced = super().reducer_override(item)
        if self._initializer and type(item) is FunctionType and reduced is not NotImplemented:
            return self._initializer.adapt(item, reduced)
        return reduced


# Pickling a function by value costs more than running a short job, so the pickle of one that refers only
# to things that cannot change is kept, with those things.
_remembered: dict[tuple[CodeType, bool, int], tuple[list[Any], bytes]] = {}


def pickle_call(
    owner: object, parallel: bool, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[bytes | Blob, CallPickler | None]:
    """Return the call's payload, and the pickler if one was needed."""
    constant = _constant_pickle(function, parallel) if type(function) is FunctionType else None
    call = constant or function, args, kwargs
    is_plain = (
        (constant or (type(function) is BuiltinFunctionType and _is_constant(function)))
        and not kwargs
        and PLAIN.issuperset(map(type, args))
    )
    if is_plain and len(data := pickle.dumps(call, 5)) < LARGE:
        return data, None
    pickler = CallPickler(owner, parallel)
    return pickler.payload(call), pickler


def pickle_initialized_call(
    initializer: Initializer,
    owner: object,
    parallel: bool,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[bytes | Blob, CallPickler]:
    """Like `pickle_call`, for a call that is opened only once the initializer has been run."""
    pickler = CallPickler(owner, parallel, initializer)
    pickler.shares.append(initializer.share)
    first = _Applied(calls.initialize, initializer.token, initializer.share.id)
    return pickler.payload(_Applied(operator.getitem, (first, (function, args, kwargs)), 1)), pickler


def _constant_pickle(function: FunctionType, parallel: bool) -> bytes | None:
    parts: list[Any] = []
    if not _gather(function, parts, 4):
        return None
    key = function.__code__, parallel, len(sys.modules)  # The pickle names the submodules that it needs.
    known, pickled = _remembered.get(key, ((), b""))
    if len(known) != len(parts) or not all(map(operator.is_, known, parts)):
        pickled = bytes(CallPickler(None, parallel).parts(function)[0])
        if len(pickled) > _LONGEST_CONSTANT:
            return None
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = parts, pickled
    return pickled


def _gather(function: FunctionType, parts: list[Any], depth: int) -> bool:
    """List all that a function's pickle depends on, and return whether none of it can change."""
    if _is_importable(function):
        parts.append(function)
        return True
    code, captured = function.__code__, captured_by(function)
    if function.__dict__ or function.__kwdefaults__ or _names(code).assigns_variables:
        return False
    parts += code, function.__name__, function.__qualname__, function.__doc__, *captured
    for value in (*captured.values(), *(function.__defaults__ or ())):
        if type(value) is FunctionType:
            if _names(code).assigns_attributes and not _is_importable(value):  # It may count its calls there.
                return False
            if not (depth and _gather(value, parts, depth - 1)):
                return False
        elif _is_constant(value):
            parts.append(value)
        else:
            return False
    return True


def _is_constant(value: object) -> bool:
    kind = type(value)
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)  # type: ignore[attr-defined]
    if kind is ModuleType:  # One that cannot be imported by its name is pickled with all its variables.
        return bool(cloudpickle.cloudpickle._should_pickle_by_reference(value))
    return kind in PLAIN or kind.__name__ == "Intracomm" or _is_importable(value)


def _is_importable(item: Any) -> bool:
    """Whether a class or a function is pickled by its name."""
    if not isinstance(item, type | FunctionType) or item.__module__ == "__main__":
        return False
    found = getattr(sys.modules.get(item.__module__), item.__qualname__, None)
    return found is item and not cloudpickle.list_registry_pickle_by_value()


def captured_by(function: FunctionType) -> dict[str, Any]:
    """Return the globals and the outer variables that a function reads."""
    scope, code = function.__globals__, function.__code__
    captured = {name: scope[name] for name in _names(code).globals if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return captured


class _Names(NamedTuple):
    globals: tuple[str, ...]  # That the code reads.
    assigns_variables: bool  # Global ones, or those of an outer function.
    assigns_attributes: bool


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    """Return what code, and the code within it, reads and may change."""
    names: dict[str, None] = {}
    variables = not _REACH_VARIABLES.isdisjoint(code.co_names)
    attributes = not _REACH_ATTRIBUTES.isdisjoint(code.co_names)
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names[name] = None
        variables |= operation in ("STORE_GLOBAL", "DELETE_GLOBAL")
        variables |= operation in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars
        attributes |= operation == "STORE_ATTR"
    for inner in (_names(each) for each in code.co_consts if isinstance(each, CodeType)):
        names |= dict.fromkeys(inner.globals)
        variables |= inner.assigns_variables
        attributes |= inner.assigns_attributes
    return _Names(tuple(names), variables, attributes)
