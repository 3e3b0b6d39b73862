"""Finding what a job file's jobs need, before any of them starts: programs, scripts, functions and stdin."""

import os
import re
import shutil
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from hcrt.client.entry import Planned, within
from hcrt.client.imports import find_module
from hcrt.client.staging import Staging
from hcrt.errors import Refused
from hcrt.schedule.records import Command
from hcrt.schedule.tasks import check_task
from hcrt.wire.environment import own_environment
from hcrt.wire.installed import is_installed

_TARGET = re.compile(r"(\w+(?:\.\w+)*):(\w+)(?:\.\w+)*")
_MAKES_NAMES = re.compile(rb"import +\*|__getattr__|globals\(|setattr\(|exec\(")


class Needs:
    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._path = own_environment()["PATH"]
        # A sweep asks the same questions for each of its cases.
        self._which = cache(shutil.which)
        self._exists = cache(lambda path: os.access(path, os.F_OK))
        self._check_function = cache(_check_function)

    def find(self, job: Planned) -> None:
        """Refuse a job that lacks something. Point it to what is beside the job file but not in its cwd."""
        options, task, key = job.options, job.task, "command"
        try:
            check_task(task, options)
            if options.stdin:
                key = "stdin"
                job.options = replace(options, stdin=self._file(job, options.stdin))
            if options.launcher:
                key, (program, *arguments) = "launcher", options.launcher
                job.options = replace(job.options, launcher=(self._program(job, program), *arguments))
            if not isinstance(task, Command):
                key = "function"
                self._check_function(task.target, job.entry.home, dict(options.env).get("PYTHONPATH", ""))
            elif not options.launcher:  # A launcher may look for the program elsewhere, as in a container.
                key = "command"
                job.task = self._command(job, *task.argv)
        except Refused as error:
            raise job.refusal(f"{key}: {error}") from None

    def _command(self, job: Planned, program: str, *arguments: str) -> Command:
        if os.path.basename(program).startswith("python") and arguments and arguments[0].endswith(".py"):
            arguments = (self._file(job, arguments[0]), *arguments[1:])
        return Command((self._program(job, program), *arguments))

    def _program(self, job: Planned, word: str) -> str:
        if "/" in word:
            found = self._file(job, word)
            source = self._source(job, found)
            if self._exists(source) and not self._which(source):
                raise Refused(f"{source} cannot be executed: `chmod +x` it, or name its interpreter first")
            return found
        if not self._which(word, path=dict(job.options.env).get("PATH", self._path)):
            beside = self._exists(os.path.join(job.entry.folder, word))
            cure = f'write "./{word}" for the file of that name' if word and beside else "give its full path"
            raise Refused(f'no program "{word}" is on PATH: {cure}')
        return word

    def _file(self, job: Planned, path: str) -> str:
        if self._exists(self._source(job, path)):
            return path
        beside = within(job.entry.home, path)
        if self._exists(beside):
            return beside
        if job.after or job.after_any:  # An earlier job may make it.
            return path
        raise Refused(f"{path} does not exist; if another job makes it, name that job in `after`")

    def _source(self, job: Planned, path: str) -> str:
        return self._staging.source_of(within(job.cwd, path))


def _check_function(target: str, folder: str, python_path: str) -> None:
    """Look for a function without importing it, since users' code runs only in jobs."""
    parts = _TARGET.fullmatch(target)
    if not parts or parts[1].endswith(".py"):
        raise Refused(f'"{target}" is not of the form "module:name", as in "meshing:build" for meshing.py')
    module, name = parts.groups()
    spec = find_module(module, [within(folder, entry) for entry in ["", *python_path.split(":")]])
    if spec is None:
        raise Refused(f'no module "{module}" is in {folder} or installed')
    if spec.origin and spec.origin.endswith(".py") and not is_installed(spec.origin):
        source = Path(spec.origin).read_bytes()
        if name.encode() not in source and not _MAKES_NAMES.search(source):
            raise Refused(f'{spec.origin} defines no "{name}"')
