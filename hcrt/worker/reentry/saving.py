"""Pickles a loop's state together with every variable of the job.

The pickle is a series of instructions for `loading.Loader`, whose methods they name. An object that the
survey has named is written as "find it, and give it this content", so it is restored in place.

What the loop can reach comes first, and all of that must be carried. The other variables follow, since they
may hold a time or a random number that would come out differently. If one of those cannot be pickled, it is
left as the code before the loop makes it.
"""

import array
import copyreg
import ctypes
import gc
import inspect
import itertools
import os
import random
import re
import sys
from collections import deque
from collections.abc import Callable
from pickle import PickleBuffer
from types import CellType, FrameType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from hcrt.wire import pickles
from hcrt.worker.causes import describe
from hcrt.worker.reentry import Declined, arrays, descriptors, kinds, process, sets, tensors
from hcrt.worker.reentry.survey import Survey
from hcrt.worker.reentry.variables import MEMO, UNBOUND, Variable
from hcrt.worker.sources import names_in

STATE, CALLS = "state", "calls"  # Names of roots.

_INLINE_BYTES = 1 << 16
_PLACES = frozenset({"hcrt.worker.here.Here", "hcrt.net.Embedded"})  # A successor keeps its own.
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_BUFFERS = frozenset({"_ctypes.Array", "_ctypes.Structure", "mpi4py.MPI.Win"})  # C may hold their addresses.


class NoRoom(Declined):
    """A sink takes no more, which is no variable's fault."""


class Sink(Protocol):
    def write(self, data: Any, /) -> object: ...


class Saving(NamedTuple):
    """What is left to do once the pickle has been written."""

    blocks: list[arrays.Array]  # The memory of large arrays, which the pickle refers to by number.
    read: set[str]  # Files that the loop is in the middle of reading.
    mapped: set[str]  # Files whose content is among the arrays.


def save(
    survey: Survey,
    roots: dict[str, object],
    others: list[object],
    start: Callable[[], Sink],
    *,
    trial: bool = False,
) -> Saving:
    """Pickle the roots, and as much as can be of the others, to the sink that `start` empties and returns.

    A trial looks for obstacles only as far as it can without running anyone's pickling methods.
    """
    left_out: set[tuple[int, str]] = set()
    while True:
        saver = _Saver(start(), survey, left_out, trial)
        try:
            saver.run(roots, others)
            return saver.saving
        except (OSError, MemoryError, NoRoom):
            raise
        except Exception as error:
            name = saver.variable.name
            if not saver.strict:
                left_out.add((id(saver.variable.holder), name))
            elif isinstance(error, Declined):
                raise
            elif saver.variable.holder is roots and name == STATE:
                raise Declined(describe(error, "has a state that cannot be pickled:")) from None
            else:
                name += "".join(re.findall(r"(?:/\.\w+)*$", saver.latest or "")).replace("/", "")
                raise Declined(
                    describe(error, f"uses `{name}` in its loop, which cannot be saved:")
                ) from None


def meaning(survey: Survey, name: str, value: object) -> object:
    """Return what a value stands for, if that is something of this process which a successor has anew."""
    if survey.program.asks_for_place(name):
        return "place"
    if type(value) is not int:
        return None
    if value == os.getpid():
        return "process"
    return "address" if descriptors.is_address(value) else descriptors.path_of(value)


class _Call:
    """A method of the loader with its arguments, which is pickled as what the method returns."""

    def __init__(self, *parts: object) -> None:
        self.parts = parts


class _Saver(pickles.Pickler):
    def __init__(self, sink: Sink, survey: Survey, left_out: set[tuple[int, str]], trial: bool) -> None:
        super(pickles.Pickler, self).__init__(sink, 5)
        self.saving = Saving([], set(), set())
        self.strict = True
        self.variable = Variable(None, "")
        self._value: object = None  # That variable's.
        self.latest: str | None = None  # The name of the object that is being pickled.
        self._survey, self._program, self._trial = survey, survey.program, trial
        self._numbers: dict[int, tuple[int, object]] = {}
        self._seen = set(left_out)
        self._due: deque[Variable] = deque()
        self._members: list[Variable] = []  # Of classes and modules, and not yet named by the loop's code.
        self._optional: list[Variable] = []  # Of handles.
        self._names: set[str] = set()
        self._addresses: dict[str, int] = {}  # The first number in each variable that may be one.

    def run(self, roots: dict[str, object], others: list[object]) -> None:
        for name, value in roots.items():
            self.variable = Variable(roots, name)
            self.dump(_Call("root", name, value))
        while self._due:
            self._save_due()
            self._due.extend(member for member in self._members if self._is_named(member))
            self._members = [member for member in self._members if not self._is_named(member)]
        self._check_names()
        self.strict = False
        for variable in self._survey.deleted():
            self.variable = holder, name = variable
            if (id(holder), name) not in self._seen:
                self.dump(_Call("delete", self._holder(holder), name))
        self._due.extend(self._members)
        for other in others:
            if isinstance(other, FrameType | FunctionType):
                self._due.extend(self._program.variables(other))
            elif isinstance(other, Variable):
                self._due.append(other)
        while self._due or self._optional:
            self._due.extend(self._optional)
            self._optional = []
            self._save_due()
        self._value = None
        self.dump(None)

    def _check_names(self) -> None:
        """Decline what the loop's code does with `id` or its input, if that cannot be carried."""
        for name, number in self._addresses.items() if "id" in self._names else ():
            if descriptors.is_address(number):
                raise Declined(f"keeps the `id` of an object in `{name}`, which would be another")
        if self._names & {"stdin", "input"}:
            process.check_input()

    def _variables_of(self, handle: Any) -> list[Variable]:
        if kinds.handle_name(handle) == "_lru_cache_wrapper" and self._owns_function(handle.__wrapped__):
            return [Variable(handle, MEMO)]
        return [Variable(handle, attribute) for attribute in kinds.attributes_of(handle)]

    def _owns_function(self, item: object) -> bool:
        return (
            isinstance(item, FunctionType) and self._program.owns(item) and not item.__code__.co_flags & _LAZY
        )

    def _is_named(self, member: Variable) -> bool:
        return member.name in self._names or member.name.startswith("__")

    def _save_due(self) -> None:
        while self._due:
            self.variable = holder, name = variable = self._due.popleft()
            if (id(holder), name) in self._seen or (value := variable.get()) is UNBOUND:
                continue
            self._seen.add((id(holder), name))
            self._value = value
            if self.strict and (why := kinds.hidden_state(value, self._program.owns)):
                raise Declined(f"uses `{name}` in its loop, {why}")
            if kinds.base_names(type(value))[0] not in _PLACES:
                local = self._survey.is_unchanged(variable, value) and meaning(self._survey, name, value)
                self.dump(_Call("variable", name))
                self.dump(_Call("assign", self._holder(holder), value, local))

    def _holder(self, holder: object) -> object:
        if isinstance(holder, FrameType):
            return _Call("frame", self._program.frames.index(holder))
        if not isinstance(holder, dict):
            return holder
        if _is_of_module(holder):
            return _Call("namespace", holder["__name__"])
        return self._once(holder, "private_namespace", self._survey.name_of(holder), holder.get("__name__"))

    def _once(self, item: object, method: str, *arguments: object) -> _Call:
        """Return a call that makes or finds an object the first time, and afterwards one that recalls it."""
        if id(item) in self._numbers:
            return _Call("recall", self._numbers[id(item)][0])
        self._numbers[id(item)] = len(self._numbers), item
        return _Call("remember", len(self._numbers) - 1, _Call(method, *arguments))

    def persistent_id(self, item: Any) -> object:
        kind = type(item)
        if kind in kinds.ATOMS or kind is tuple:
            if kind is int and item > descriptors.LOWEST_ADDRESS and self.strict and item % 8 == 0:
                self._addresses.setdefault(self.variable.name, item)
            return None
        if kind is _Call:
            return item.parts
        if id(item) in self._numbers:
            return "recall", self._numbers[id(item)][0]
        self.latest = self._survey.name_of(item)
        call = self._call_for(item, self.latest)
        return call and call.parts

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type | FunctionType) and kinds.is_importable(item):
            return NotImplemented  # Also those of a script, which defines them again.
        if type(item) is itertools.count and (arguments := kinds.count_arguments(item)):
            return itertools.count, arguments  # Python 3.14 no longer pickles it.
        return super().reducer_override(item)

    def _call_for(self, item: Any, name: str | None) -> _Call | None:
        """Return how the loader is to get an object, or None if it is pickled as usual."""
        kind = type(item)
        if kind is dict and _is_of_module(item):
            return _Call("namespace", item["__name__"])
        if kind is set:
            return _Call(
                "fill_set", self._once(item, "container", name, set), list(item), sets.table_of(item)
            )
        if kind is frozenset and name:
            return self._once(item, "frozenset", name, list(item))
        if kind in (list, dict, bytearray):
            if name is None:
                return None
            content = PickleBuffer(item) if kind is bytearray else item.copy()
            return _Call("fill", self._once(item, "container", name, kind), content)
        if isinstance(item, FunctionType | ModuleType | type | CellType):
            return self._code(item, name)
        if arrays.is_plain(item):
            return self._array(item, name)
        if tensors.is_plain(item):
            parts = kind, item.untyped_storage(), tensors.layout_of(item), item.requires_grad
            grad = item.grad if item.is_leaf else None
            return _Call("finish_tensor", self._once(item, "tensor", name, *parts), grad, vars(item))
        if tensors.is_storage(item):
            found = self._once(item, "storage", name, kind, item.nbytes(), str(item.device))
            return _Call("fill_storage", found, self._trial or self._block(tensors.content_of(item)))
        if kind in kinds.FILES and (raw := kinds.raw_file(item)):
            return self._stream(item, name, raw)
        if kind in kinds.DICT_VIEWS:
            return self._once(item, "dict_view", _viewed(item), kinds.DICT_VIEWS[kind])
        if kind is MappingProxyType:
            return self._once(item, "dict_proxy", _viewed(item))
        if kind is memoryview:
            if name is None:
                raise TypeError("a memoryview that a step has made is out of reach")
            return _Call("first", self._once(item, "find", name, kind.__name__), item.obj)
        if name and kinds.handle_name(item):
            if not self._trial:
                self._optional += self._variables_of(item)
            found = self._once(item, "find", name, kind.__name__)
            return _Call("handle", found, kinds.fingerprint(item), kinds.carried_with(item))
        if name is None:
            return None
        try:
            return self._in_place(item, name)
        except Exception:
            if self.strict:
                raise
            if item is self._value:  # The code before the loop need not even make it again.
                return _Call("unchanged")
            return self._once(item, "find", name, kind.__name__)

    def _in_place(self, item: Any, name: str) -> _Call | None:
        kind = type(item)
        if kind in self.dispatch_table or isinstance(item, tuple | itertools.count):
            return None
        if isinstance(item, ctypes.CDLL):
            raise TypeError("the variables of a C library are out of reach")
        if self._trial and kinds.pickles_itself(kind):
            return _Call()
        if kind is np.ndarray:
            found = self._once(item, "object_array", name, item.shape, item.dtype)
            return _Call("fill_objects", found, item.copy())
        if kind is array.array:
            return _Call("fill", self._once(item, "instance", name, kind, kind, (item.typecode,)), item[:])
        if _BUFFERS.intersection(kinds.base_names(kind)):
            if hasattr(item, "_objects"):
                item.__reduce__()  # ctypes refuses whatever holds a pointer.
            block = self._block(np.frombuffer(item, np.uint8))
            return _Call("fill_buffer", self._once(item, "find", name, kind.__name__), block)
        reduced = item.__reduce_ex__(5)
        if isinstance(reduced, str):
            return None
        make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
        is_bare = make is copyreg.__newobj__ and arguments == (kind,)  # type: ignore[attr-defined]
        is_collection = make is kind and (items is not None or pairs is not None)
        if isinstance(state, dict) and "_restore_to_pylab" in state:  # pyplot has the figure already.
            del state["_restore_to_pylab"]
        if is_bare and kinds.is_filled_once(kind):
            return None
        if setter or not (is_bare or is_collection or (isinstance(item, _GENERATORS) and state)):
            return None
        found = self._once(item, "instance", name, kind, make, arguments)
        return _Call(
            "fill_instance", found, state, *(None if it is None else list(it) for it in (items, pairs))
        )

    def _code(self, item: FunctionType | ModuleType | type | CellType, name: str | None) -> _Call | None:
        program = self._program
        if isinstance(item, CellType):
            return self._once(item, "container", name, CellType)
        if isinstance(item, FunctionType):
            return self._function(item, name) if program.owns(item) or not kinds.is_importable(item) else None
        if isinstance(item, ModuleType):
            call = self._once(item, "module", item.__name__) if item.__name__ in sys.modules else None
        elif name and not kinds.is_importable(item):
            call = self._once(item, "find", name, type(item).__name__)
        elif program.owns(item) and kinds.is_importable(item):
            call = self._once(item, "global_class", item.__module__, item.__qualname__)
        else:
            return None
        if call and program.owns(item):
            (self._members if self.strict else self._due).extend(program.variables(item))
            return _Call("first", call, item.__bases__ if isinstance(item, type) else ())
        return call

    def _function(self, function: FunctionType, name: str | None) -> _Call:
        code = function.__code__
        if self.strict and self._program.owns(function):
            self._names.update(names_in(code))
            if unseen := kinds.UNSEEN_WRITES.intersection(names_in(code)):
                raise Declined(f"uses `{min(unseen)}` in its loop, whose files hcrt cannot follow")
        self._due.extend(self._program.variables(function))
        parts = (
            code,
            self._holder(function.__globals__),
            function.__closure__,
            self._program.imports(function),
        )
        return self._once(function, "function", name, *parts)

    def _array(self, item: arrays.Array, name: str | None) -> _Call:
        root, layout = arrays.root_of(item), tuple(arrays.Layout.of(item))
        attributes = None if isinstance(item, np.memmap) else getattr(item, "__dict__", None)
        if root is not item:
            call = self._once(item, "view", root, layout, arrays.offset_in(root, item))
            return _Call("finish_array", call, item.flags.writeable, attributes)
        if path := arrays.mapped_file(item):
            assert isinstance(item, np.memmap)
            call = self._once(item, "mapped", name, layout, path, item.mode, item.offset)
            if item.mode in ("r+", "w+"):
                self.saving.mapped.add(path)
        elif name and arrays.is_borrowed(item) and item.nbytes >= _INLINE_BYTES:
            call = self._once(item, "find", name, type(item).__name__)
        else:
            call = self._once(item, "array", name, layout, arrays.is_dense(item))
            call = _Call("fill_array", call, self._block(item))
            return _Call("finish_array", call, item.flags.writeable, attributes)
        if arrays.is_borrowed(item):
            return _Call("compare", call, self._trial or arrays.fingerprint(item))
        return _Call("fill_array", call, self._block(item))

    def _block(self, item: arrays.Array) -> bytes | int:
        if item.nbytes < _INLINE_BYTES:
            return arrays.raw(item).tobytes()
        self.saving.blocks.append(item)
        return len(self.saving.blocks) - 1

    def _stream(self, file: Any, name: str | None, raw: Any) -> _Call:
        if raw.closed:
            return self._once(file, "closed_file", name, raw.name, type(file) is kinds.FILES[0])
        if raw.fileno() in (1, 2):
            file.flush()
            if name is None:
                return _Call("standard_stream", raw.fileno())
            return _Call("flushed", self._once(file, "find", name, type(file).__name__))
        path = descriptors.path_of(raw.fileno())
        if name is None:
            raise Declined(
                f"holds {path or raw.name} open from one step to the next: open it before the loop"
            )
        found = self._once(file, "find", name, type(file).__name__)
        if raw.name == os.devnull or not (self.strict or path):
            return found
        if not path:
            raise Declined(f"uses `{self.variable.name}` in its loop, a stream that cannot be opened again")
        try:
            position = 0 if self._trial else file.tell()
        except OSError:
            if not self.strict:
                return found
            raise Declined(f"reads {path} with next(), which hides its position: use readline()") from None
        if self.strict and not raw.writable():
            self.saving.read.add(path)
        return _Call("file", found, path, raw.name, position)


def _viewed(view: object) -> object:
    return gc.get_referents(view)[0]


def _is_of_module(namespace: dict[Any, Any]) -> bool:
    name = namespace.get("__name__")
    return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is namespace
