"""`hcrt ping`, `fault` and `heal`."""

import sys
from pathlib import Path
from typing import Any

import click

from hcrt.cli.common import complain, dir_option, json_option, print_json
from hcrt.cli.live import ask, live_run
from hcrt.client.options import as_text
from hcrt.schedule.state import counted
from hcrt.wire.requests import LARGEST_PING, Fault, Heal, Ping


@click.command()
@click.argument("source", metavar="A", type=as_text)
@click.argument("target", metavar="[B]", type=as_text, required=False)
@click.option("--all", "everyone", is_flag=True, help="Broadcast from A to every node.")
@click.option("--mode", type=click.Choice(["single", "redundant"]), help="One path, or all disjoint ones.")
@click.option("--route", type=click.Choice(["sdf", "kini"]), help="How each hop is chosen (default sdf).")
@click.option("--tree", type=click.Choice(["yoon", "binomial"]), help="The tree of a broadcast.")
@click.option("--bytes", "size", type=click.IntRange(0, LARGEST_PING), default=0, help="The message's size.")
@json_option
@dir_option
def ping(
    source: str,
    target: str | None,
    everyone: bool,
    mode: str | None,
    route: str | None,
    tree: str | None,
    size: int,
    as_json: bool,
    directory: Path | None,
) -> None:
    """Send a real message from node A to node B, or to all, and show the hops that it took.

    Exits with 1 if it cannot be delivered.

    \b
    Examples:
      hcrt ping 1010 0001 --mode redundant
      hcrt ping 0000 --all --tree yoon
    """
    if everyone == (target is not None):
        raise click.UsageError("name a second node, or give --all, and not both")
    if (mode or route) if everyone else tree:
        raise click.UsageError("--mode and --route are for a message to one node, and --tree is for --all")
    answer = ask(live_run(directory), Ping(source, target, mode or "single", route or "sdf", size, tree))
    delivered = answer.get("delivered", True)
    if as_json:
        print_json(answer)
    elif delivered:
        _tell(answer)
    else:
        complain(f"not delivered: {answer['reason']}")
    sys.exit(0 if delivered else 1)


def _tell(answer: dict[str, Any]) -> None:
    took = f"{answer['seconds'] * 1000:.3f} ms"
    if "reached" in answer:
        print(f"reached {counted(answer['reached'], 'node')} in {counted(answer['steps'], 'step')}, {took}")
        return
    for path in answer["paths"]:
        print(f"{' -> '.join(path)}  ({counted(len(path) - 1, 'hop')})")
    print(f"delivered in {took}")


@click.command()
@click.argument("kind", type=click.Choice(["node", "link"]))
@click.argument("ends", metavar="A [B]", type=as_text, nargs=-1, required=True)
@click.option("--corrupt", is_flag=True, help="Damage the data instead of dropping it.")
@dir_option
def fault(kind: str, ends: tuple[str, ...], corrupt: bool, directory: Path | None) -> None:
    """Make a node or a link silently drop what the fabric sends through it, until `hcrt heal`.

    \b
    Examples:
      hcrt fault node 0110
      hcrt fault link 0000 0100 --corrupt
    """
    if len(ends) != (1 if kind == "node" else 2):
        raise click.UsageError("a node is one address, and a link is two")
    ask(live_run(directory), Fault(list(ends), corrupt))
    print(f"{kind} {'-'.join(ends)} now {'corrupts' if corrupt else 'drops'} messages")


@click.command()
@dir_option
def heal(directory: Path | None) -> None:
    """Undo every fault that `hcrt fault` injected.

    \b
    Example:
      hcrt heal
    """
    ask(live_run(directory), Heal())
    print("all injected faults are healed")
