"""A network as an SVG picture.

Cubes are laid out as Karnaugh maps, so that every link runs along a row or a column: straight between
nodes that lie side by side, and as an arc otherwise.
"""

import math
from itertools import cycle, pairwise
from typing import NamedTuple
from xml.etree import ElementTree

from hcrt.errors import Refused
from hcrt.topology.families import Listed
from hcrt.topology.faults import Faults, link
from hcrt.topology.network import Network, TorusCube, TreeCube
from hcrt.topology.subcube import position

MAX_DRAWN_NODES = 1024
# Okabe and Ito's colours, which stay apart for colour-blind readers. Their red is kept for faults.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_FAULT, _PLAIN, _INK = "#d55e00", "#b8bec6", "#1f2933"
_LETTER_WIDTH = 7.3

Link = tuple[int, int]


class Marks(NamedTuple):
    caption: str
    strokes: list[list[list[int]]]  # For each colour, its paths.
    labels: dict[int, str]  # The nodes that stand out, and what is written below each.


def draw(network: Network | Listed, title: str, faults: Faults, marks: Marks) -> str:
    if network.size > MAX_DRAWN_NODES:
        raise Refused(f"{network.size:,} nodes are too many to draw; choose at most {MAX_DRAWN_NODES:,}")
    grid = _layout(network)
    box = complex(max(len(network.name(node)) for node in grid) * _LETTER_WIDTH + 16, 24)
    points = {node: at * max(box.real + 36, 84) for node, at in grid.items()}
    if isinstance(network, Listed):
        bends = _circle_bends(points, network.links)
    else:
        links = [(a, b) for a in network.nodes for b in network.neighbours(a) if a < b]
        bends = _grid_bends(points, links, box)

    def curve(a: int, b: int) -> str:
        control = (points[a] + points[b]) / 2 + 2 * bends[link(a, b)]
        return f"M{_pair(points[a])} Q{_pair(control)} {_pair(points[b])}"

    extent = [*points.values(), *((points[a] + points[b]) / 2 + bend for (a, b), bend in bends.items())]
    left, top = min(p.real for p in extent) - box.real / 2 - 24, min(p.imag for p in extent) - 88
    captions_width = max(len(title) * 10, len(marks.caption) * _LETTER_WIDTH) + 48
    width = max(max(p.real for p in extent) + box.real / 2 + 24 - left, captions_width)
    height = max(p.imag for p in extent) + 48 - top

    svg = ElementTree.Element(
        "svg",
        {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"},
        viewBox=f"{left:.1f} {top:.1f} {width:.1f} {height:.1f}",
        width=f"{width:.0f}",
        height=f"{height:.0f}",
    )

    def add(tag: str, text: str | None = None, **attributes: str | float) -> None:
        written = {
            key.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
            for key, value in attributes.items()
        }
        ElementTree.SubElement(svg, tag, written).text = text

    add("title", title)
    add("rect", x=left, y=top, width=width, height=height, fill="white")
    add("text", title, x=left + 24, y=top + 30, fill=_INK, font_size=16, font_weight="bold")
    add("text", marks.caption, x=left + 24, y=top + 50, fill=_INK)
    for ends in bends:
        if ends in faults.links:
            add("path", d=curve(*ends), fill="none", stroke=_FAULT, stroke_width=2, stroke_dasharray="4 4")
        else:
            add("path", d=curve(*ends), fill="none", stroke=_PLAIN)
    outlines = {}
    for paths, colour in zip(marks.strokes, cycle(_COLOURS)):
        hops = [hop for path in paths for hop in pairwise(path)]
        add("path", d=" ".join(curve(*hop) for hop in hops), fill="none", stroke=colour, stroke_width=3.5)
        outlines.update({node: colour for hop in hops for node in hop})
    for node, point in points.items():
        fill = _FAULT if node in faults.nodes else _INK if node in marks.labels else "white"
        outline = outlines.get(node, _PLAIN) if fill == "white" else fill
        corner = point - box / 2
        shape = {"x": corner.real, "y": corner.imag, "width": box.real, "height": box.imag, "rx": 12}
        add("rect", None, **shape, fill=fill, stroke=outline, stroke_width=2)
        ink = _INK if fill == "white" else "white"
        add("text", network.name(node), x=point.real, y=point.imag + 4, text_anchor="middle", fill=ink)
        if label := marks.labels.get(node):
            room = len(label) * _LETTER_WIDTH + 4
            add("rect", x=point.real - room / 2, y=point.imag + 16, width=room, height=15, fill="white")
            add("text", label, x=point.real, y=point.imag + 27, text_anchor="middle", fill=_INK)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _pair(point: complex) -> str:
    return f"{point.real:.1f},{point.imag:.1f}"


def _layout(network: Network | Listed) -> dict[int, complex]:
    """Place the nodes at least 1 apart, as x + yj with y downward."""
    if isinstance(network, Listed):
        turn = 2 * math.pi / network.size
        radius = max(1 / turn, 1)
        return {n: radius * complex(math.sin(n * turn), -math.cos(n * turn)) for n in range(network.size)}
    if isinstance(network, TreeCube):
        rise = max(1.25, (1 << network.depth) / 10)  # Room for the arcs of the widest level.
        return {
            node: complex((node - cube.base + 0.5) * (1 << network.depth - level), level * rise)
            for level, cube in enumerate(network.cubes)
            for node in cube.nodes
        }
    dimension = network.cubes[0].dimension
    across, down = 1 << (dimension + 1) // 2, 1 << dimension // 2
    gap = 0.5 if dimension else 0
    grid = {}
    for node in network.nodes:
        row, column = network.cell(node) if isinstance(network, TorusCube) else (0, 0)
        y, x = map(position, divmod(node % (across * down), across))
        grid[node] = complex(column * (across + gap) + x, row * (down + gap) + y)
    return grid


def _grid_bends(points: dict[int, complex], links: list[Link], box: complex) -> dict[Link, complex]:
    """Return how far the middle of each link lies off the straight line, to miss the nodes between."""
    by_row = sorted(points, key=lambda node: (points[node].imag, points[node].real))
    by_column = sorted(points, key=lambda node: (points[node].real, points[node].imag))
    side_by_side = {link(a, b) for line in (by_row, by_column) for a, b in pairwise(line)}
    bends: dict[Link, complex] = dict.fromkeys(links, 0)
    for a, b in set(links) - side_by_side:
        span = points[b] - points[a]
        rise = 1.2 * math.sqrt(abs(span))  # Longer arcs rise higher, so that they nest.
        if not span.imag:
            bends[a, b] = -1j * (box.imag / 2 + rise)
        elif not span.real:
            bends[a, b] = -(box.real / 2 + rise)
    return bends


def _circle_bends(points: dict[int, complex], links: list[Link]) -> dict[Link, complex]:
    """Pull each chord toward the centre, and so away from the nodes that it passes."""
    return {(a, b): -(points[a] + points[b]) / 8 if b - a > 1 else 0 for a, b in links}
