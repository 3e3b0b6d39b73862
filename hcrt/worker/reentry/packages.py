"""Carries what steps change inside the installed packages that a job uses: a generator, a counter, an option.

Each place that holds data in such a package is noted as the loop begins, and those that have changed are set
in the new process. A package that has also made something else, such as a thread, a handle or a table of
functions, is setting itself up. It will do so again, which half of its variables would prevent, so only its
generators and counters are carried. If its floats or arrays have changed too, the job is declined.
"""

import importlib
import itertools
import operator
import random
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hcrt.worker.reentry import Declined, arrays, descriptors, kinds
from hcrt.worker.reentry.variables import UNBOUND, OwnCode

# What these keep is among the process's settings, or is a cache.
_KNOWN = frozenset({"hcrt", "jax", "matplotlib", "mpi4py", "numba", "numpy", "pandas", "scipy", "torch"})
_MOST_PLACES, _MOST_MEMBERS, _DEEPEST = 20_000, 1000, 4
_HIGHEST_FLAG = 2  # A number that has risen by no more may say how far the package is set up.
_OUT_OF_REACH = "in a package whose other variables cannot be saved"
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEQUENCES = (list, deque, set, bytearray)
_PLAIN_SETTERS = (dict.__setitem__, OrderedDict.__setitem__)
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
                changed = [(place, _without_setting_up(place, change)) for place, change in changed]
            patches += [(place.way, change) for place, change in changed if change is not UNBOUND]
        return patches

    def apply(self, patches: list[Patch], program: OwnCode) -> None:
        # All are found first, since a patch may replace what a way leads through.
        targets = [_follow(way) for way, _ in patches]
        self.watch({way[0] for way, _ in patches}, program)  # A step may have imported them.
        for target, (_, change) in zip(targets, patches, strict=True):
            _patch(target, change)


def package_of(item: object) -> str:
    """Return the top-level package that a module, a function, a class or an instance is from."""
    owner = item if issubclass(type(item), _CODE) else type(item)
    name = _namespace(owner).get("__name__") if isinstance(owner, ModuleType) else owner.__module__
    return str(name).partition(".")[0]


def _patch(target: Any, change: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = change
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = change
    elif _is_generator(target):
        (target.setstate if isinstance(target, random.Random) else target.set_state)(change)
    elif type(target) is itertools.count:
        start, step = kinds.count_arguments(target) or change
        deque(itertools.islice(target, (change[0] - start) // step), 0)
    elif isinstance(target, _SEQUENCES):
        target.clear()
        target.update(change) if isinstance(target, set) else target.extend(change)
    elif isinstance(target, type):
        for name, value in change[0].items():
            type.__setattr__(target, name, value)
    else:
        members = _namespace(target)
        for key, value in change[0].items():
            members[key] = value
        for key in change[1]:
            members.pop(key, None)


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
        return kinds.count_arguments(item) or UNBOUND
    if kind in _SEQUENCES:
        return list(item)
    if issubclass(kind, dict):  # One that sets its items in its own way may keep more than they show.
        return dict(dict.items(item)) if kind.__setitem__ in _PLAIN_SETTERS else UNBOUND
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


def _is_data(change: object) -> bool:
    due: list[Any] = [change]
    seen: set[int] = set()
    while due:
        value = due.pop()
        if (kind := type(value)) in kinds.ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, dict):
            due += itertools.chain.from_iterable(dict.items(value))
        elif issubclass(kind, (*_SEQUENCES, tuple, frozenset)):
            due += value
        elif _is_plain_instance(kind):
            due += _namespace(value).values()
        elif not (_is_generator(value) or arrays.is_plain(value)):
            return False
    return True


def _without_setting_up(place: _Place, change: Any) -> Any:
    """Return what to carry of a change in a package that has set itself up."""
    name = ".".join(map(str, place.way))
    if not _is_mapping(place):
        if type(place.item) is np.ndarray:
            raise Declined(f"changes `{name}` in its loop, {_OUT_OF_REACH}")
        return change if _is_generator(place.item) or type(place.item) is itertools.count else UNBOUND
    pairs = [(key, place.content.get(key), new) for key, new in change[0].items()]
    for key, old, new in pairs:
        if type(old) is type(new) and isinstance(new, float | np.ndarray):
            raise Declined(f"changes `{name}.{key}` in its loop, {_OUT_OF_REACH}")
    counters = {
        key: new for key, old, new in pairs if type(old) is type(new) is int and new - old > _HIGHEST_FLAG
    }
    return (counters, []) if counters else UNBOUND


def _is_mapping(place: _Place) -> bool:
    return isinstance(place.content, dict) and not _is_generator(place.item)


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
    if not _is_mapping(place):
        return False
    unset = {key for key, old in place.content.items() if old is None or old is False}
    firsts = [value for key, value in change[0].items() if key in unset or key not in place.content]
    if any(type(value) is int and descriptors.is_address(value) for value in firsts):
        return True
    files = (str(vars(module).get("__file__")) for _, module in _modules(package))
    return any(value is True for value in firsts) and any(file.endswith(".so") for file in files)
