"""One frame of the live view: a heading, the map, and as much of the lists as the terminal has room for."""

from collections import Counter
from functools import lru_cache
from itertools import chain

from rich.cells import cell_len
from rich.text import Text

from hcrt.schedule.state import JobEntry, counted
from hcrt.views.cubemap import CubeMap, Look
from hcrt.views.scene import UNLETTERED, Scene
from hcrt.views.words import elapsed, faulty_links, headline, printable, span, subcubes, tally, usage

_HUES = (74, 114, 180, 140, 73, 150, 110, 175, 144, 109)  # Of the 256-colour palette; light, and none red.
_STATE_STYLES = {"moving": "magenta", "queued": "dim", "failed": "red", "timeout": "red"}
_FREE = Look(".", "free", "dim")
_CUT = Look("~", "link fault", "red")
_TARGET = Look(">", "moving here", "bold magenta")
_OUT = {"down": Look("!", "down", "bold white on red"), "drained": Look("-", "drained", "yellow")}
_LEAST_LIST = 4  # Lines that the map leaves to the lists.

_map_for = lru_cache(maxsize=1)(CubeMap)


def frame(
    scene: Scene, title: str, width: int, height: int, *, with_map: bool = True, keys: str = ""
) -> list[Text]:
    """Return at most `height` lines of at most `width` cells. Colour only repeats what their text says."""
    lines = _heading(scene, title)
    legend = []
    if with_map and (network := scene.run_state.network):
        room = max(height - len(lines) - _LEAST_LIST - 1, 2)
        looks = _looks(scene)
        drawn = _map_for(network, width, room).draw(lambda node: looks.get(node, _FREE))
        if len(drawn) > room:
            drawn[room - 1 :] = [Text(f"and {len(drawn) - room + 1} more rows: enlarge the terminal", "dim")]
        lines += drawn
        used = set(looks.values())
        legend = [
            f"{at.mark} {at.title}" for at in (_FREE, _TARGET, _CUT, *_OUT.values()) if at in {_FREE, *used}
        ]
        legend += [f"{UNLETTERED} others"] * any(at.mark == UNLETTERED for at in used)
    lines += _lists(scene, width, height - len(lines) - 1)
    if keys:
        lines += [Text()] * (height - len(lines) - 1)
    lines.append(Text("  ".join(filter(None, [keys, *legend])), "dim"))
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines[:height]


def _heading(scene: Scene, title: str) -> list[Text]:
    run_state = scene.run_state
    total = len(run_state.jobs) - run_state.removed
    jobs = Text.assemble(
        (f"{total - run_state.unfinished:,}/{total:,} ended", "bold"), f"  {tally(run_state.counts)}"
    )
    name = (printable(title if len(title) <= 26 else f"...{title[-23:]}"), "bold")
    if run_state.launch is None:
        return [Text.assemble(name, "  not launched yet"), jobs]
    shape = f"{counted(len(run_state.launch.sites), 'node')}, {run_state.launch.topology}"
    if run_state.stopped:
        return [
            Text.assemble(
                name, f"  {shape}  ", (f"stopped: {printable(run_state.stopped.reason)}", "yellow")
            ),
            jobs,
        ]
    states = Counter(busy=len(run_state.holders)) + Counter(
        s for s in run_state.node_states.values() if s != "up"
    )
    nodes = ", ".join(f"{number} {state}" for state, number in states.items()) or "idle"
    live = (f"live {span(scene.now - run_state.launch.time)}", "green")
    return [Text.assemble(name, "  ", live, f"  {shape}: {nodes}"), jobs]


def _job_look(scene: Scene, job: JobEntry) -> Look:
    mark = scene.letters.get(job.id, UNLETTERED)
    title = f"{job.id} {printable(job.name)}" + " (moving)" * (job.state == "moving")
    return Look(mark, title, f"color(16) on color({_HUES[ord(mark) % len(_HUES)]})")


def _looks(scene: Scene) -> dict[int, Look]:
    """Return how to draw each node that is not simply free. Later assignments take precedence."""
    run_state = scene.run_state
    looks = dict.fromkeys(chain(*run_state.faults), _CUT)
    looks |= {node: _OUT[state] for node, state in run_state.node_states.items() if state != "up"}
    looks |= dict.fromkeys(chain(*scene.targets.values()), _TARGET)
    for job in run_state.running.values():
        looks |= dict.fromkeys(job.nodes, _job_look(scene, job))
    return looks


def _lists(scene: Scene, width: int, room: int) -> list[Text]:
    run_state = scene.run_state
    faults = _faults(scene)[: max(room, 0)]
    running = sorted(
        run_state.running.values(), key=lambda job: (job.state != "moving", -len(job.nodes), job.id)
    )
    room -= len(faults)
    titled = room > 2 * _LEAST_LIST
    # Once the run has stopped its jobs all wait for one thing, and how the others ended matters more.
    queued = len(scene.queue) if scene.live else len({reason for _, reason in scene.queue})
    wanted = [len(running), queued, len(scene.events)]
    shares = _share(room - titled, wanted, (3, 2, 1))
    spare = max(room - titled - sum(shares), 0)
    ended = [
        job for job in dict.fromkeys(reversed(scene.ended)) if job.ended is not None and not job.removed
    ][:spare]
    rows = [(job, job.note) for job in running[: shares[0]]] + scene.queue[: shares[1]]
    rows += [(job, job.note) for job in ended]
    events = list(scene.events)[len(scene.events) - shares[2] :]
    ago = "ago" if scene.live else "earlier"
    return [
        *faults,
        *(_table(scene, rows, width)[not titled :] if rows else []),
        *(
            Text.assemble((f"{span(scene.now - at):>6} {ago}  ", "dim"), printable(text))
            for at, text in reversed(events)
        ),
    ]


def _share(room: int, wanted: list[int], weights: tuple[int, ...]) -> list[int]:
    """Divide the lines among lists by their weights. Each list gets one before any gets a second."""
    shares = [0] * len(wanted)
    for _ in range(min(room, sum(wanted))):
        short = (at for at, share in enumerate(shares) if share < wanted[at])
        shares[min(short, key=lambda at: shares[at] / weights[at])] += 1
    return shares


def _faults(scene: Scene) -> list[Text]:
    run_state = scene.run_state
    if run_state.network is None:
        return []
    down = ", ".join(
        run_state.network.name(node) for node, state in run_state.node_states.items() if state == "down"
    )
    parts = [
        f"{what}: {which}"
        for what, which in (("down", down), ("faulty links", faulty_links(run_state)))
        if which
    ]
    return [Text("; ".join(parts), "bold red")] if parts else []


def _table(scene: Scene, jobs: list[tuple[JobEntry, str]], width: int) -> list[Text]:
    rows: list[tuple[str, ...]] = [("JOB", "NAME", "STATE", "SUBCUBE", "TIME", "CPU", "MEM", "NOTE")]
    rows += [
        (
            str(job.id),
            printable(job.name),
            job.state,
            subcubes(job),
            elapsed(job, scene.now),
            *usage(job),
            printable(headline(note)),
        )
        for job, note in jobs
    ]
    limits = [12, width // 5, 9, width // 6, 9, 9, 9, width]
    if all(job.cpu_seconds is None for job, _ in jobs):  # The notes can use the room.
        rows = [(*row[:5], row[7]) for row in rows]
        del limits[5:7]
    widths = [
        min(max(map(cell_len, column)), limit)
        for column, limit in zip(zip(*rows, strict=True), limits, strict=True)
    ]
    lines = []
    for row, job in zip(rows, [None, *(job for job, _ in jobs)], strict=True):
        cells = [Text(cell) for cell in row]
        for at, (cell, room) in enumerate(zip(cells, widths, strict=True)):
            cell.truncate(room, overflow="ellipsis")
            cell.align("right" if at == 0 or 4 <= at < len(row) - 1 else "left", room)
        mark = Text(" ")
        if job and job.id in scene.run_state.running:
            look = _job_look(scene, job)
            mark = Text(look.mark, look.style)
        words = Text(" ", _STATE_STYLES.get(job.state, "") if job else "bold").join(cells)
        lines.append(Text.assemble(mark, " ", words))
    return lines
