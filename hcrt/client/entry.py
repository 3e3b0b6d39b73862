"""One `[[job]]` table of a job file, and the jobs that it stands for: one for each case of its sweep."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from hcrt.client.options import as_text, as_words, make_options, suggest
from hcrt.client.placeholders import as_folder_name, filler, to_form
from hcrt.client.sweep import Case, Sweep, check_plain, read_sweep
from hcrt.errors import Refused
from hcrt.schedule.records import Command, Function, Options

_OPTIONS = [key for key in Options.__struct_fields__ if key != "cache"]
KEYS = ("command", "function", "kwargs", "sweep", "inputs", "templates", *_OPTIONS)
_OWN_KEYS = frozenset({"command", "function", "kwargs", "after", "after_any", "inputs", "templates"})
_DEFAULTS = Options()


class Planned(Struct, gc=False, eq=False):
    """A job that has no id yet."""

    entry: "Entry"
    case: Case
    task: Command | Function
    options: Options  # Its cwd, if any, is absolute.
    parameters: dict[str, Any] | None
    after: tuple[str, ...]
    after_any: tuple[str, ...]
    inputs: tuple[str, ...]  # Absolute, like the templates.
    templates: tuple[str, ...]
    numbered: bool = False  # Its name ends in its place among the jobs that would have shared it.

    @property
    def cwd(self) -> str:
        return self.options.cwd or self.entry.home

    def refusal(self, message: object) -> Refused:
        return self.entry.refusal(message, self.case)


def within(folder: str, path: str) -> str:
    """Return the absolute, normal form of a path that may be relative to a folder."""
    return os.path.normpath(path if path.startswith("/") else f"{folder.rstrip('/')}/{path}")


def check_keys(table: dict[str, Any]) -> None:
    for key in table:
        if key not in KEYS:
            raise Refused(f'unknown key "{key}"; {suggest(key, KEYS)}')


class Entry:
    def __init__(self, number: int, table: dict[str, Any], defaults: dict[str, Any], folder: Path) -> None:
        self.number = number
        self.folder, self.home = folder, str(folder)
        self.sweep = Sweep()
        self._table = _with_defaults(table, defaults)
        name = self._table.get("name", "")
        self.name = name if isinstance(name, str) else ""  # As typed, placeholders and all.
        try:
            check_keys(table)
            self._check_task()
        except Refused as error:
            raise self.refusal(error) from None
        if "sweep" in self._table:
            try:
                self.sweep = read_sweep(self._table.pop("sweep"), folder)
            except Refused as error:
                raise self.refusal(f"sweep: {error}") from None

    def refusal(self, message: object, case: Case = ()) -> Refused:
        job = f'job "{self.name}"' if self.name else f"job {self.number}"
        values = ", ".join(f"{key}={cell.text}" for key, cell in zip(self.sweep.keys, case, strict=False))
        return Refused(f"{job} ({values}): {message}" if values else f"{job}: {message}")

    def jobs(self) -> Iterator[Planned]:
        key, fillers, given, options = "", {}, dict[str, Any](), _DEFAULTS
        case: Case = ()
        try:
            for key, value in self._table.items():
                fillers[key] = self._filler(key, value)
            for case in self.sweep:
                changes: dict[str, Any] = {}
                for key, fill in fillers.items():
                    (given if key in _OWN_KEYS else changes)[key] = fill(case)
                key = ""  # The refusals of make_options name the key themselves.
                if options is _DEFAULTS:  # What has no placeholder is the same in all the other cases.
                    fillers = {key: fill for key, fill in fillers.items() if _has_braces(self._table[key])}
                options = make_options(options, **changes)
                yield self._job(case, given, options)
        except Refused as error:
            raise self.refusal(f"{key}: {error}" if key else error, case) from None

    def awaits_as_typed(self, name: str) -> bool:
        return name in _listed(self._table.get("after", [])) + _listed(self._table.get("after_any", []))

    def _check_task(self) -> None:
        if ("command" in self._table) == ("function" in self._table):
            raise Refused('it needs either a command = "..." or a function = "module:name", and not both')
        if "command" in self._table and "kwargs" in self._table:
            raise Refused("kwargs: only a function takes them; put a command's arguments in the command")

    def _job(self, case: Case, given: dict[str, Any], options: Options) -> Planned:
        task: Command | Function
        if "command" in given:
            task = Command(given["command"])
        else:
            task = Function(given["function"], given.get("kwargs", {}))
        parameters = {key: cell.given for key, cell in zip(self.sweep.keys, case, strict=True)} or None
        after = given.get("after", ()), given.get("after_any", ())
        files = given.get("inputs", ()), given.get("templates", ())
        return Planned(self, case, task, options, parameters, *after, *files)

    def _filler(self, key: str, value: Any) -> Callable[[Case], Any]:
        keys = self.sweep.keys
        match key:
            case "command":
                return self._words(value)
            case "launcher":
                return self._words(value, spared=("ranks", "machines"))
            case "function":
                target = filler(as_text(value), keys)
                return lambda case: as_text(target(case))
            case "kwargs":
                if not isinstance(value, dict):
                    raise Refused(f"expected a table, as in {{ cells = 1024 }}, not {value!r}")
                check_plain(value)
                return filler(value, keys, typed=True)
            case "cwd":
                place = self._path(value)
                return lambda case: self._absolute(place(case))
            case "stdout" | "stderr":
                return self._path(value)
            case "after" | "after_any":
                names = [self._awaited(name) for name in _listed(value)]
                return lambda case: tuple(filter(None, (fill(case) for fill in names)))
            case "inputs" | "templates":
                paths = filler([os.path.expanduser(path) for path in _listed(value)], keys)
                return lambda case: tuple(self._absolute(path) for path in paths(case) if path)
        return filler(value, keys)

    def _words(self, value: object, spared: tuple[str, ...] = ()) -> Callable[[Case], tuple[str, ...]]:
        keys = self.sweep.keys
        words = as_words(value)
        if not words and not spared:
            raise Refused("it is empty: name a program")
        if isinstance(value, str):
            forms = as_words(to_form(value, keys, spared))
        else:
            forms = tuple(to_form(word, keys, spared) for word in words)

        def fill(case: Case) -> tuple[str, ...]:
            texts = [as_text(cell.text) for cell in case]
            return tuple([form.format(*texts) for form in forms])

        return fill

    def _path(self, value: object) -> Callable[[Case], str]:
        form = to_form(os.path.expanduser(as_text(value)), self.sweep.keys)

        def fill(case: Case) -> str:
            path = form.format(*[as_folder_name(cell.text) for cell in case])
            if path.startswith("/") and not form.startswith("/"):
                raise Refused(f"an empty value turns it into {path}: fill the value in")
            return path

        return fill

    def _awaited(self, name: str) -> Callable[[Case], str]:
        try:
            return filler(name, self.sweep.keys)
        except Refused:  # It has keys that this sweep lacks, so it may be another sweep's name as typed.
            return lambda case: name

    def _absolute(self, path: str) -> str:
        return within(self.home, as_text(path))


def _with_defaults(table: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    overruled = ("function", "kwargs") if "command" in table else ("command",) if "function" in table else ()
    merged = {key: value for key, value in defaults.items() if key not in overruled} | table
    for key in ("env", "kwargs"):
        if isinstance(table.get(key), dict) and isinstance(defaults.get(key), dict):
            merged[key] = defaults[key] | table[key]
    return merged


def _has_braces(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_braces, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "{" in value


def _listed(value: object) -> list[str]:
    return [as_text(item) for item in (value if isinstance(value, list) else [value])]
