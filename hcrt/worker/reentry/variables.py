"""Tells a job's own code from that of libraries, and finds the variables that this code can use."""

import contextlib
import ctypes
import dis
import enum
import functools
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from hcrt.wire.installed import HCRT, is_installed
from hcrt.worker.here import here
from hcrt.worker.reentry import kinds, memos, stacks
from hcrt.worker.sources import names_in

UNBOUND = object()
MEMO = "its cached results"  # The name of that variable of a `functools.cache`.
OPERAND = "operand "  # With its place on the stack, the name of a value that waits for a call to return.

_PLACE_FIELDS = frozenset({"resumed", "attempt", "node", "nodes"})  # Those of `here()` that change.


class Variable(NamedTuple):
    """A name and what holds it: globals, a cell, a running call, a class, a function or a handle."""

    holder: Any
    name: str

    def get(self) -> Any:
        holder, name = self
        if isinstance(holder, FrameType) and name.startswith(OPERAND):
            return stacks.operands(holder).get(int(name.removeprefix(OPERAND)), UNBOUND)
        if isinstance(holder, FrameType):
            with _locals_of(holder) as values:
                return values.get(name, UNBOUND)
        if isinstance(holder, CellType):
            with contextlib.suppress(ValueError):
                return holder.cell_contents
            return UNBOUND
        if isinstance(holder, dict | type):
            return (vars(holder) if isinstance(holder, type) else holder).get(name, UNBOUND)
        return memos.entries(holder) if name == MEMO else getattr(holder, name, UNBOUND)

    def set(self, value: Any) -> None:
        holder, name = self
        if isinstance(holder, FrameType) and name.startswith(OPERAND):
            stacks.replace(holder, int(name.removeprefix(OPERAND)), value)
        elif isinstance(holder, FrameType):
            with _locals_of(holder) as values:
                values[name] = value
                if sys.version_info < (3, 13):
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(holder), 0)
        elif isinstance(holder, CellType):
            holder.cell_contents = value
        elif isinstance(holder, dict):
            holder[name] = value
        elif name == MEMO:
            memos.refill(holder, value)
        else:
            setattr(holder, name, value)

    def delete(self) -> None:
        holder, name = self
        if isinstance(holder, dict):
            del holder[name]
        else:
            delattr(holder, "cell_contents" if isinstance(holder, CellType) else name)


def _is_of_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & 1)


@contextlib.contextmanager
def _locals_of(frame: FrameType) -> Iterator[Any]:
    values = frame.f_locals
    try:
        yield values
    finally:
        # A function's frame keeps this copy, and so would keep old arrays alive. A module's is no copy.
        if sys.version_info < (3, 13) and _is_of_function(frame):
            values.clear()


class OwnCode:
    """The job's own code, as seen from one call of `iterate`."""

    def __init__(self, caller: FrameType) -> None:
        frames, frame = [], caller
        while frame.f_back and not frame.f_code.co_filename.startswith(HCRT):
            frames.append(frame)
            frame = frame.f_back
        # A solver may be installed like any library.
        self._package = _package_of(caller.f_globals) if frames else None
        self.frames = [frame for frame in frames if self._owns(frame.f_code.co_filename, frame.f_globals)]

    def owns(self, item: FunctionType | ModuleType | type) -> bool:
        if isinstance(item, FunctionType):
            return self._owns(item.__code__.co_filename, item.__globals__)
        if isinstance(item, type):
            if kinds.is_written_in_c(item):
                return False
            module = sys.modules.get(item.__module__)
            return module is None or self.owns(module)
        path = vars(item).get("__file__")
        return item.__name__ == "__main__" or (isinstance(path, str) and self._owns(path, vars(item)))

    def _owns(self, path: str, namespace: dict[str, Any]) -> bool:
        return not is_installed(path) or _package_of(namespace) == self._package

    def variables(self, item: FrameType | FunctionType | ModuleType | type) -> Iterator[Variable]:
        if isinstance(item, FrameType):
            code = item.f_code
            if _is_of_function(item):
                names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
                yield from (Variable(item, name) for name in dict.fromkeys(names))
                yield from _globals_of(code, item.f_globals)
            else:
                yield from _members(item.f_locals)
        elif isinstance(item, FunctionType):
            cells = map(Variable, item.__closure__ or (), item.__code__.co_freevars)
            # This one holds a class's own dict, and changing that behind the class's back crashes Python.
            yield from (cell for cell in cells if cell.name != "__classdict__")
            attributes = ("__defaults__", "__kwdefaults__", "__dict__")
            yield from (Variable(item, name) for name in attributes if getattr(item, name))
            if self.owns(item):
                yield from _globals_of(item.__code__, item.__globals__)
        elif isinstance(item, ModuleType):
            yield from _members(vars(item))
        else:
            for name, value in list(vars(item).items()):
                is_data = not (name.startswith(("__", "_abc_")) or issubclass(item, enum.Enum))
                if is_data or (isinstance(value, FunctionType) and not name.startswith("__annotate")):
                    yield Variable(item, name)

    def operands(self) -> list[Variable]:
        """Return what waits in the expressions that lead to the loop, but for answers of `hcrt.here()`."""
        place = [getattr(here(), field) for frame in self.frames for field in _asked_of_place(frame)]
        return [
            Variable(frame, f"{OPERAND}{number}")
            for frame in self.frames
            for number, value in stacks.operands(frame).items()
            if not any(type(value) is type(answer) and value == answer for answer in place)
        ]

    def imports(self, function: FunctionType) -> list[ModuleType]:
        """Return the job's own modules that a function may import as it runs."""
        modules = map(sys.modules.get, names_in(function.__code__)) if self.owns(function) else ()
        return [module for module in modules if isinstance(module, ModuleType) and self.owns(module)]

    def asks_for_place(self, name: str) -> bool:
        """Return whether a variable is set by a line such as `attempt = hcrt.here().attempt`."""
        return any(name in _set_from_place(frame.f_code) for frame in self.frames)

    def asks_if_resumed(self) -> bool:
        """Return whether a call that leads to the loop has looked at `hcrt.here().resumed` on the way."""
        return any("resumed" in _asked_of_place(frame) for frame in self.frames)


def _asked_of_place(frame: FrameType) -> set[str]:
    """Return the fields of `here()` that a call may have looked at so far."""
    return {name for offset, name in _place_lookups(frame.f_code) if offset < frame.f_lasti}


@functools.lru_cache(64)
def _place_lookups(code: CodeType) -> list[tuple[int, str]]:
    instructions = () if _PLACE_FIELDS.isdisjoint(code.co_names) else dis.get_instructions(code)
    return [
        (it.offset, it.argval)
        for it in instructions
        if it.opname == "LOAD_ATTR" and it.argval in _PLACE_FIELDS
    ]


@functools.lru_cache(64)
def _set_from_place(code: CodeType) -> frozenset[str]:
    if "here" not in code.co_names:
        return frozenset()
    instructions = [(item, item.positions and item.positions.lineno) for item in dis.get_instructions(code)]
    lookups = dict(_place_lookups(code))
    lines = {line for item, line in instructions if item.offset in lookups}
    return frozenset(item.argval for item, line in instructions if line in lines and "STORE" in item.opname)


def _globals_of(code: CodeType, namespace: dict[str, Any]) -> Iterator[Variable]:
    return (Variable(namespace, name) for name in names_in(code) if name in namespace and name[:2] != "__")


def _members(namespace: dict[str, Any]) -> Iterator[Variable]:
    return (Variable(namespace, name) for name in list(namespace) if name[:2] != "__")


def _package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]
