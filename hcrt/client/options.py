"""Turns the values that users give, in Python, on the command line or in a job file, into valid `Options`."""

import datetime
import math
import operator
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from hcrt.errors import Refused
from hcrt.schedule.records import JobRanges, Options
from hcrt.schedule.sizes import parse_size

_LARGEST = 2**31 - 1
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+) *(ms|sec|s|min|m|h|d) *"
_SPELLED_BYTES = {0xDC00 + byte: f"\\x{byte:x}" for byte in range(128, 256)}
_CLOCK = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"

# Quoted text and escaped characters, or else one of the shell's operators.
_SHELL_SYNTAX = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(\d?[<>]+&?\d?|[|&;]+>*|\$\(|`)""", re.DOTALL)


def make_options(base: Options, /, **given: Any) -> Options:
    """Return `base` with these options changed. `env` adds to that of `base`, and None restores a default."""
    changes = {}
    for key, value in given.items():
        if key not in _READERS:
            raise Refused(f'unknown option "{key}"; {suggest(key, _READERS)}')
        try:
            changes[key] = getattr(_DEFAULTS, key) if value is None else _READERS[key](value)
        except Refused as error:
            raise Refused(f"{key}: {error}") from None
    if given.get("env") is not None:
        changes["env"] = tuple(dict(base.env + changes["env"]).items())
    return replace(base, **changes)


def parse_duration(value: object) -> float:
    """Return the seconds in a number, a timedelta, or text such as "10m", "1h30m" or "1-12:00:00"."""
    seconds = math.nan
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and (clock := re.fullmatch(_CLOCK, value.strip())):
        parts = zip(clock.groups("0"), ("d", "h", "m", "s"), strict=True)
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    elif isinstance(value, str) and re.fullmatch(f" *(?:{_AMOUNT})+", value):
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_AMOUNT, value))
    elif not isinstance(value, bool):
        seconds = _as_float(value)
    if not 0 <= seconds < math.inf:
        raise Refused(f'{value!r} is no duration: give seconds, or text such as "10m", "1h30m" or "01:30:00"')
    return seconds


def suggest(word: str, choices: Collection[str]) -> str:
    """Name the choice that a mistyped word probably stands for, or else some that there are."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lower_case, n=1):
        return f'did you mean "{by_lower_case[close[0]]}"?'
    names = list(choices)
    return f"the choices are {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"


def as_text(value: object) -> str:
    """Return text or a path as text that the journal and the operating system can both hold."""
    if type(value) is str and value.isprintable():  # A large sweep asks this a million times.
        return value
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise Refused(f"expected text, not {value!r}")
    if "\0" in text:
        raise Refused(f"{text!r} holds a NUL byte: remove it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refused(f"{text!r} is not UTF-8: rename it, or put it in a script") from None
    return str(text)


def as_words(value: object) -> tuple[str, ...]:
    """Return a command line, given as a list or as text that is split as a shell would split it."""
    if isinstance(value, str):
        try:
            words = shlex.split(value)
        except ValueError as error:
            raise Refused(f"cannot split {value!r} into words ({str(error).lower()}): use a list") from None
        if syntax := next(filter(None, _SHELL_SYNTAX.findall(value)), None):
            raise Refused(
                f"{value!r} has the shell's {syntax}, but no shell reads it: "
                f"write sh -c {shlex.quote(value)}, or quote the {syntax} if the program is to get it"
            )
        value = words
    if not isinstance(value, list | tuple):
        raise Refused(f"expected text or a list of words, not {value!r}")
    return tuple(map(_word, value))


def to_ranges(ranges: Iterable[tuple[int, int]]) -> JobRanges:
    """Return the fewest ranges that hold the same ids."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def _word(value: object) -> str:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else as_text(value)


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _integer(least: int, value: Any) -> int:
    try:
        # Spreadsheets and data frames write a whole number as 4.0 when they please.
        number = int(re.sub(r"\.0+$", "", value)) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = None
    if number is None or isinstance(value, bool):
        raise Refused(f"expected a whole number, not {value!r}")
    if not least <= number <= _LARGEST:
        raise Refused(
            f"must be {f'at least {least}' if number < least else f'at most {_LARGEST}'}, not {number}"
        )
    return number


def _gpus(value: object) -> float:
    number = _as_float(value)
    if number % 1 == 0 or isinstance(value, bool):
        return _integer(0, int(value) if isinstance(value, float) else value)
    if not 0.001 <= number < 1:
        raise Refused(f"expected a whole number, or a fraction from 0.001 to 1 such as 0.25, not {value!r}")
    return number


def _flag(value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise Refused(f"expected true or false, not {value!r}")
    return text == "true"


def _timeout(value: object) -> float:
    if seconds := parse_duration(value):
        return seconds
    raise Refused("must be more than 0; leave it out for no limit")


def _name(value: object) -> str:
    # A name is only ever shown, so bytes that are not UTF-8 can be spelled out instead of refused.
    is_odd = isinstance(value, str) and not value.isascii()
    return as_text(str(value).translate(_SPELLED_BYTES) if is_odd else value)


def _path(value: object) -> str:
    if path := as_text(value):
        return path
    raise Refused("the path is empty")


def _paths(value: object) -> tuple[str, ...]:
    return tuple(map(_path, value if isinstance(value, list | tuple) else [value]))


def _environment(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise Refused(f"expected a table of names and values, not {value!r}")
    for name in value:
        if not as_text(name) or "=" in name:
            raise Refused(f"{name!r} cannot be the name of an environment variable")
    return tuple((name, _word(text)) for name, text in value.items())


def _ranges(value: object) -> JobRanges:
    ids = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return to_ranges((job, job) for job in map(partial(_integer, 1), ids))


_DEFAULTS = Options()
_READERS: dict[str, Callable[[Any], Any]] = {
    "ranks": partial(_integer, 1),
    "name": _name,
    "timeout": _timeout,
    "retries": partial(_integer, 0),
    "priority": partial(_integer, -_LARGEST),
    "after": _ranges,
    "env": _environment,
    "cwd": _path,
    "stdin": _path,
    "fresh": _flag,
    "split": _flag,
    "on": as_text,
    "threads": partial(_integer, 1),
    "gpus": _gpus,
    "memory": parse_size,
    "checkpoint_every": parse_duration,
    "launcher": as_words,
    "after_any": _ranges,
    "stdout": _path,
    "stderr": _path,
    "outputs": _paths,
    "cache": _flag,
    "grace": parse_duration,
}
