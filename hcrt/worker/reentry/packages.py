"""Carries what steps change inside the installed packages that a job uses: a generator, a counter, an option.

Each place that holds data in such a package is noted as the loop begins, and those that have changed are set
in the new process. A package that has also made something else, such as a thread, a handle or a table of
functions, is setting itself up. It will do so again, which half of its variables would prevent, so only its
generators are carried.
"""

import importlib
import itertools
import operator
import random
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hcrt.worker.reentry import Declined, arrays, descriptors, kinds
from hcrt.worker.reentry.variables import UNBOUND, OwnCode

# What these keep is among the process's settings, or is a cache.
_KNOWN = frozenset({"hcrt", "jax", "matplotlib", "mpi4py", "numba", "numpy", "pandas", "scipy", "torch"})
_MOST_PLACES, _MOST_MEMBERS, _DEEPEST = 20_000, 1000, 4
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEQUENCES = (list, deque, set, bytearray)
_COUNTER = re.compile(r"count\((-?\d+)(?:, (-?[1-9]\d*))?\)")
_CODE = (ModuleType, FunctionType, type)

Way = tuple[Any, ...]  # A module's name, and then attributes, keys or indices.
Patch = tuple[Way, Any]  # For a mapping, the members that were set and the keys that were removed.


class _Place(NamedTuple):
    way: Way
    item: Any
    content: Any  # As the loop began.


class PackageData:
    def __init__(self) -> None:
        self._places: defaultdict[str, list[_Place]] = defaultdict(list)  # By package.
        self._seen: set[int] = set()
        self._done: set[str] = set()
        self._modules = 0

    def watch(self, names: Iterable[str], program: OwnCode) -> None:
        """Note the data of these packages, and of those that they use, unless that has been done."""
        if len(sys.modules) != self._modules:  # They may have imported more of their own.
            self._modules, self._done = len(sys.modules), set()
            names = {*names, *self._places}
        due = deque(sorted(name.partition(".")[0] for name in names))
        while due and len(self._seen) < _MOST_PLACES:
            package = due.popleft()
            if package in self._done or not _is_watched(package):
                continue
            self._done.add(package)
            places = self._places[package]
            ways: deque[tuple[Way, Any]] = deque(
                ((name,), module) for name, module in _modules(package) if not program.owns(module)
            )
            while ways and len(self._seen) < _MOST_PLACES:
                way, item = ways.popleft()
                if id(item) in self._seen or (content := _content(item)) is UNBOUND:
                    continue
                self._seen.add(id(item))
                places.append(_Place(way, item, content))
                for key, member in _members(item) if len(way) <= _DEEPEST else ():
                    if not issubclass(type(member), _CODE):
                        ways.append(((*way, key), member))
                    elif (home := package_of(member)) != package:
                        due.append(home)
                    elif isinstance(member, type):
                        ways.append(((*way, key), member))

    def changes(self) -> list[Patch]:
        patches: list[Patch] = []
        for package, places in self._places.items():
            changed = [(place, change) for place in places if (change := _change(place)) is not UNBOUND]
            if not all(
                _is_data(change) and not _sets_up(package, place, change) for place, change in changed
            ):
                changed = [(place, change) for place, change in changed if _is_generator(place.item)]
            patches += [(place.way, change) for place, change in changed]
        return patches


def package_of(item: object) -> str:
    """Return the top-level package that a module, a function, a class or an instance is from."""
    owner = item if issubclass(type(item), _CODE) else type(item)
    name = _namespace(owner).get("__name__") if isinstance(owner, ModuleType) else owner.__module__
    return str(name).partition(".")[0]


def apply(patches: list[Patch]) -> None:
    targets = [
        _follow(way) for way, _ in patches
    ]  # First, since a patch may replace what a way leads through.
    for target, (_, change) in zip(targets, patches, strict=True):
        if isinstance(target, np.ndarray):
            target[...] = change
        elif isinstance(target, np.random.Generator):
            target.bit_generator.state = change
        elif _is_generator(target):
            (target.setstate if isinstance(target, random.Random) else target.set_state)(change)
        elif type(target) is itertools.count:
            start, step = _counter(target)
            deque(itertools.islice(target, (change[0] - start) // step), 0)
        elif isinstance(target, _SEQUENCES):
            target.clear()
            target.update(change) if isinstance(target, set) else target.extend(change)
        elif isinstance(target, type):
            for name, value in change[0].items():
                type.__setattr__(target, name, value)
        else:
            dict.update(_namespace(target), change[0])
            for key in change[1]:
                dict.pop(_namespace(target), key, None)


def _follow(way: Way) -> Any:
    item: Any = importlib.import_module(way[0])
    for key in way[1:]:
        if (item := dict(_members(item)).get(key, UNBOUND)) is UNBOUND:
            raise Declined(f"finds that `{'.'.join(map(str, way))}` has come out differently")
    return item


def _modules(package: str) -> Iterator[tuple[str, ModuleType]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and type(module) is ModuleType:
            yield name, module


def _is_watched(package: str) -> bool:
    return package not in _KNOWN and package not in sys.stdlib_module_names


def _is_generator(item: object) -> bool:
    return issubclass(type(item), _GENERATORS) and type(item) is not random.SystemRandom


def _namespace(item: Any) -> Any:
    """Return a dict, or an object's attributes, without running any of its code."""
    if issubclass(type(item), dict):
        return item
    if type(item) is threading.local:
        return item.__dict__
    return (type if issubclass(type(item), type) else object).__getattribute__(item, "__dict__")


def _content(item: Any) -> Any:
    """Return a shallow copy of what an object holds, unless it is none that can change as data."""
    kind = type(item)
    if _is_generator(item):
        if isinstance(item, np.random.Generator):
            return item.bit_generator.state
        return item.getstate() if isinstance(item, random.Random) else item.get_state(legacy=False)
    if kind is np.ndarray:
        return arrays.fingerprint(item) if arrays.is_plain(item) and item.flags.writeable else UNBOUND
    if kind is itertools.count:
        return _counter(item) if _COUNTER.fullmatch(repr(item)) else UNBOUND
    if kind in _SEQUENCES:
        return list(item)
    if issubclass(kind, dict):
        return dict.copy(item)
    is_foreign = not _is_watched(package_of(kind))
    if kind in (ModuleType, SimpleNamespace, threading.local) or issubclass(kind, type):
        return dict(_namespace(item))
    return UNBOUND if is_foreign or not kind.__dictoffset__ else dict(_namespace(item))


def _members(item: Any) -> Iterator[tuple[Any, Any]]:
    if type(item) in (list, deque):
        pairs: Iterable[tuple[Any, Any]] = enumerate(item)
    elif type(item) in (*_SEQUENCES, np.ndarray, itertools.count) or _is_generator(item):
        return
    else:
        pairs = list(dict.items(space) if isinstance(space := _namespace(item), dict) else space.items())
    for key, member in pairs if type(item) is ModuleType else itertools.islice(pairs, _MOST_MEMBERS):
        if type(member) not in kinds.ATOMS and type(key) in (str, int) and not _is_special(key):
            yield key, member


def _counter(count: object) -> tuple[int, int]:
    """Return the next value and the step of an `itertools.count`, which shows them only in its text."""
    start, step = _COUNTER.findall(repr(count))[0]
    return int(start), int(step or 1)


def _is_special(key: object) -> bool:
    return type(key) is str and key.startswith("__")


def _change(place: _Place) -> Any:
    item, old = place.item, place.content
    new = _content(item)
    if new is UNBOUND:
        return UNBOUND
    if _is_generator(item):
        return UNBOUND if repr(_listed(new)) == repr(_listed(old)) else new
    if type(item) in (np.ndarray, itertools.count):
        return UNBOUND if new == old else item if type(item) is np.ndarray else new
    if type(new) is list:
        return UNBOUND if len(new) == len(old) and all(map(operator.is_, new, old)) else new
    if len(new) == len(old) and all(map(operator.is_, new.values(), old.values())) and list(new) == list(old):
        return UNBOUND
    changed = {
        key: value
        for key, value in new.items()
        if value is not old.get(key, UNBOUND) and not _is_special(key) and type(value) is not ModuleType
    }
    removed = [key for key in old if key not in new]
    return (changed, removed) if changed or removed else UNBOUND


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return [_listed(value) for value in state.values()]
    return state.tolist() if isinstance(state, np.ndarray) else state


def _is_data(value: Any, depth: int = 8) -> bool:
    kind = type(value)
    if kind in kinds.ATOMS or _is_generator(value) or arrays.is_plain(value):
        return True
    if issubclass(kind, dict):
        members: Iterable[object] = itertools.chain.from_iterable(dict.items(value))
    elif issubclass(kind, (*_SEQUENCES, tuple, frozenset)):
        members = value
    elif _is_plain_instance(kind):
        members = _namespace(value).values()
    else:
        return False
    return depth > 0 and all(_is_data(member, depth - 1) for member in members)


def _is_plain_instance(kind: type) -> bool:
    is_python = all(base is object or not kinds.is_written_in_c(base) for base in kind.__mro__)
    return (
        is_python
        and bool(kind.__dictoffset__)
        and kinds.is_importable(kind)
        and not kinds.pickles_itself(kind)
    )


def _sets_up(package: str, place: _Place, change: Any) -> bool:
    """Return whether a change looks like a flag or a handle that stands for something in compiled code."""
    if type(place.content) is not dict or _is_generator(place.item):
        return False
    unset = {key for key, old in place.content.items() if old is None or old is False}
    firsts = [value for key, value in change[0].items() if key in unset or key not in place.content]
    if any(type(value) is int and descriptors.is_address(value) for value in firsts):
        return True
    files = (str(vars(module).get("__file__")) for _, module in _modules(package))
    return any(value is True for value in firsts) and any(file.endswith(".so") for file in files)
