"""Filling a sweep's values into the `{key}` placeholders of a job's text.

Text is first turned into a *form*: a pattern for `str.format` whose fields are the keys' positions. A form
can be split into words whatever the keys are called, and a value that is filled in is never read again.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from hcrt.client.options import suggest
from hcrt.client.sweep import Case, Header
from hcrt.errors import Refused

_TOKEN = re.compile(r"\$\{[^{}]*\}|\{\{|\}\}|\{([^{}]*)\}|[{}]")
_NAME = re.compile(r" *[^\W\d][\w. -]*")


def to_form(text: str, keys: Sequence[str], spared: Collection[str] = ()) -> str:
    """Return the form of a job's text. Without keys, all its braces stay as typed, as do those of `spared`.

    >>> to_form("{b} {{a}} ${a} {'x': {'y': 1}}", ["a", "b"]).format("A", "B")
    "B {a} ${a} {'x': {'y': 1}}"
    """
    escapes_open = 0

    def convert(token: re.Match[str]) -> str:
        nonlocal escapes_open
        inner = token[1]
        if token[0] == "{{" or (token[0] == "}}" and escapes_open):
            escapes_open += 1 if token[0] == "{{" else -1
            return token[0]
        if inner is None or inner in spared:
            return _literal(token[0])
        if (index := _find_key(inner, keys)) is not None:
            return f"{{{index}}}"
        if _NAME.fullmatch(inner) or re.split("[:!]", inner)[0] in keys:
            raise Refused(
                f"{token[0]} is no key of the sweep (a brace is written {{{{); {suggest(inner, keys)}"
            )
        return _literal(token[0])

    return _TOKEN.sub(convert, text) if keys else _literal(text)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def filler(value: Any, keys: Sequence[str], *, typed: bool = False) -> Callable[[Case], Any]:
    """Return what fills a case into all the text within a value.

    With `typed`, text that is one placeholder and nothing else becomes the case's value, not its spelling.
    """
    if isinstance(value, list):
        items = [filler(item, keys, typed=typed) for item in value]
        return lambda case: [fill(case) for fill in items]
    if isinstance(value, dict):
        fields = {name: filler(item, keys, typed=typed) for name, item in value.items()}
        return lambda case: {name: fill(case) for name, fill in fields.items()}
    if not isinstance(value, str):
        return lambda case: value
    form = to_form(value, keys)
    if typed and re.fullmatch(r"\{\d+\}", form):
        index = int(form[1:-1])
        return lambda case: case[index].value
    return lambda case: form.format(*[cell.text for cell in case])


def as_folder_name(text: str) -> str:
    """Return a value as it is filled into `cwd`, where it must not lead out of the folder that it is put in.

    >>> as_folder_name("fine/grid"), as_folder_name("../up"), as_folder_name("..")
    ('fine/grid', '%2E%2E%2Fup', '%2E%2E')
    """
    if text.startswith("/") or text == "." or ".." in text.split("/"):
        return text.replace("%", "%25").replace("/", "%2F").replace(".", "%2E")
    return text


def template_filler(template: bytes, keys: Sequence[str]) -> Callable[[Case], bytes]:
    """Return what fills in the keys, and leaves every other byte as it is, whatever the file's encoding.

    A template that spells a key exactly means something else by its other spellings, as in {n} and {N}.
    """
    pieces = re.split(rb"(?<!\$)(\{[^{}]*\})", template)
    names = {at: pieces[at][1:-1].decode(errors="replace") for at in range(1, len(pieces), 2)}
    spelled, places = set(names.values()), {}
    for at, name in names.items():
        if (index := _find_key(name, keys)) is not None and (
            keys[index] == name or keys[index] not in spelled
        ):
            places[at] = index

    def fill(case: Case) -> bytes:
        for at, index in places.items():
            pieces[at] = case[index].text.encode()
        return b"".join(pieces)

    return fill


def _find_key(name: str, keys: Sequence[str]) -> int | None:
    if name in keys:
        return keys.index(name)
    alike = [key for key in keys if key.casefold() == name.casefold()] if isinstance(keys, Header) else []
    if len(alike) > 1:
        raise Refused(f'{{{name}}} could be the column "{alike[0]}" or "{alike[1]}": spell it as one of them')
    return keys.index(alike[0]) if alike else None
