"""Names the objects that exist when a loop begins, so that each can be found in a job that is entered again.

An object's name is the way to it from the loop's arguments or from the calls that are running. The code
before the loop makes the same objects in the same ways, so the name then leads to the object's counterpart.
Whatever has no name is pickled by value, and the variables that hold it are set to the copy.
"""

import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from hcrt.worker.reentry import arrays, kinds, tensors
from hcrt.worker.reentry.packages import package_of
from hcrt.worker.reentry.variables import UNBOUND, OwnCode, Variable
from hcrt.worker.sources import names_in

# Only C code and Python's own stack can tell a copy from the original, and they hold what is near the top.
_MOST_OBJECTS, _MOST_MEMBERS = 20_000, 1000
_CONTAINERS = (list, tuple, dict, bytearray, CellType, np.ndarray)

_Ways = Iterable[tuple[object, object]]  # Each step's label, and what it leads to.


class Survey:
    """It keeps no object alive that may be large, unless `keep` asks for them all to be found by name."""

    def __init__(
        self, program: OwnCode, roots: dict[str, object], last: dict[str, object], keep: bool
    ) -> None:
        """The `last` roots name only what no other way leads to."""
        self.program = program
        self.found: dict[str, Any] = {}
        self.array_bytes = 0
        self.members = 0  # Of all containers, which is a measure of the time that pickling takes.
        self.packages: set[str] = set()  # Those that the named objects are from.
        self.modules: list[ModuleType] = []  # Of libraries.
        self.code_names: set[str] = set()  # Those that the job's own functions use.
        self._names: dict[int, tuple[str, type, object]] = {}
        self._atoms: dict[tuple[int, str], object] = {}
        self._bound: list[Variable] = []
        self._walk([*roots.items(), *((f"call {n}", frame) for n, frame in enumerate(program.frames))])
        self._walk(last.items())
        self.operands = program.operands()
        for operand in self.operands:
            call = f"call {program.frames.index(operand.holder)}"
            self._walk((f"{call}/{label}", value) for label, value in self._way_from(operand))
        if not keep:
            self.found = {}

    def _walk(self, roots: Iterable[tuple[str, object]]) -> None:
        ways = deque(roots)
        while ways and len(self.found) < _MOST_OBJECTS:
            name, item = ways.popleft()
            if id(item) not in self._names:
                self._add(name, item)
                if len(ways) < _MOST_OBJECTS:
                    members = (way for way in self._ways_from(name, item) if type(way[1]) not in kinds.ATOMS)
                    ways.extend((f"{name}/{label}", member) for label, member in members)

    def name_of(self, item: object) -> str | None:
        """Return an object's name, if it existed when the loop began.

        A container may have taken the address of one that has gone, and then gets that one's name. That does
        no harm: its counterpart is filled anew, and nothing else needs it.
        """
        name, kind, witness = self._names.get(id(item), (None, None, None))
        is_dead = type(witness) is _Witness and witness() is not item
        return None if kind is not type(item) or is_dead else name

    def is_unchanged(self, variable: Variable, value: object) -> bool:
        return self._atoms.get((id(variable.holder), variable.name), UNBOUND) is value

    def deleted(self) -> list[Variable]:
        return [variable for variable in self._bound if variable.get() is UNBOUND]

    def _add(self, name: str, item: Any) -> None:
        kind = type(item)
        is_container = isinstance(item, _CONTAINERS) or hasattr(kind, "__slots__")
        # An array with a weak reference to it cannot be resized.
        takes_witness = kind.__weakrefoffset__ and not isinstance(item, np.ndarray)
        witness = _Witness(item) if takes_witness else None if is_container else item
        self._names[id(item)] = name, kind, witness
        self.found[name] = item
        self.packages.add(package_of(item))
        if kind is ModuleType and not self.program.owns(item):
            self.modules.append(item)

    def _ways_from(self, name: str, item: Any) -> _Ways:
        if isinstance(item, FrameType | FunctionType | ModuleType | type):
            return self._ways_from_code(name, item)
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            root = arrays.root_of(item)
            self.array_bytes += item.nbytes if root is item and not arrays.is_borrowed(item) else 0
            return [("base", root)]
        if tensors.is_plain(item):
            return [("storage", item.untyped_storage())]
        if tensors.is_storage(item):
            self.array_bytes += item.nbytes()
            return ()
        if kinds.handle_name(item):
            attributes = ((f".{name}", getattr(item, name, None)) for name in kinds.attributes_of(item))
            return itertools.chain(enumerate(kinds.carried_with(item)), attributes)
        if type(item) in kinds.FILES:
            return ()
        if type(item) is memoryview:
            return [("base", item.obj)]
        return itertools.chain(self._members_of(item), [("class", type(item))])

    def _ways_from_code(self, name: str, item: FrameType | FunctionType | ModuleType | type) -> _Ways:
        is_local = isinstance(item, FunctionType) and not kinds.is_importable(item)
        if not (isinstance(item, FrameType) or is_local or self.program.owns(item)):
            return
        if isinstance(item, FunctionType):
            self.code_names.update(names_in(item.__code__))
            if id(item.__globals__) not in self._names:
                self._add(f"{name}/globals", item.__globals__)
            yield from ((f"import {module.__name__}", module) for module in self.program.imports(item))
        elif isinstance(item, type):
            yield from enumerate(item.__bases__)
        for variable in self.program.variables(item):
            if id(variable.holder) not in self._names:
                self._add(f"{name}/holder of {variable.name}", variable.holder)
            yield from self._way_from(variable)

    def _way_from(self, variable: Variable) -> _Ways:
        if (value := variable.get()) is UNBOUND:
            return
        if isinstance(variable.holder, dict | type | CellType):  # A step can reach no other to delete it.
            self._bound.append(variable)
        if type(value) in kinds.ATOMS and sys.getsizeof(value) < 1000:
            self._atoms[id(variable.holder), variable.name] = value
        else:
            yield variable.name, value

    def _members_of(self, item: Any) -> Iterator[tuple[object, object]]:
        if isinstance(item, dict | list | tuple | deque | set | frozenset):
            self.members += len(item)
        attributes = vars(item) if type(item).__dictoffset__ else {}
        yield from ((f".{name}", value) for name, value in list(attributes.items()))
        if isinstance(item, dict):
            for number, (key, value) in enumerate(itertools.islice(dict.items(item), _MOST_MEMBERS)):
                yield repr(key) if type(key) is str else number, value
        elif isinstance(item, np.ndarray):
            self.members += item.size
            yield from enumerate(np.asarray(item).flat[:_MOST_MEMBERS])
        elif isinstance(item, list | tuple | deque):
            yield from enumerate(itertools.islice(item, _MOST_MEMBERS))
        elif isinstance(item, np.random.Generator):
            yield "bits", item.bit_generator
        elif not isinstance(item, set | frozenset | FrameType):
            yield from enumerate(part for part in gc.get_referents(item) if part is not attributes)


class _Witness(weakref.ref[object]):
    """Shows whether the object at an address is still the one that was named."""
