"""Decides what a command's worker is: a program as it stands, or a worker of hcrt's own in Python's place."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from hcrt.wire.control import Plan

_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_FLAG = re.compile(r"-[bBdOqsuv]+|-[WX].+")


class Program(NamedTuple):
    path: str | None  # None if no such file is on PATH.
    argv: list[str]


class OwnPython(NamedTuple):
    python: list[str]  # The interpreter and its flags.
    script: list[str]  # A script, or -m or -c and its value, and all that follows. Empty for functions.


class Programs:
    def __init__(self) -> None:
        self._has_mpi4py: dict[tuple[str, str | None], bool] = {}

    def choose(self, plan: Plan, env: Mapping[str, str]) -> Program | OwnPython:
        if not plan.argv:
            return OwnPython([sys.executable], [])
        path = _find(plan.argv[0], plan.cwd, env)
        command = _as_python(path, plan, env) if path and plan.world else None
        if command and _is_this_python(command.python[0]):
            return command
        if command and len(plan.machines) > 1 and self._probe(command.python[0], env):
            # A rank that raises or exits would wait in MPI_Finalize for ever; mpi4py's runner aborts instead.
            return Program(command.python[0], [*command.python, "-m", "mpi4py", *command.script])
        return Program(path, list(plan.argv))

    def _probe(self, interpreter: str, env: Mapping[str, str]) -> bool:
        key = interpreter, env.get("PYTHONPATH")
        if key not in self._has_mpi4py:
            trial = subprocess.run([interpreter, "-c", "import mpi4py.run"], env=env, capture_output=True)
            self._has_mpi4py[key] = trial.returncode == 0
        return self._has_mpi4py[key]


def why_missing(name: str, path: str | None) -> str:
    """Say what "No such file" means for a program, which may exist and only lack its interpreter."""
    if path is None or not os.path.exists(path):
        return f"{name}: No such file or directory"
    line = _first_line(path)
    if not line.startswith(b"#!"):
        return f"{name} needs a loader that this machine lacks: build it here"
    if line.endswith(b"\r\n"):
        return f"{name} has Windows line ends (CRLF): convert it, as with dos2unix"
    interpreter = os.fsdecode(line[2:]).split()[0]
    return f"{name} names the interpreter {interpreter}, which does not exist: mend its #! line"


def _as_python(path: str, plan: Plan, env: Mapping[str, str]) -> OwnPython | None:
    """Take a command apart if it runs Python code in a way that hcrt's worker can stand in for."""
    name, *words = plan.argv
    program: str | None = path
    if not _PYTHON.fullmatch(os.path.basename(path)) and (shebang := _shebang(path)):
        words = [*shebang[1:], name if "/" in name else path, *words]
        program = _find(shebang[0], plan.cwd, env)
    if not (program and _PYTHON.fullmatch(os.path.basename(program)) and os.access(program, os.X_OK)):
        return None
    flags = []
    while words and (_FLAG.fullmatch(words[0]) or words[0] in ("-W", "-X")):
        count = 1 if _FLAG.fullmatch(words[0]) else 2
        flags += words[:count]
        del words[:count]
    if words and (not words[0].startswith("-") or (words[0] in ("-m", "-c") and words[1:])):
        return OwnPython([program, *flags], words)
    return None


def _find(name: str, cwd: str, env: Mapping[str, str]) -> str | None:
    if "/" in name:
        return os.path.join(cwd, name)
    for folder in env.get("PATH", os.defpath).split(":"):
        path = f"{folder}/{name}" if folder.startswith("/") else os.path.join(cwd, folder, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    return None


def _shebang(path: str) -> list[str]:
    line = _first_line(path)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") and os.access(path, os.X_OK) else []
    return words[1:] if words[:1] == ["/usr/bin/env"] else words


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return b"".join(file.read(256).partition(b"\n")[:2])
    except OSError:
        return b""


def _is_this_python(path: str) -> bool:
    # Every virtual environment links to the same binary, so the folder has to match as well.
    same_folder = os.path.samefile(os.path.dirname(path), os.path.dirname(sys.executable))
    return same_folder and os.path.samefile(path, sys.executable)


def has_crlf_shebang(path: str) -> bool:
    line = _first_line(path)
    return line.startswith(b"#!") and line.endswith(b"\r\n")
