"""The digests of the files that a job file's job is made of: its scripts, modules, inputs and templates."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import xxhash

from hcrt.client.entry import Planned, within
from hcrt.client.imports import digest_of, follow, scan_file
from hcrt.client.staging import Staging
from hcrt.schedule.records import Function
from hcrt.wire.installed import is_installed

ABSENT = ""  # The digest of a script that is not there yet. An earlier job may make it.

_SCRIPT = re.compile(r"\.(?:py|sh|bash|R|r|jl|pl|rb|js|lua|tcl|awk|m|gp)(?![\w./-])")
_INTERPRETER = re.compile(r"python[\d.]*|(?:ba|da|z|k|t?c)?sh|perl|ruby|Rscript|julia|node|lua")
_SYSTEM = ("/usr/", "/bin/", "/sbin/")


class Contents:
    def __init__(self, jobs: Iterable[Planned], staging: Staging, folder: Path) -> None:
        self._staging = staging
        self._folder = str(folder)
        # Files that jobs make change as the run goes, and the jobs that use them follow by their `after`.
        self._made = {
            path for job in jobs if job.options.outputs or job.options.stdout for path in _made(job)
        }
        # A sweep asks the same questions for each of its cases.
        self._digest = cache(_digest)
        self._of_script = cache(self._read_script)
        self._of_module = cache(self._read_module)

    def of(self, job: Planned) -> dict[str, str]:
        """Return each file's digest, by its path from the job file's folder."""
        options, files = job.options, dict[str, str]()
        python_path = dict(options.env).get("PYTHONPATH", "") if options.env else ""
        if isinstance(job.task, Function):
            files |= self._of_module(job.task.target.partition(":")[0], self._folder, python_path)
        else:
            argv = job.task.argv
            for word in _scripts(argv):
                files |= self._of_script(self._source(job, word), python_path)
            if argv[1:2] == ("-m",) and argv[2:]:
                files |= self._of_module(f"{argv[2]}.__main__", job.cwd, python_path)
        if options.stdin and (source := self._source(job, options.stdin)) not in self._made:
            files[self.name(source)] = self._digest(source)
        for source in job.inputs:
            files[self.name(source)] = self._digest(source)
        for source in job.templates:
            files[self.name(source)] = xxhash.xxh3_64_hexdigest(self._staging.filled(source, job))
        return files

    def name(self, path: str) -> str:
        return path.removeprefix(f"{self._folder}/")

    def _source(self, job: Planned, word: str) -> str:
        return self._staging.source_of(within(job.cwd, word))

    def _read_script(self, path: str, python_path: str) -> dict[str, str]:
        is_systems = path.startswith(_SYSTEM) and not path.startswith(f"{self._folder}/")
        if path in self._made or is_systems or is_installed(path) or os.path.isdir(path):
            return {}
        files = {self.name(path): self._digest(path)}
        if path.endswith(".py") and os.path.isfile(path):
            files |= self._modules(
                scan_file(path).imports, os.path.dirname(os.path.realpath(path)), python_path
            )
        return files

    def _read_module(self, module: str, home: str, python_path: str) -> dict[str, str]:
        return self._modules([module], home, python_path)

    def _modules(self, imports: Iterable[str], home: str, python_path: str) -> dict[str, str]:
        entries = filter(None, python_path.split(":"))
        own = follow(imports, [home, *(os.path.join(self._folder, entry) for entry in entries)]).own
        return {self.name(path): digest for path, digest in own.items() if path not in self._made}


def _made(job: Planned) -> Iterator[str]:
    for name in filter(None, (*job.options.outputs, job.options.stdout)):
        yield within(job.cwd, name)


def _scripts(argv: tuple[str, ...]) -> Iterator[str]:
    """Yield the words of a command that name its program or a script. Others may well name its results."""
    program, *words = argv
    if "/" in program:
        yield program
    if words and _is_interpreter(program):
        if not words[0].startswith("-"):
            yield words.pop(0)
        elif words[0] == "-c" and words[1:] and "python" not in program:
            yield from _scripts_of_shell(words.pop(1))
    yield from (word for word in words if (found := _SCRIPT.search(word)) and found.end() == len(word))


@cache
def _is_interpreter(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(os.path.basename(program)))


def _scripts_of_shell(line: str) -> Iterator[str]:
    if "./" not in line and not _SCRIPT.search(line):  # Splitting it would take far longer than this.
        return
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, command = True, list[str]()
    try:
        words = [*lexer, ";"]
    except ValueError:
        return
    for before, word in zip(["", *words], words, strict=False):
        if word in (";", "&&", "||", "|", "&", "(", ")"):
            yield from _scripts(tuple(command)) if command else ()
            command.clear()
        elif ">" not in before and ">" not in word:
            command.append(word)


def _digest(path: str) -> str:
    if not os.path.isdir(path):
        return digest_of(path) if os.path.isfile(path) and os.access(path, os.R_OK) else ABSENT
    digest = xxhash.xxh3_64()
    for name in sorted(set(os.listdir(path)) - {"__pycache__"}):
        digest.update(os.fsencode(f"{name}\0{_digest(os.path.join(path, name))}\0"))
    return digest.hexdigest()
