"""The live view: its frames as text, and the program in a real terminal."""

import os
import re
import shlex
import shutil
import subprocess
from collections import Counter
from contextlib import closing

import pytest

from hcrt.schedule.records import Launched, Moving, Requeued
from hcrt.store.journal import Journal
from hcrt.store.rundir import RunDirectory
from hcrt.topology.network import parse_network
from hcrt.views.cubemap import CubeMap, Look
from hcrt.views.scene import Scene
from hcrt.views.screen import frame
from tests.helpers.program import BIN, ENV, until
from tests.helpers.runs import EVENTFUL, eventful, simulated, up_to

NETWORKS = [
    *(("hypercube", size) for size in (1, 2, 3, 8, 11, 32, 64, 100, 128, 256, 512, 1000, 1024)),
    *((f"tree-cube:{depth}", None) for depth in range(10)),
    *(
        (f"torus-cube:{shape}", None)
        for shape in ["1x1x1", "2x3x4", "3x5x8", "4x4x64", "32x32x1", "16x32x2", "100x1x1", "1x2x512"]
    ),
]


def screen(rundir, width=80, height=24, live=True):
    scene = Scene(rundir)
    with closing(Journal(rundir)) as journal:
        if not live:
            journal.close()
        scene.update()
    lines = frame(scene, "run", width, height)
    assert len(lines) <= height
    assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)
    return "\n".join(line.plain for line in lines)


def drawn(network):
    """Draw each node as a letter of its own. Return the lines, and the line and column of each node."""
    letters = [
        chr(code)
        for code in range(0x100, 0x2000)
        if chr(code).isalpha() and chr(code).lower() != chr(code).upper()
    ]
    marks = dict(zip(network.nodes, letters, strict=False))
    lines = [line.plain for line in CubeMap(network, 80, 17).draw(lambda node: Look(marks[node]))]
    spots = {mark: (y, line.index(mark)) for y, line in enumerate(lines) for mark in line}
    return lines, {node: spots[marks[node]] for node in network.nodes}


@pytest.mark.parametrize(("spec", "size"), NETWORKS)
def test_every_node_is_on_a_map_that_fits_a_small_terminal(spec, size):
    network = parse_network(spec, size)
    lines, spots = drawn(network)
    assert len(lines) <= 17
    assert max(map(len, lines)) <= 80
    assert len(set(spots.values())) == network.size


@pytest.mark.parametrize("size", [4, 8, 16, 64, 128, 1024])
def test_cells_that_touch_are_neighbours_and_labels_give_their_addresses(size):
    network = parse_network("hypercube", size)
    lines, spots = drawn(network)
    ys, xs = (sorted(set(axis)) for axis in zip(*spots.values(), strict=True))
    grid = {(ys.index(y), xs.index(x)): node for node, (y, x) in spots.items()}
    for (row, column), node in grid.items():
        for beside in ((row + 1) % len(ys), column), (row, (column + 1) % len(xs)):
            assert (grid[beside] ^ node).bit_count() == 1
        above = [word[0] for word in re.finditer(r"\S+", lines[0]) if word.start() <= xs[column]][-1]
        address = lines[ys[row]].split()[0].rstrip("*") + above
        assert re.fullmatch(address.replace("*", "."), network.name(node))


def test_a_subcube_is_one_block_and_a_move_shows_both_its_ends(tmp_path):
    lines = screen(eventful(tmp_path, up_to(Moving)), width=50).splitlines()
    assert lines[2:9] == [
        "     00         01         11         10",
        "    ┌───────────────────────────────────────────┐",
        "0** │ A 1 wide                                  │",
        "    ├─────────────────────┬─────────────────────┤",
        "1** │ B 2 mover (moving)  │ > moving here       │",
        "    └─────────────────────┴─────────────────────┘",
        "faulty links: 000-100",
    ]


def test_faults_the_queue_and_the_latest_events_are_told_in_words(tmp_path):
    text = screen(eventful(tmp_path, up_to(Requeued)), width=120)
    for words in (
        "6 busy, 1 down",
        "! down",
        "down: 101; faulty links: 000-100",
        "waiting for job 1",
        "waiting its turn for 8 nodes",
        "job 2 (mover) moved to 11*",
        "<img src=x onerror=ran=1>[red]",
    ):
        assert words in text


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (30, 10), (5, 3), (1, 1)])
def test_every_moment_of_a_run_can_be_drawn_at_any_size(tmp_path, size):
    for count in range(1, len(EVENTFUL) + 1):
        screen(RunDirectory.create(tmp_path / str(count), EVENTFUL[:count]), *size)


def test_a_full_cube_of_1024_nodes_leaves_room_for_jobs_and_the_queue(tmp_path):
    records, _ = simulated("hypercube", 1024, 100)
    text = screen(RunDirectory.create(tmp_path, [record for record in records if record.time == 0]))
    cells = Counter("".join(re.findall(r"^[01]{4}\*{6} (.{64})$", text, re.MULTILINE)))
    letter, subcube = re.search(r"^(\w) +\d+ case-\d+ +running (\S+)", text, re.MULTILINE).groups()
    assert cells.total() == 1024
    assert cells[letter] == 2 ** subcube.count("*") == 256
    assert "waiting its turn" in text


def test_a_launch_that_died_shows_nothing_running(tmp_path):
    text = screen(eventful(tmp_path, up_to(Moving)), live=False)
    assert "stopped: the launch died" in text
    assert "running" not in text
    assert "moving" not in text


@pytest.fixture
def tmux(tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")

    def run(*words):
        argv = ["tmux", "-u", "-f", os.devnull, "-S", "tmux.socket", *words]
        return subprocess.run(argv, cwd=tmp_path, env=ENV, capture_output=True, text=True, check=True).stdout

    yield run
    run("kill-server")


@pytest.mark.parametrize("key", ["q", "C-c"])
def test_in_a_real_terminal(tmux, tmp_path, key):
    def shows(words):
        return until(lambda: words in (text := tmux("capture-pane", "-p")) and text)

    begun, later = up_to(Launched), up_to(Moving)
    top = shlex.join([str(BIN / "hcrt"), "top", "--dir", "run"])
    script = f"trap : INT; echo before; was=$(stty -g); {top}; [ $was = $(stty -g) ] && echo restored; read _"
    with closing(Journal(eventful(tmp_path / "run", begun))) as journal:
        tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script)
        assert "6 queued" in shows("q quit")
        journal.append(later[len(begun) :])
        lines = shows("free  > moving here").splitlines()
        assert lines[0].startswith("run  live")
        assert lines[23].startswith("q quit")
        tmux("resize-window", "-x", "50", "-y", "24")
        shows("1** │ B 2 mover (moving)  │ > moving here       │")
        tmux("send-keys", "m")
        until(lambda: "│" not in shows("mover"))
    shows("stopped: the")
    tmux("send-keys", key)
    assert shows("restored").split() == ["before", "restored"]
