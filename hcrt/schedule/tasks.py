"""Refuse a task that could not do what its author means."""

from posixpath import basename

from hcrt.errors import Refused
from hcrt.schedule.records import Call, Command, Options, Task

_LAUNCHERS = frozenset({"mpiexec", "mpirun", "srun", "orterun", "prterun"})


def check_task(task: Task, options: Options) -> None:
    if options.cache and not isinstance(task, Call):
        raise Refused("cache is only for Python calls; `hcrt run --dir` keeps a job file's jobs without it")
    if not isinstance(task, Command):
        if options.launcher:
            raise Refused("a launcher can start only a command: put the function in a script")
        return
    if not task.argv:
        raise Refused("the command is empty")
    program = basename(task.argv[0])
    if program.partition(".")[0] in _LAUNCHERS and not program.endswith((".sh", ".py")):
        raise Refused(
            f"the command starts with {program}, but hcrt starts the ranks itself: name only the program, "
            f'and set `ranks`; only if it cannot do without, set launcher = "{program} -n {{ranks}}"'
        )
