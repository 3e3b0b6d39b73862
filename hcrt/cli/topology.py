"""`hcrt topology`: the figures of networks side by side, and a picture of one."""

from pathlib import Path
from typing import Any

import click

from hcrt.cli.common import json_option, print_json
from hcrt.cli.drawing import Marks, draw
from hcrt.cli.tables import print_table
from hcrt.errors import Refused, Unreachable
from hcrt.topology.disjoint import disjoint_paths
from hcrt.topology.embedding import embed
from hcrt.topology.families import Listed, parse_any
from hcrt.topology.faults import Faults, link
from hcrt.topology.measures import measure
from hcrt.topology.network import Network
from hcrt.topology.routes import route

MAX_EMBEDDED_NODES = 1 << 16
_HEADINGS = {
    "nodes": "nodes",
    "links": "links",
    "degree": "degree",
    "diameter": "diameter",
    "connectivity": "connectivity",
    "lines_per_node": "lines per node",
    "cut_bound": "shift depth, at least",
    "constructive_bound": "shift depth, at most",
}

Ends = tuple[str, str]


@click.command()
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option("-n", "--size", type=int, metavar="N", help="The number of nodes of a plain `hypercube`.")
@click.option("--route", "route_ends", nargs=2, metavar="A B", help="Show the route between two nodes.")
@click.option("--paths", "path_ends", nargs=2, metavar="A B", help="Show their node-disjoint paths.")
@click.option("--embed", "guest", metavar="GUEST", help="Show ring, torus:AxB, torus:AxBxC or hex.")
@click.option("--fault-node", "bad_nodes", multiple=True, metavar="X", help="A node that routes must avoid.")
@click.option("--fault-link", "bad_links", multiple=True, nargs=2, metavar="A B", help="Likewise, a link.")
@click.option(
    "-o",
    "--svg",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Draw the network into this SVG file.",
)
@json_option
def topology(
    specs: tuple[str, ...],
    size: int | None,
    route_ends: Ends | None,
    path_ends: Ends | None,
    guest: str | None,
    bad_nodes: tuple[str, ...],
    bad_links: tuple[Ends, ...],
    svg: Path | None,
    as_json: bool,
) -> None:
    """Show the figures of one network, or of several side by side. Nothing is launched.

    SPEC is hypercube:D, hypercube (with --size), torus-cube:LxMxN, tree-cube:D, shuffle-exchange:D or
    recurrent:OFFSETS:D.

    \b
    Examples:
      hcrt topology hypercube:5 torus-cube:4x4x2 shuffle-exchange:5 recurrent:1,2:8
      hcrt topology hypercube:4 --paths 0000 0111 --fault-node 0011 --svg paths.svg
      hcrt topology tree-cube:3 --embed hex --svg cells.svg
    """
    asked = sum(option is not None for option in (route_ends, path_ends, guest))
    if asked > 1:
        raise Refused("--route, --paths and --embed each mark the network; choose one of them")
    if len(specs) > 1 and (asked or svg or bad_nodes or bad_links):
        raise Refused("several networks can only be compared; give one SPEC to mark or draw it")
    if guest is not None and (bad_nodes or bad_links):
        raise Refused("an embedding takes no account of faults; leave out --fault-node and --fault-link")
    networks = [parse_any(spec, size) for spec in specs]
    if size is not None and all(network.size != size for network in networks):
        raise Refused(f"{specs[0]} has {networks[0].size} nodes, not {size}; --size is for a plain hypercube")
    records = [_record(spec, network) for spec, network in zip(specs, networks, strict=True)]

    network, record = networks[0], records[0]
    faults, marks = Faults(), Marks("", [], {})
    if asked or bad_nodes or bad_links:
        if isinstance(network, Listed):
            raise Refused(f"hcrt does not run on {network.spec}, so it has no routes there; draw it unmarked")
        faults = _faults(network, bad_nodes, bad_links)
        if guest is not None:
            marks, record["embedding"] = _mark_embedding(network, guest)
        elif ends := route_ends or path_ends:
            marks, record["paths"] = _mark_paths(network, ends, faults, disjoint=path_ends is not None)
    if svg:
        svg.write_text(draw(network, specs[0], faults, marks), encoding="utf-8")

    if as_json:
        print_json(records if len(records) > 1 else record)
        return
    _print_table(records)
    if marks.caption:
        click.echo(f"\n{marks.caption}")
    for path in record.get("paths", ()):
        click.echo("  " + " ".join(path))


def _record(spec: str, network: Network | Listed) -> dict[str, Any]:
    figures = measure(network)
    return {"topology": spec} | {key: getattr(figures, key) for key in _HEADINGS}


def _print_table(records: list[dict[str, Any]]) -> None:
    """Print a column for each network."""
    specs = [record["topology"] for record in records]
    rows = [
        [heading, *(f"{round(record[key], 2):,.10g}" for record in records)]
        for key, heading in _HEADINGS.items()
    ]
    # The empty column is last, because `print_table` leaves the last unaligned and may cut it short.
    print_table(["", *specs, ""], [[*row, ""] for row in rows], right=specs)


def _faults(network: Network, nodes: tuple[str, ...], links: tuple[Ends, ...]) -> Faults:
    parsed = frozenset(link(*map(network.parse_node, ends)) for ends in links)
    for a, b in parsed:
        if network.distance(a, b) != 1:
            raise Refused(f"no link joins {network.name(a)} and {network.name(b)}; name two neighbours")
    return Faults(frozenset(map(network.parse_node, nodes)), parsed)


def _mark_paths(
    network: Network, ends: Ends, faults: Faults, disjoint: bool
) -> tuple[Marks, list[list[str]]]:
    source, target = map(network.parse_node, ends)
    between = f"from {ends[0]} to {ends[1]}"
    if disjoint:
        paths = disjoint_paths(network, source, target, faults)
        caption = f"node-disjoint paths {between}: {len(paths)}"
    else:
        try:
            paths = [route(network, source, target, faults)]
            caption = f"route {between}, of length {len(paths[0]) - 1}"
        except Unreachable as error:
            paths, caption = [], f"no route: {error}"
    marks = Marks(caption, [[path] for path in paths], {source: "from", target: "to"})
    return marks, [[network.name(node) for node in path] for path in paths]


def _mark_embedding(network: Network, guest: str) -> tuple[Marks, dict[str, Any]]:
    """Lay the guest on a job that has the whole network."""
    if network.size > MAX_EMBEDDED_NODES:
        raise Refused(
            f"{network.size:,} nodes are too many for --embed; choose at most {MAX_EMBEDDED_NODES:,}"
        )
    nodes = network.rank_order(network.nodes)
    embedding = embed(network, nodes, guest)
    places = {node: place for node, place in zip(nodes, embedding.places, strict=True) if place}
    measures = {key: getattr(embedding, key) for key in ("dilation", "congestion", "expansion")}
    caption = f"{guest}: " + ", ".join(f"{key} {value:.4g}" for key, value in measures.items())
    labels = {node: ",".join(map(str, place)) for node, place in places.items()}
    named = {network.name(node): place for node, place in places.items()}
    return Marks(caption, [embedding.routes], labels), {"guest": guest, **measures, "places": named}
