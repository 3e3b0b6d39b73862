"""How a forked child of the fork server becomes a worker: by carrying on as it is, or by exec."""

import os
import re
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

from hcrt.wire import system
from hcrt.wire.channel import Channel
from hcrt.wire.control import Failed
from hcrt.wire.environment import NO_OPEN_MPI, with_network
from hcrt.wire.spawning import SERVER_FD, WORKER_FDS, Descriptors, Fork
from hcrt.worker import preload

_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_WRAPPED = os.path.join(os.path.dirname(__file__), "wrapped")
_FLAG = re.compile(r"-[bBdOqsuv]+|-[WX].+")


class PythonCommand(NamedTuple):
    interpreter: str
    flags: list[str]
    arguments: list[str]  # A script, or -m or -c and its value, and all that follows.


class Program(NamedTuple):
    spawn: Fork
    argv: list[str] | None  # None: carry on as a fork.
    script: list[str]  # For a worker of hcrt's own: what `python` was to run, or nothing for functions.
    is_ours: bool

    def enter(self, descriptors: Descriptors) -> Callable[[], None]:
        """Take on the job's descriptors and surroundings, and return what is left to do."""
        hire = self.spawn.hire
        os.setpgid(0, 0)
        system.die_with_parent()
        system.adopt_orphans()
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.close(SERVER_FD)
        for fd, place in zip(descriptors, WORKER_FDS, strict=True):
            os.dup2(fd, place, inheritable=self.is_ours or place <= WORKER_FDS.pmi)
        env = self._environment()
        try:
            if hire.cpus:
                os.sched_setaffinity(0, hire.cpus)
            os.makedirs(hire.cwd, exist_ok=True)
            os.chdir(hire.cwd)
            with open(hire.stdin or os.devnull, "rb") as stdin:
                os.dup2(stdin.fileno(), 0)
            if self.argv:
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                    signal.signal(number, signal.SIG_DFL)
                os.execvpe(self.argv[0], self.argv, env)
        except OSError as error:
            name = hire.argv[0] if self.argv and error.filename not in (hire.cwd, hire.stdin) else None
            cause = f"could not start: {name or error.filename}: {error.strerror}"
            Channel(socket.socket(fileno=WORKER_FDS.channel), None).send(Failed(hire.crew, 0, cause, 127))
            os._exit(127)
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update(env)
        preload.after_fork()
        from hcrt.worker.main import work

        return lambda: work(self.script)

    def _environment(self) -> dict[str, str]:
        hire, env = self.spawn.hire, {**self.spawn.env, "PWD": self.spawn.hire.cwd}
        if not hire.world:
            return env
        size = len(hire.machines)
        neighbours = [rank for rank in range(size) if hire.machines[rank] == hire.machines[hire.rank]]
        # Another program's MPICH may lack the faster module, but can be kept off the network too.
        env = with_network(env, len(neighbours) == size, self.is_ours and system.has_loopback_network())
        if size > 1:
            env |= NO_OPEN_MPI
            if not self.is_ours:
                env["PYTHONPATH"] = ":".join(filter(None, (_WRAPPED, env.get("PYTHONPATH"))))
        return env | {
            "PMI_FD": str(WORKER_FDS.pmi),
            "PMI_RANK": str(hire.rank),
            "PMI_SIZE": str(size),
            "MPI_LOCALNRANKS": str(len(neighbours)),
            "MPI_LOCALRANKID": str(neighbours.index(hire.rank)),
        }


class Programs:
    def __init__(self) -> None:
        self._has_mpi4py: dict[tuple[str, str | None], bool] = {}

    def choose(self, spawn: Fork, forkable: bool) -> Program:
        hire, env = spawn.hire, spawn.env
        python = _as_python(spawn) if hire.argv else PythonCommand(sys.executable, [], [])
        if python is None:
            return Program(spawn, list(hire.argv), [], False)
        interpreter, flags, script = python
        if not _is_this_python(interpreter):
            # A rank that raises would wait in MPI_Finalize for ever; mpi4py's runner aborts instead.
            runner = ["-m", "mpi4py"] if len(hire.machines) > 1 and self._probe(interpreter, env) else []
            return Program(spawn, [interpreter, *flags, *runner, *script], [], False)
        if forkable and set(flags) <= {"-u"} and preload.suits(env, hire.cwd, script):
            return Program(spawn, None, script, True)
        return Program(spawn, [interpreter, *flags, "-P", "-m", "hcrt.worker", *script], script, True)

    def _probe(self, interpreter: str, env: dict[str, str]) -> bool:
        key = interpreter, env.get("PYTHONPATH")
        if key not in self._has_mpi4py:
            quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
            try:
                argv = [interpreter, "-c", "import mpi4py.run"]
                status = os.waitpid(os.posix_spawn(interpreter, argv, env, file_actions=quiet), 0)[1]
            except OSError:
                return False
            self._has_mpi4py[key] = status == 0
        return self._has_mpi4py[key]


def _as_python(spawn: Fork) -> PythonCommand | None:
    """Take a command apart if it runs Python code in a way that hcrt's worker can stand in for."""
    name, *words = spawn.hire.argv
    program = _find(name, spawn)
    if program and not _PYTHON.fullmatch(os.path.basename(program)) and (shebang := _shebang(program)):
        name, words = shebang[0], [*shebang[1:], name if "/" in name else program, *words]
        program = _find(name, spawn)
    if not (program and spawn.hire.world and _PYTHON.fullmatch(os.path.basename(program))):
        return None
    flags = []
    while words and (_FLAG.fullmatch(words[0]) or words[0] in ("-W", "-X")):
        count = 1 if _FLAG.fullmatch(words[0]) else 2
        flags += words[:count]
        del words[:count]
    if words and (not words[0].startswith("-") or (words[0] in ("-m", "-c") and words[1:])):
        return PythonCommand(program, flags, words)
    return None


def _find(name: str, spawn: Fork) -> str | None:
    cwd = spawn.hire.cwd
    folders = [os.path.join(cwd, folder) for folder in spawn.env.get("PATH", os.defpath).split(":")]
    return shutil.which(os.path.join(cwd, name) if "/" in name else name, path=":".join(folders))


def _shebang(program: str) -> list[str]:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return []
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    return words[1:] if words[:1] == ["/usr/bin/env"] else words


def _is_this_python(path: str) -> bool:
    # Every virtual environment links to the same binary, so the folder has to match as well.
    same_folder = os.path.samefile(os.path.dirname(path), os.path.dirname(sys.executable))
    return same_folder and os.path.samefile(path, sys.executable)
