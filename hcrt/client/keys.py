"""The key by which a cache finds a call: a digest of all that its result can be told to depend on.

The call is pickled into a hash, in a form that is the same in every process: without file names, line
numbers, or the order of sets. What travels by name is stood for by the source of the user's own modules that
it leads to, and by the versions of the installed ones.
"""

import dataclasses
import hashlib
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import xxhash

from hcrt.client.imports import Imported, Scan, follow, scan
from hcrt.client.pickling import captured_by
from hcrt.wire.pickles import Pickler

# Code that mentions one of these may run a file that no import statement names.
_LOADS_CODE = frozenset(
    {"__import__", "import_module", "exec", "exec_module", "resolve_name", "run_module", "run_path"}
)
_READS_VARIABLES = frozenset({"environ", "getenv", "expandvars"})
# Members of a class that say nothing of its behaviour. A dataclass's docstring may hold addresses too.
_INCIDENTAL: tuple[str, ...] = "__slotnames__", "__firstlineno__"
_MOST_REMEMBERED = 64
_internals = cloudpickle.cloudpickle


class Unkeyable(Exception):
    """No key could tell when the result is stale. The text says why."""


class Key(NamedTuple):
    text: str
    modules: Imported  # It holds only while these stay as they are.


class _Found:
    """What a value refers to, apart from what is in its pickle."""

    def __init__(self, stand_in: Callable[[object], object]) -> None:
        self.stand_in = stand_in
        self.modules: set[str] = set()
        self.scans: set[Scan] = set()
        self.classes: dict[type, None] = {}  # Those that travel by value.


class _Hasher(Pickler):
    def __init__(self, found: _Found) -> None:
        self._found = found
        self._hash = hashlib.blake2b(digest_size=20)
        cloudpickle.Pickler.__init__(self, SimpleNamespace(write=self._hash.update), 5)

    def digest(self, value: object) -> int:
        self.dump(value)
        return int.from_bytes(self._hash.digest())

    def persistent_id(self, item: Any) -> int | None:
        """Stand numbers in for text, which a pickle writes one way or another by its identity, and sets."""
        kind = type(item)
        if kind is str:
            return xxhash.xxh3_128_intdigest(item.encode(errors="surrogatepass"), 1)
        if kind is bytes:
            return xxhash.xxh3_128_intdigest(item, 2)
        if kind is set or kind is frozenset:
            return _Hasher(self._found).digest((kind, sorted(_Hasher(self._found).digest(x) for x in item)))
        return None

    def reducer_override(self, item: Any) -> Any:
        found, kind = self._found, type(item)
        if item is _form:
            return NotImplemented
        if (stand_in := found.stand_in(item)) is not None:
            return _form, (stand_in,)
        if kind is CodeType:
            found.scans.add(scan(item))
            return _form, (_digest_of_code(item),)
        if kind is FunctionType and not _internals._should_pickle_by_reference(item):
            found.scans.add(scan(item.__code__, item.__globals__.get("__package__") or ""))
            parts = item.__defaults__, item.__kwdefaults__, item.__dict__, list(captured_by(item).items())
            return _form, (item.__name__, _digest_of_code(item.__code__)), parts  # As state, it may recur.
        reduced = super().reducer_override(item)
        if isinstance(item, type) and reduced is not NotImplemented and len(reduced) > 2:
            found.classes[item] = None
            incidental = _INCIDENTAL + (("__doc__",) if dataclasses.is_dataclass(item) else ())
            members = sorted(member for member in reduced[2][0].items() if member[0] not in incidental)
            return _form, reduced[1][:-2], members  # Without the random id that cloudpickle gives a class.
        if isinstance(item, ModuleType):
            found.modules.add(item.__name__)
        elif reduced is NotImplemented and isinstance(module := getattr(item, "__module__", None), str):
            found.modules.add(module)
        return reduced


def _form(*parts: object) -> None:
    """Heads a part of the hashed pickle, which is never loaded."""


@lru_cache(maxsize=4096)
def _digest_of_code(code: CodeType) -> int:
    constants = [_digest_of_code(each) if type(each) is CodeType else [each] for each in code.co_consts]
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    parts = code.co_code, code.co_exceptiontable, constants, signature, repr(names)
    return _Hasher(_Found(lambda item: None)).digest(parts)


_followed: dict[tuple[object, ...], Imported] = {}


def key_of(value: object, stand_in: Callable[[object], object]) -> Key:
    """Return the key of a call, or raise Unkeyable. `stand_in` may return what counts in an item's place."""
    found = _Found(stand_in)
    try:
        digest = _Hasher(found).digest(value)
    except Unkeyable:
        raise
    except Exception as error:
        raise Unkeyable(f"it cannot be digested: {error}") from None
    modules = _modules(found)
    for where, each in [*(("its code", each) for each in found.scans), *modules.scans.items()]:
        if loaders := each.names & _LOADS_CODE:
            raise Unkeyable(f"{where} uses {min(loaders)}, and so may run any code")
    every = [*found.scans, *modules.scans.values()]
    if modules.missing and any(
        {"sys", "path"} <= each.names and each.names & {"insert", "append"} for each in every
    ):
        raise Unkeyable(f"it imports {min(modules.missing)}, which is not on this process's sys.path")
    variables = []
    if any(each.names & _READS_VARIABLES for each in every):
        variables = sorted(
            item for item in os.environ.items() if any(item[0] in each.texts for each in every)
        )
    around = sys.version_info[:2], sorted(modules.own.items()), sorted(modules.releases), variables
    text = hashlib.blake2b(ascii((digest, around)).encode(), digest_size=16).hexdigest()
    for number, kind in enumerate(found.classes):
        # A result that an earlier process was sent is then an instance of this process's class.
        _internals._DYNAMIC_CLASS_TRACKER_BY_CLASS[kind] = name = f"{text}-{number}"
        _internals._DYNAMIC_CLASS_TRACKER_BY_ID[name] = kind
    return Key(text, modules)


def _modules(found: _Found) -> Imported:
    imports = frozenset(found.modules.union(*(each.imports for each in found.scans)) - {"__main__"})
    attributes = frozenset[str]().union(*(each.names for each in found.scans))
    question = imports, attributes, os.getcwd(), *sys.path
    if (modules := _followed.get(question)) is None or not modules.are_current():
        if len(_followed) >= _MOST_REMEMBERED:
            _followed.clear()
        try:
            modules = _followed[question] = follow(
                imports, [os.path.abspath(each) for each in sys.path], attributes
            )
        except OSError as error:
            raise Unkeyable(f"{error.filename} cannot be read") from None
    return modules
