"""The verbs of the `hcrt` program. To start quickly, it imports a verb's module only when it is used."""

import os
import signal
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from hcrt.errors import CubeLost, Refused

# By section of --help: each verb, the module of hcrt.cli that has it, and what it does.
_SECTIONS = {
    "Run a job file": {
        "run": ("run", "Run the jobs of a job file."),
        "resume": ("run", "Finish an interrupted run."),
    },
    "Keep a standing cube": {
        "start": ("standing", "Start a cube that waits for jobs."),
        "submit": ("submit", "Queue a command."),
        "wait": ("submit", "Wait until jobs have ended."),
        "cancel": ("submit", "End jobs, queued or running."),
        "resize": ("standing", "Grow or shrink a live cube."),
        "stop": ("standing", "Stop a live run in good order."),
    },
    "Look at a run": {
        "jobs": ("listings", "List jobs, and why they wait or failed."),
        "nodes": ("listings", "List nodes, and what they run."),
        "logs": ("logs", "Print a job's output."),
        "top": ("top", "Watch the cube live."),
        "export": ("export", "Write one row for each job, as CSV or JSON."),
        "report": ("report", "Write a web page about a run."),
    },
    "Move running jobs": {
        "migrate": ("moves", "Move a job to other nodes."),
        "compact": ("moves", "Pack jobs together, to free large subcubes."),
        "drain": ("moves", "Take a node out of service."),
    },
    "Try the network": {
        "ping": ("network", "Send a message or a broadcast, and show its hops."),
        "fault": ("network", "Make a node or a link fail silently."),
        "heal": ("network", "Undo all injected faults."),
    },
    "Plan and check": {
        "simulate": ("simulate", "Replay a job log through the scheduler."),
        "topology": ("topology", "Show a network's figures and picture."),
        "doctor": ("doctor", "Check the MPI set-up with a trial launch."),
    },
}
_MODULES = {verb: module for verbs in _SECTIONS.values() for verb, (module, _) in verbs.items()}


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            from hcrt.client.options import suggest

            ctx.fail(f'no verb "{cmd_name}"; {suggest(cmd_name, _MODULES)}')
        command: click.Command = getattr(import_module(f"hcrt.cli.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, verbs in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(verb.ljust(8), summary) for verb, (_, summary) in verbs.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # Here, so that a closed pipe or a full disk is met below.
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except click.UsageError:
            ranks = (os.environ.get(name, "0") for name in ("PMI_RANK", "OMPI_COMM_WORLD_RANK"))
            if set(ranks) == {"0"}:  # Under mpirun, once is enough.
                raise
        except Refused as error:
            _fail(str(error), 2)
        except CubeLost as error:
            _fail(str(error), 3)
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)


def _fail(message: str, exit_code: int) -> NoReturn:
    from hcrt.cli.common import complain

    complain(message)
    sys.exit(exit_code)


@click.group(
    cls=_Verbs,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    subcommand_metavar="VERB [ARGS]...",
    epilog="`hcrt VERB --help` gives each verb's options, and an example.\n\n"
    '\b\nShell completion (or zsh_source, or fish_source):\n  eval "$(_HCRT_COMPLETE=bash_source hcrt)"',
)
@click.version_option(package_name="hcrt", prog_name="hcrt")
def cli() -> None:
    """Run many parallel jobs of mixed sizes inside one MPI launch."""
