"""Finds the modules that code imports, and those that they import, without running any of it."""

import dis
import functools
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import CodeType
from typing import NamedTuple

import xxhash

from hcrt.wire.installed import is_installed, release_of
from hcrt.wire.stamps import Stamp, stamp_of

_IMPORT = dis.opmap["IMPORT_NAME"]


class Scan(NamedTuple):
    """What some code, and the code within it, mentions."""

    imports: frozenset[str] = frozenset()  # `from a import b` counts as "a.b", which may be no module.
    names: frozenset[str] = frozenset()  # Of globals and attributes.
    texts: frozenset[str] = frozenset()


class Imported(NamedTuple):
    """All that some imports lead to."""

    own: dict[str, str]  # The digest of each of the user's own files, by path.
    scans: dict[str, Scan]  # Of the same files.
    stamps: dict[str, Stamp]  # The same files, as they were before they were read.
    releases: set[str]  # The installed distributions that those import.
    missing: set[str]

    def are_current(self) -> bool:
        """Return whether no file has been touched since."""
        return all(stamp_of(path) == stamp for path, stamp in self.stamps.items())


def digest_of(path: str) -> str:
    """Return a digest of a file's content."""
    digest = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


@functools.lru_cache(maxsize=4096)
def scan(code: CodeType, package: str = "") -> Scan:
    """Return what code mentions. Its relative imports start from `package`."""
    imports, names = set(_imports(code, package)), set(code.co_names)
    texts, constants = set(), list(code.co_consts)
    for constant in constants:
        if isinstance(constant, str):
            texts.add(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, CodeType):
            inner = scan(constant, package)
            imports, names, texts = imports | inner.imports, names | inner.names, texts | inner.texts
    return Scan(frozenset(imports), frozenset(names), frozenset(texts))


def scan_file(path: str, package: str = "") -> Scan:
    """Return what a Python file mentions: nothing, if it cannot be compiled and so cannot run."""
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            return scan.__wrapped__(compile(file.read(), path, "exec", dont_inherit=True), package)
    except (OSError, SyntaxError, ValueError):
        return Scan()


def follow(imports: Iterable[str], path: Sequence[str], attributes: Collection[str] = ()) -> Imported:
    """Follow imports through the user's own modules. Any of `attributes` may name a package's submodule."""
    found = Imported({}, {}, {}, set(), set())
    waiting, seen = list(imports), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting += [parent] if parent else []
        if (spec := find_module(name, path)) is None:
            found.missing.update([] if parent else [name])
        elif spec.has_location and spec.origin and is_installed(spec.origin):
            found.releases.add(release_of(spec.origin))
        else:
            is_package = spec.submodule_search_locations is not None
            waiting += [f"{name}.{attribute}" for attribute in attributes if is_package]
            if spec.has_location and (file := spec.origin) and file not in found.own:
                if not os.path.isfile(file):  # It is in an archive, which then stands for it.
                    file = getattr(spec.loader, "archive", file)
                found.stamps[file] = stamp_of(file)
                found.own[file] = digest_of(file)
                found.scans[file] = scan_file(file, name if is_package else parent)
                waiting += found.scans[file].imports
    return found


def find_module(module: str, path: Sequence[str]) -> ModuleSpec | None:
    """Return where a module is: on `path`, or else where this process would find it.

    For a module inside an installed package that is the package, as the rest may show only on import.
    """
    package, *inner = module.split(".")
    spec = PathFinder.find_spec(package, path)
    if spec is None or not spec.origin:  # A folder of that name counts only if nothing else does.
        try:
            spec = find_spec(package) or spec
        except ValueError:
            return ModuleSpec(package, None) if package in sys.modules else None
    for name in inner:
        if spec is None or (spec.origin and (not spec.has_location or is_installed(spec.origin))):
            break
        spec = PathFinder.find_spec(name, _locations(spec))
    return spec


def _locations(spec: ModuleSpec) -> list[str]:
    # The public view of a namespace package would search this process's `sys.path` again.
    locations = spec.submodule_search_locations
    return list(getattr(locations, "_path", locations) or ())


def _imports(code: CodeType, package: str) -> Iterator[str]:
    if _IMPORT not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == _IMPORT:
            base = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
            if module := ".".join(filter(None, (base, step.argval))):
                yield from (module, *(f"{module}.{member}" for member in members.argval or ()))
